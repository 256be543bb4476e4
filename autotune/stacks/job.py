"""What a stack is handed, and what it hands back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from autotune.configs import Config, flags
from autotune.stacks.launchers import TrainingCommand, training_command


@dataclass(frozen=True)
class Job:
    """One training job as the user wrote it. A reference's has no command."""

    config: Config | None = None
    argv: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    devices: float = 1  # on all nodes
    workdir: Path = field(default_factory=Path)
    keeps_resume: bool = False  # its trials are meant to begin at the checkpoint that it resumes from
    versions: Mapping[str, str] = field(default_factory=dict)  # the chip and the packages on its nodes, once known

    @cached_property
    def training(self) -> TrainingCommand:
        return training_command(self.argv, self.env, self.workdir, self.config.path if self.config else None)

    @property
    def shows_flags(self) -> bool:
        """False for a reference, which has no command, and for a launch script, which may add flags of its own."""
        return any(word.endswith(".py") for word in flags.words_of(self.argv))

    @property
    def uncopied_script(self) -> Path | None:
        """A launch script that is not the config, so that trials run it as it is."""
        script = self.training.script
        return None if self.config and self.config.path == script else script


@dataclass(frozen=True)
class Edits:
    keys: Mapping[str, object]  # dotted config keys; a value may hold `{out}`
    argv: tuple[str, ...]  # the whole new command
    env: Mapping[str, str]  # only the variables to set
    notes: tuple[str, ...] = ()  # what the user would not expect, such as a resume that was turned off
