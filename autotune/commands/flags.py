"""Read and edit the flags of a training command, also when it is one quoted argument of a launcher.

A name with no dashes, such as `optim.lr`, is an override in Hydra's style: the one word `optim.lr=0.1`.
"""

import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise, takewhile
from pathlib import PurePath

from autotune.commands import shell
from autotune.core.placeholders import fill
from autotune.core.recipe import Value

Argv = tuple[str, ...]

SHELLS = ("bash", "sh", "zsh", "dash")
MSRUN_SCRIPT = "msrun_launcher.sh"  # mindformers' wrapper, whose first argument is the command

FLAG = re.compile(r"--?[A-Za-z]")  # -1 and -.5 are values.
OVERRIDE = re.compile(r"\+{0,2}[A-Za-z_][\w./-]*")


def words_of(argv: Sequence[str]) -> list[str]:
    """The words of the command that holds the trainer's flags."""
    return editable(argv)[0]


def has_flag(argv: Sequence[str], flag: str) -> bool:
    return bool(_places(words_of(argv), flag))


def get_flag(argv: Sequence[str], flag: str) -> str | None:
    """The value at the flag's last use, as argparse takes it."""
    return next(iter(flag_values(argv, flag)), None)


def flag_values(argv: Sequence[str], flag: str) -> Argv:
    """Every word between the flag's last use and the next flag."""
    words = words_of(argv)
    for place in _places(words, flag)[-1:]:
        if words[place] != flag:
            value = words[place].partition("=")[2]
            is_list = not flag.startswith("-") and value.startswith("[") and value.endswith("]")
            return tuple(re.findall(r"[^\s,]+", value[1:-1])) if is_list else (value,)
        return tuple(words[place + 1 : _end(words, place, None)])
    return ()


def named_values(words: Sequence[str]) -> dict[str, str | None]:
    """Each flag and override, with its first value. A switch has `None`."""
    found: dict[str, str | None] = {}
    for word, following in zip(words, [*words[1:], None], strict=False):
        name, equals, value = word.partition("=")
        if equals and (FLAG.match(name) or OVERRIDE.fullmatch(name)):
            found[name] = value
        elif FLAG.match(word):
            found[word] = None if following is None or FLAG.match(following) else following
    return found


def key(flag: str) -> str:
    """`--learning-rate` and `+learning_rate` are both `learning_rate`."""
    return flag.lstrip("-+").replace("-", "_")


def set_flag(argv: Sequence[str], flag: str, value: Value) -> Argv:
    """Sets the flag in place, or adds it at the end. A tuple becomes separate words. `None` and `()` remove it."""
    if isinstance(value, tuple) and not flag.startswith("-"):
        value = f"[{','.join(map(str, value))}]"
    is_list = isinstance(value, tuple)
    if value is None or value == ():
        return drop_flag(argv, flag, values=None if is_list else 1)
    texts = [str(item) for item in value] if isinstance(value, tuple) else [str(value)]
    words, close = editable(argv)
    places = _places(words, flag)
    for place in reversed(places):
        joined = words[place] != flag and not is_list
        words[place : _end(words, place, None if is_list else 1)] = [f"{flag}={value}"] if joined else [flag, *texts]
    added = [flag, *texts] if flag.startswith("-") else [f"{flag}={texts[0]}"]
    return close(words if places else [*words, *added])


def groups(args: Sequence[str]) -> list[Argv]:
    """Each flag with its values. A word before any flag, such as Hydra's `a.b=1`, stands alone."""
    found: list[Argv] = []
    for word in args:
        found.append((*found.pop(), word) if found and FLAG.match(found[-1][0]) and not FLAG.match(word) else (word,))
    return found


def _parsed(args: Sequence[str]) -> Iterator[tuple[str | None, Argv, Argv]]:
    """Each group's flag, its values, and the group itself."""
    for group in groups(args):
        flag, equals, value = group[0].partition("=")
        yield (flag if FLAG.match(flag) else None), (*[value] * len(equals), *group[1:]), group


def has_args(argv: Argv, args: Sequence[str]) -> bool:
    """Whether the command has a run of arguments, such as `--amp --amp-dtype bf16`, in any order."""
    return all(
        has_flag(argv, flag) and flag_values(argv, flag)[: len(values)] == values if flag else group[0] in argv
        for flag, values, group in _parsed(args)
    )


def drop_args(argv: Argv, args: Sequence[str]) -> Argv:
    for flag, values, group in _parsed(args):
        if has_args(argv, group):
            argv = drop_flag(argv, flag, values=len(values)) if flag else tuple(w for w in argv if w != group[0])
    return argv


def add_args(argv: Argv, args: Sequence[str]) -> Argv:
    """Adds arguments. A flag that the command has already takes the new values in place."""
    had = argv
    for flag, values, group in _parsed(args):
        if flag and has_flag(had, flag) and not has_args(argv, group):
            argv = set_flag(argv, flag, values if values[1:] else values[0])
        elif not has_args(argv, group):
            words, close = editable(argv)
            argv = close([*words, *group])
    return argv


def drop_flag(argv: Sequence[str], flag: str, *, values: int | None = None) -> Argv:
    """Removes every use, each with at most `values` following words (by default, all up to the next flag)."""
    words, close = editable(argv)
    for place in reversed(_places(words, flag)):
        del words[place : _end(words, place, values)]
    return close(words)


def _places(words: Sequence[str], flag: str) -> list[int]:
    # Before the script, `-c` or `-o` is the interpreter's or the launcher's.
    first = 0 if flag.startswith("--") else next((i for i, word in enumerate(words) if word.endswith(".py")), 0)
    whole = (flag,) if flag.startswith("-") else ()
    return [i for i in range(first, len(words)) if words[i] in whole or words[i].startswith(f"{flag}=")]


def _end(words: Sequence[str], place: int, values: int | None) -> int:
    """Where the flag at `place` ends, if it takes at most so many values."""
    following = [] if "=" in words[place] else words[place + 1 :][:values]
    return place + 1 + len(list(takewhile(lambda word: not FLAG.match(word), following)))


def quoted_command(argv: Sequence[str]) -> int | None:
    """Which argument is itself a command for a shell, if any."""
    for place, before in enumerate(argv[:-1], 1):
        after_shell = re.fullmatch(r"-[a-z]*c", before) and any(PurePath(w).name in SHELLS for w in argv[: place - 1])
        if after_shell or before.endswith(MSRUN_SCRIPT):
            has_words = any(words for words, *_ in shell.simple_commands(argv[place]))
            return place if has_words and "$@" not in argv[place] else None  # With "$@", the flags follow it.
    return None


def editable(argv: Sequence[str]) -> tuple[list[str], Callable[[list[str]], Argv]]:
    """The trainer's words, and the way to put edited words back."""
    if (place := quoted_command(argv)) is None:
        return list(argv), tuple
    script = argv[place]
    texts = {script[w[0].start() : w[-1].end()]: w for w, *_ in shell.simple_commands(script) if w}
    tokens = texts[max(texts, key=lambda text: ("{config}" in text, ".py" in text, len(text)))]
    original = [" ".join(shlex.split(token[0])) for token in tokens]
    spelling_of = {word: token[0] for word, token in zip(original, tokens, strict=True)}  # "$DATA" must still expand.
    redirections = "".join(script[a.end() : b.start()].rstrip(" \t\\\n") for a, b in pairwise(tokens))

    def spelt(word: str) -> str:
        is_config = re.fullmatch(r"[\w=-]*\{config\}", word)  # That path is quoted when it is filled in.
        return spelling_of.get(word) or (word if is_config else shlex.quote(word))

    def close(edited: list[str]) -> Argv:
        text = script[: tokens[0].start()] + " ".join(map(spelt, edited)) + redirections + script[tokens[-1].end() :]
        return (*argv[:place], script if edited == original else text, *argv[place + 1 :])

    return list(original), close


def flag_groups(argv: Argv) -> list[str]:
    """The trainer's words, each flag joined to its values."""
    return [shlex.join(group) for group in groups(words_of(argv))]


def fill_command(argv: Argv, values: Mapping[str, object]) -> Argv:
    """Fills the placeholders. Inside a script for a shell, a value is quoted for the place in which it stands."""
    script = quoted_command(argv)
    return tuple(_fill_script(word, values) if at == script else fill(word, values) for at, word in enumerate(argv))


def _fill_script(script: str, values: Mapping[str, object]) -> str:
    by_quote = {
        "'": {name: str(value).replace("'", "'\\''") for name, value in values.items()},
        '"': {name: re.sub(r'["$`\\]', r"\\\g<0>", str(value)) for name, value in values.items()},
    }
    bare = {name: shlex.quote(str(value)) for name, value in values.items()}
    return "".join(fill(part, by_quote.get(part[:1], bare)) for part in shell.QUOTED.split(script))
