"""One training job, as the user wrote it."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from autotune.commands import flag_script
from autotune.commands.training import TrainingCommand, training_command
from autotune.configs import Config


@dataclass(frozen=True)
class Job:
    """A reference's job has no command."""

    config: Config | None = None
    argv: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    devices: float = 1  # on all nodes
    workdir: Path = field(default_factory=Path)
    keeps_resume: bool = False  # its trials are meant to begin at the checkpoint that it resumes from
    device: str = "CPU"
    emulated: str | None = None  # the chip whose arithmetic its trials imitate
    versions: Mapping[str, str] = field(default_factory=dict)  # the chip and the packages on its nodes, once known

    @property
    def on_first_generation(self) -> bool:
        """A "910B" with no digit after it is a first-generation chip too. A plain "910" may be an A3."""
        is_named = re.fullmatch(r"((Ascend)?910(Pro|Premium)?[AB](, )?)+", self.versions.get("chip", ""))
        return bool(is_named) or self.emulated == "ascend910a"

    def started(self) -> Job:
        """The job, with a launch script that is its config read under this command's arguments and variables."""
        if not isinstance(self.config, flag_script.FlagScript):
            return self
        given = self.argv[self.argv.index("{config}") + 1 :] if "{config}" in self.argv else None
        return replace(self, config=flag_script.read(self.config, given, self.env))

    def config_for_trial(self, out: Path | None) -> tuple[Config | None, Mapping[str, str]]:
        """A launch script's copy takes the trial's port and cards, from these variables. Other configs are as given."""
        if not isinstance(self.config, flag_script.FlagScript):
            return self.config, {}
        copy = flag_script.isolated(self.config, self.training, out, in_bash=Path(self.argv[0]).name == "bash")
        return copy, flag_script.VARIABLES

    @cached_property
    def training(self) -> TrainingCommand:
        return training_command(self.with_config_path(self.argv), self.env, self.workdir)

    def with_config_path(self, words: Sequence[str]) -> tuple[str, ...]:
        return tuple(str(self.config.path) if self.config and word == "{config}" else word for word in words)

    @property
    def shows_flags(self) -> bool:
        """False for a reference, which has no command, and for a launch script, which may add flags of its own."""
        return self.training.trainer.endswith(".py") and self.training.script is None

    @property
    def uncopied_script(self) -> Path | None:
        """A launch script that is not the config, so that trials run it as it is."""
        script = self.training.script
        return None if self.config and self.config.path == script else script
