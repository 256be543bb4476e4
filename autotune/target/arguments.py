"""A command's arguments, filled in or shown."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping

from autotune.commands import flags, shell
from autotune.commands.flags import Argv
from autotune.core.placeholders import fill


def flag_groups(argv: Argv) -> list[str]:
    """The trainer's words, each flag joined to its values."""
    return [shlex.join(group) for group in flags.groups(flags.words_of(argv))]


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
    return "".join(fill(part, by_quote.get(part[:1], bare)) for part in shell.QUOTED.split(script))
