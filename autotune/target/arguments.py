"""Find, add and remove a run of arguments, such as `--amp --amp-dtype bf16`, in a command."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence

from autotune.stacks import flags
from autotune.values.placeholders import fill

Argv = tuple[str, ...]

QUOTED = re.compile(r"""(\\.|'[^']*'|"(?:\\.|[^"\\])*")""", re.DOTALL)  # as a shell sees it

_FLAG = re.compile(r"--?[A-Za-z]")


def _groups(args: Sequence[str]) -> list[tuple[str | None, Argv]]:
    """Each flag with its values. A word before any flag, such as Hydra's `a.b=1`, stands alone."""
    groups: list[tuple[str | None, Argv]] = []
    for word in args:
        if _FLAG.match(word):
            flag, equals, value = word.partition("=")
            groups.append((flag, (value,) if equals else ()))
        elif groups and groups[-1][0]:
            groups[-1] = (groups[-1][0], (*groups[-1][1], word))
        else:
            groups.append((None, (word,)))
    return groups


def _holds(argv: Argv, flag: str | None, values: Argv) -> bool:
    if flag is None:
        return values[0] in argv
    return flags.has_flag(argv, flag) and flags.flag_values(argv, flag)[: len(values)] == values


def has_args(argv: Argv, args: Sequence[str]) -> bool:
    return all(_holds(argv, *group) for group in _groups(args))


def drop_args(argv: Argv, args: Sequence[str]) -> Argv:
    for flag, values in _groups(args):
        if flag is None:
            argv = tuple(word for word in argv if word != values[0])
        elif _holds(argv, flag, values):
            argv = flags.drop_flag(argv, flag, values=len(values))
    return argv


def add_args(argv: Argv, args: Sequence[str]) -> Argv:
    """A flag that the command has already takes the new values in place."""
    for flag, values in _groups(args):
        if _holds(argv, flag, values):
            continue
        if flag is None:
            argv = (*argv, *values)
        elif not values:
            argv = flags.add_switch(argv, flag)
        elif f"{flag}={values[0]}" in args and not flags.has_flag(argv, flag) and flags.words_of(argv) == list(argv):
            argv = (*argv, f"{flag}={values[0]}", *values[1:])  # gflags and Hydra take no other spelling
        else:
            argv = flags.set_flag(argv, flag, values if values[1:] else values[0])
    return argv


def fill_command(argv: Argv, values: Mapping[str, object]) -> Argv:
    """Where the user's command hands a script to a shell, a value is quoted for the place in which it stands."""
    script = flags.quoted_command(argv)
    return tuple(_fill_script(word, values) if at == script else fill(word, values) for at, word in enumerate(argv))


def _fill_script(script: str, values: Mapping[str, object]) -> str:
    by_quote = {
        "'": {name: str(value).replace("'", "'\\''") for name, value in values.items()},
        '"': {name: re.sub(r'["$`\\]', r"\\\g<0>", str(value)) for name, value in values.items()},
    }
    bare = {name: shlex.quote(str(value)) for name, value in values.items()}
    return "".join(fill(part, by_quote.get(part[:1], bare)) for part in QUOTED.split(script))
