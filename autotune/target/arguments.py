"""Find, add and remove a run of arguments, such as `--amp --amp-dtype bf16`, in a command."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence

from autotune.configs import flags
from autotune.core.placeholders import fill

Argv = tuple[str, ...]


def _groups(args: Sequence[str]) -> list[Argv]:
    """Each flag with its values. A word before any flag, such as Hydra's `a.b=1`, stands alone."""
    groups: list[Argv] = []
    for word in args:
        if groups and flags.FLAG.match(groups[-1][0]) and not flags.FLAG.match(word):
            groups[-1] += (word,)
        else:
            groups.append((word,))
    return groups


def _flag_and_values(group: Argv) -> tuple[str | None, Argv]:
    if not flags.FLAG.match(group[0]):
        return None, group
    flag, equals, value = group[0].partition("=")
    return flag, (value, *group[1:]) if equals else group[1:]


def _holds(argv: Argv, group: Argv) -> bool:
    flag, values = _flag_and_values(group)
    if flag is None:
        return values[0] in argv
    return flags.has_flag(argv, flag) and flags.flag_values(argv, flag)[: len(values)] == values


def has_args(argv: Argv, args: Sequence[str]) -> bool:
    return all(_holds(argv, group) for group in _groups(args))


def drop_args(argv: Argv, args: Sequence[str]) -> Argv:
    for group in _groups(args):
        flag, values = _flag_and_values(group)
        if flag is None:
            argv = tuple(word for word in argv if word != values[0])
        elif _holds(argv, group):
            argv = flags.drop_flag(argv, flag, values=len(values))
    return argv


def add_args(argv: Argv, args: Sequence[str]) -> Argv:
    """A flag that the command has already takes the new values in place."""
    had = argv
    for group in _groups(args):
        flag, values = _flag_and_values(group)
        if _holds(argv, group):
            continue
        if flag and flags.has_flag(had, flag):
            argv = flags.set_flag(argv, flag, values if values[1:] else values[0])
        else:
            argv = flags.add_args(argv, group)
    return argv


def flag_groups(argv: Argv) -> list[str]:
    """The trainer's words, each flag joined to its values."""
    return [shlex.join(group) for group in _groups(flags.words_of(argv))]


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
    return "".join(fill(part, by_quote.get(part[:1], bare)) for part in flags.QUOTED.split(script))
