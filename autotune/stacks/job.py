"""One training job as the user wrote it, and its settings as its repo will see them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from autotune.commands import flag_script, flags
from autotune.commands.training import TrainingCommand, training_command
from autotune.configs import Config
from autotune.core.recipe import OVERFLOW_MODE, Value


@dataclass(frozen=True)
class Job:
    """A config and a command. The reference's job has only a config."""

    config: Config | None = None
    argv: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    devices: float = 1  # on all nodes
    workdir: Path = field(default_factory=Path)
    device: str = "CPU"
    emulated: str | None = None  # the chip whose arithmetic its trials imitate
    keeps_resume: bool = False  # Its trials are meant to begin at the checkpoint that it resumes from.
    versions: Mapping[str, str] = field(default_factory=dict)  # the chip and the packages on its nodes, once known

    @property
    def on_first_generation(self) -> bool:
        """A "910B" with no digit after it is a first-generation chip too. A plain "910" may be an A3."""
        is_named = re.fullmatch(r"((Ascend)?910(Pro|Premium)?[AB](, )?)+", self.versions.get("chip", ""))
        return bool(is_named) or self.emulated == "ascend910a"

    def chip_forbids(self, changes: Mapping[str, Value]) -> str | None:
        if self.on_first_generation and (OVERFLOW_MODE in changes or {"bf16", "bfloat16"} & {*changes.values()}):
            return "a first-generation 910 has no bf16, and always saturates"
        return None

    @cached_property
    def training(self) -> TrainingCommand:
        return training_command(self.with_config_path(self.argv), self.env, self.workdir)

    @property
    def uncopied_script(self) -> Path | None:
        """A launch script that is not the config, so that trials run it as it is."""
        script = self.training.script
        return None if self.config and self.config.path == script else script

    def with_config_path(self, words: Sequence[str]) -> tuple[str, ...]:
        return tuple(str(self.config.path) if self.config and word == "{config}" else word for word in words)

    def with_script_expanded(self) -> Job:
        """If the config is a launch script, reads it again with the arguments and variables that it is started with."""
        if not isinstance(self.config, flag_script.FlagScript):
            return self
        given = self.argv[self.argv.index("{config}") + 1 :] if "{config}" in self.argv else None
        return replace(self, config=flag_script.read(self.config, given, self.env))


def dashed(name: str) -> tuple[str, ...]:
    return (f"--{name.replace('_', '-')}",)


@dataclass(frozen=True)
class Syntax:
    """How a repo takes its settings. Each setting is named by its dotted config key."""

    defaults: Mapping[str, object] = field(default_factory=dict)
    spell: Callable[[str], tuple[str, ...]] = lambda name: (f"--{name}",)  # a setting's flags, the usual one first
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # a setting's further flags
    switches: Mapping[str, int] = field(default_factory=dict)  # flags that need no value, and how many they may take
    overrides: tuple[str, ...] = ()  # flags that are followed by `dotted.key=value` words
    in_config: Callable[[Job, str], bool] = lambda job, name: job.config is not None


def as_number(value: object) -> int | float | None:
    """A finite number, also from text: every flag's value is text, and PyYAML reads `1e-5` as text."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    is_whole = isinstance(value, int) or str(value).lstrip("+-").isdigit()
    return (int(number) if is_whole else number) if math.isfinite(number) else None


class ResolvedArgs:
    """Reads and edits each setting where it takes effect. The command beats the config, which beats the defaults."""

    def __init__(self, job: Job, syntax: Syntax) -> None:
        self.job, self._syntax = job, syntax
        self.devices = max(1, int(job.devices))  # A share of a CPU is still one replica.
        self.argv, self.env = tuple(job.argv), dict(job.env)
        self.keys: dict[str, object] = {}  # only the config's keys that were set
        self.notes: list[str] = []  # what the user would not expect, such as a resume that was turned off

    def replicas(self, switch: str | None) -> int:
        """The devices that share a batch. A reference has no command, and a launch script may turn the switch on."""
        return 1 if switch and self.job.training.shows_all_flags and not self.is_on(switch) else self.devices

    def names(self) -> list[str]:
        """Every setting that the config or the command gives."""
        config = self.job.config.leaves() if self.job.config else {}
        return list(dict.fromkeys([*config, *map(flags.key, flags.named_values(flags.words_of(self.argv)))]))

    def given(self, name: str) -> Any:
        """What the command or the config says, or `None`."""
        if used := self._flags_used(name):
            value = None if self._syntax.switches.get(name) == 0 else flags.get_flag(self.argv, used[0])
            return True if value is None else value
        if (override := self._override(name)) is not None:
            return override
        config = self.job.config if self._syntax.in_config(self.job, name) else None
        return self.keys.get(name, config.get(name) if config else None)

    def get(self, name: str) -> Any:
        value = self.given(name)
        return self._syntax.defaults.get(name) if value is None else value

    def has(self, name: str) -> bool:
        return self.given(name) is not None

    def first(self, *names: str) -> str | None:
        return next(filter(self.has, names), None)

    def number(self, *names: str) -> int | float | None:
        """The value of the first of these settings that is given, or else the last one's default."""
        return as_number(self.get(self.first(*names[:-1]) or names[-1]))

    def count(self, name: str) -> int:
        """A multiplier, such as accumulation steps, which is 1 unless it is set."""
        return max(1, int(self.number(name) or 1))

    def numbers(self, name: str) -> tuple[float, ...]:
        used, value = self._flags_used(name), self.get(name)
        items = flags.flag_values(self.argv, used[0]) if used else value if isinstance(value, list | tuple) else [value]
        return tuple(number for number in map(as_number, items) if number is not None)

    def text(self, name: str) -> str:
        return "" if (value := self.get(name)) is None else str(value)

    def is_on(self, name: str) -> bool:
        return self.text(name).lower() not in ("", "false", "no", "n", "f", "off", "0", "none", "null")

    def update(self, settings: Mapping[str, object]) -> None:
        for name, value in settings.items():
            self.set(name, value)

    def set(self, name: str, value: Any) -> None:
        """Sets a value, or the result of a function. One that holds already is not written, to keep exports small."""
        value = value(self) if callable(value) else value
        if not self._holds(name, value) and (value is None or name in self._syntax.switches):
            for flag in self._flags_used(name):
                self.argv = flags.drop_flag(self.argv, flag, values=self._syntax.switches.get(name, 1))
        if self._holds(name, value):
            return
        for flag in (used := self._flags_used(name)):
            self.argv = flags.set_flag(self.argv, flag, value)
        if self._override(name) is not None:
            self._set_override(name, value)
        elif not used:
            self._add(name, value)

    def _holds(self, name: str, value: object) -> bool:
        if isinstance(value, int | float):
            return (self.is_on(name) if isinstance(value, bool) else self.number(name)) == value
        return bool(self.given(name) is None if value is None else self.get(name) == value)

    def _add(self, name: str, value: Any) -> None:
        if self._syntax.in_config(self.job, name):
            was_float = isinstance(self.given(name), float)
            self.keys[name] = float(value) if was_float and type(value) is int else value
        elif value is True and name in self._syntax.switches:
            self.argv = flags.add_args(self.argv, self._flags(name)[:1])
        else:
            self.argv = flags.set_flag(self.argv, self._flags(name)[0], value)

    def _flags(self, name: str) -> tuple[str, ...]:
        return self._syntax.spell(name) + self._syntax.aliases.get(name, ())

    def _flags_used(self, name: str) -> list[str]:
        return [flag for flag in self._flags(name) if flags.has_flag(self.argv, flag)]

    def _override(self, name: str) -> str | None:
        words = [word for flag in self._syntax.overrides for word in flags.flag_values(self.argv, flag)]
        return dict(word.partition("=")[::2] for word in words).get(name)

    def _set_override(self, name: str, value: object) -> None:
        text = str(value)
        if isinstance(value, float) and "." not in text:
            text = text.replace("e", ".0e")  # The value is read as YAML, where 1e-05 is text.
        for flag in self._syntax.overrides:
            words = flags.flag_values(self.argv, flag)
            edited = tuple(f"{name}={text}" if word.startswith(f"{name}=") else word for word in words)
            self.argv = flags.set_flag(self.argv, flag, edited)
