import argparse
import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.commands.flags import drop_flag, flag_values, get_flag, has_flag, set_flag

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1).filter(lambda s: s[0] != "-")


@pytest.mark.parametrize(
    ("before", "flag", "value", "after"),
    [
        ("t.py --lr 1 data", "--lr", 2, "t.py --lr 2 data"),
        ("t.py --lr=1 data", "--lr", 2, "t.py --lr=2 data"),
        ("t.py --lr-decay 1", "--lr", 2, "t.py --lr-decay 1 --lr 2"),
        ("t.py --steps -1 --x", "--steps", 5, "t.py --steps 5 --x"),
        ("t.py --ema --x", "--ema", False, "t.py --ema False --x"),
        ("t.py --ops a b --x", "--ops", ("c",), "t.py --ops c --x"),
        ("t.py --ops a b --x", "--ops", (), "t.py --x"),
        ("t.py --lr 1 data", "--lr", None, "t.py data"),
        ("t.py optim.lr=1 seed=2", "optim.lr", 2, "t.py optim.lr=2 seed=2"),
        ("t.py --name seed", "seed", 2, "t.py --name seed seed=2"),
        ("t.py ops=[a] x=1", "ops", ("a", "b"), "t.py ops=[a,b] x=1"),
        ("mpirun -b 1 t.py -b 2", "-b", 4, "mpirun -b 1 t.py -b 4"),
    ],
)
def test_set_flag(before, flag, value, after):
    assert set_flag(before.split(), flag, value) == tuple(after.split())


def test_a_quoted_command_keeps_its_variables_and_redirections():
    argv = ("bash", "-lc", 'source env.sh && python t.py --data "$DATA" \\\n --lr 1 2>&1 | tee "a b.log"')
    assert get_flag(argv, "--lr") == "1"
    edited = set_flag(set_flag(argv, "--lr", 2), "--seed", 3)
    assert edited[2] == 'source env.sh && python t.py --data "$DATA" --lr 2 --seed 3 2>&1 | tee "a b.log"'


def test_a_quoted_command_keeps_its_substitutions_and_a_redirection_among_its_flags():
    argv = ("bash", "-c", "cd $(dirname a b) && python t.py --name $(date '+%s %N') 2>err --lr 1")
    assert set_flag(argv, "--lr", 2)[2] == "cd $(dirname a b) && python t.py --name $(date '+%s %N') --lr 2 2>err"


def test_a_script_that_passes_its_arguments_on_is_left_alone():
    argv = ("sh", "-c", 'python t.py "$@"', "sh", "--lr", "1")
    assert set_flag(argv, "--lr", 2) == (*argv[:-1], "2")


@given(st.lists(st.sampled_from(["--lr 1", "--lr=2", "--other 3", "--switch"]), max_size=5), TEXT)
def test_argparse_reads_what_was_set(others, value):
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr")
    argv = set_flag(shlex.split(" ".join(others)), "--lr", value)
    assert parser.parse_known_args(argv)[0].lr == get_flag(argv, "--lr") == value
    assert not has_flag(drop_flag(argv, "--lr"), "--lr")


@given(TEXT | st.sampled_from(["$(echo no)", "a; echo b", "it's", '"`x`"']))
def test_a_value_inside_a_quoted_command_reaches_the_program_as_it_is(value):
    argv = set_flag(("sh", "-c", "printf %s%s --name x"), "--name", value)
    assert flag_values(argv, "--name") == (value,)
    assert subprocess.run(argv, capture_output=True, check=True).stdout == f"--name{value}".encode()
