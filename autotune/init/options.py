"""What the user told `autotune init`. All that is left out is worked out."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.commands.training import CONFIG_SUFFIXES
from autotune.core.errors import BadInputError


@dataclass(frozen=True)
class InitOptions:
    config: Path | None = None
    logs: Sequence[Path] = ()
    reference_config: Path | None = None
    reference_devices: int | None = None
    metric: str | None = None
    mode: str | None = None
    take: str = "last"
    values: Sequence[float] = ()
    tolerance: str | None = None
    stack: str | None = None
    command: Sequence[str] = ()
    workdir: Path | None = None
    resources: Mapping[str, float] | None = None
    name: str | None = None


def config_and_command(arguments: Sequence[str], command: str | None) -> tuple[Path | None, list[str]]:
    """The arguments are CONFIG, a command, or both. The parser has removed the `--` between them."""
    words, config = list(arguments), None
    if words and _is_config(words[0], is_alone=len(words) == 1):
        config = Path(words.pop(0))
    if words and command:
        raise BadInputError("the command is given twice. Keep either --command or the words after --.")
    text = command or (words[0] if len(words) == 1 and not os.path.lexists(words[0]) else None)
    try:
        return config, words if text is None else shlex.split(text.replace("\\\n", ""))
    except ValueError as error:
        raise BadInputError(f"the command cannot be split into arguments: {str(error).lower()}.") from None


def _is_config(word: str, *, is_alone: bool) -> bool:
    """A script alone is a config too. What is not, is a program or a whole command in quotes."""
    program = next(iter(word.split()), "")
    if not os.path.lexists(word) and ("=" in program or shutil.which(program)):
        return False
    is_program = shutil.which(word) and not word.endswith((".sh", ".py"))
    return word.lower().endswith(CONFIG_SUFFIXES) or (is_alone and not is_program)
