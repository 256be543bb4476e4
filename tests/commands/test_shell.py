import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.commands import shell

SET_UP = """A=1; export B="x y" E=
LIST=(--a "$A"  # it's a comment
  --b 'c d')
LIST+=(--e)
BLOCK="
  --f $A \\
  --g
"
"""
WORDS = [
    "$A",
    "${A}z",
    "$B",
    '"$B"',
    "'$A'x",
    "${E:-d}",
    "${A:-d}",
    '"${LIST[@]}"',
    "$BLOCK",
    "$((A*4))",
    "$1",
    "${@:2}",
    '"$@"',
    "a\\ b",
]


def last(text, args=()):
    return list(shell.commands(text, args))[-1]


@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=5), st.sampled_from([" ", " \\\n  "]))
def test_the_words_are_those_that_bash_passes(words, gap):
    text = f"{SET_UP}printf '%s|' {gap.join(words)}"
    printed = subprocess.run(["bash", "-c", text, "-", "p", "q"], capture_output=True, text=True, check=True).stdout
    assert list(last(text, ["p", "q"]).words[2:]) == printed.split("|")[:-1]


@pytest.mark.parametrize(
    "before",
    [
        "N=$(nproc)",
        "N=`a | b`",
        "N=1; if [ -f x ]; then N=8; fi",
        "N=1; [ -f x ] && N=8",
        "shift; N=$1",
        "N=$((1 + M))",
        "N=xy" + "; N=$N$N" * 60,
    ],
)
def test_what_only_a_run_would_give_is_not_known(before):
    assert not shell.is_known(last(f"{before}\nrun $N", ["4"]).words[1])


def test_help_text_is_no_command_and_a_redirection_is_no_argument():
    text = "cat <<EOF\nusage: it's run --x\nEOF\nA=1 run --y 2>err >'my log' &\n"
    *_, command = commands = list(shell.commands(text))
    assert [found.words for found in commands] == [("cat",), ("run", "--y")]
    assert (text[command.output], command.end, command.variables["A"]) == ("'my log'", "&", "1")


@given(st.text("a=$(){}'\"`\\#<>|&; \n", max_size=60))
def test_any_text_can_be_read(text):
    assert all(command.words for command in shell.commands(text))
