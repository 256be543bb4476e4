"""A job's settings as its repo will see them: the command beats the config, and the config beats the defaults."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from autotune.commands import flags
from autotune.stacks.job import Job


def dashed(name: str) -> tuple[str, ...]:
    return (f"--{name.replace('_', '-')}",)


@dataclass(frozen=True)
class Syntax:
    """How a repo takes its settings. Each is named by its dotted config key."""

    defaults: Mapping[str, object] = field(default_factory=dict)
    spell: Callable[[str], tuple[str, ...]] = lambda name: (f"--{name}",)  # its flags, the usual one first
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # its further flags
    switches: Mapping[str, int] = field(default_factory=dict)  # flags that need no value, and how many they may take
    overrides: tuple[str, ...] = ()  # flags that are followed by `dotted.key=value` words
    in_config: Callable[[Job, str], bool] = lambda job, name: job.config is not None


def as_number(value: object) -> int | float | None:
    """PyYAML reads `1e-5` as text, and every flag's value is text."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    if not math.isfinite(number):
        return None
    return int(number) if isinstance(value, int) or str(value).lstrip("+-").isdigit() else number


class ResolvedArgs:
    """Reads each setting from, and writes it to, the place where it takes effect. It keeps what was written."""

    def __init__(self, job: Job, syntax: Syntax) -> None:
        self.job = job
        self.argv = tuple(job.argv)  # the whole command
        self.keys: dict[str, object] = {}  # only the config's keys that were set
        self.env: dict[str, str] = {}  # only the variables that were set
        self.notes: list[str] = []  # what the user would not expect, such as a resume that was turned off
        self._syntax = syntax

    @property
    def devices(self) -> int:
        """A share of a card is still one replica."""
        return max(1, int(self.job.devices))

    def replicas(self, switch: str | None) -> int:
        """The devices that share a batch. A reference has no command, and a launch script may turn the switch on."""
        return 1 if switch and self.job.shows_flags and not self.is_on(switch) else self.devices

    def names(self) -> list[str]:
        """Every setting that the config or the command gives."""
        config = self.job.config.leaves() if self.job.config else {}
        return list(dict.fromkeys([*config, *map(flags.key, flags.named_values(flags.words_of(self.argv)))]))

    def given(self, name: str) -> Any:
        """What the user's command or config says, or `None`."""
        if used := self._flags_used(name):
            takes_no_value = self._syntax.switches.get(name) == 0
            value = None if takes_no_value else flags.get_flag(self.argv, used[0])
            return True if value is None else value
        if (override := self._override(name)) is not None:
            return override
        if name in self.keys:
            return self.keys[name]
        config = self.job.config
        return config.get(name) if config is not None and self._syntax.in_config(self.job, name) else None

    def get(self, name: str) -> Any:
        value = self.given(name)
        return self._syntax.defaults.get(name) if value is None else value

    def has(self, name: str) -> bool:
        return self.given(name) is not None

    def first(self, *names: str) -> str | None:
        return next(filter(self.has, names), None)

    def number(self, name: str) -> int | float | None:
        return as_number(self.get(name))

    def count(self, name: str) -> int:
        """A multiplier, such as accumulation steps: 1 unless it is set."""
        return max(1, int(self.number(name) or 1))

    def numbers(self, name: str) -> tuple[float, ...]:
        used, value = self._flags_used(name), self.get(name)
        items = flags.flag_values(self.argv, used[0]) if used else value if isinstance(value, list | tuple) else [value]
        return tuple(number for number in map(as_number, items) if number is not None)

    def text(self, name: str) -> str:
        value = self.get(name)
        return "" if value is None else str(value)

    def is_on(self, name: str) -> bool:
        return self.text(name).lower() not in ("", "false", "no", "n", "f", "off", "0", "none", "null")

    def set(self, name: str, value: Any) -> None:
        """A function is asked for the value. A setting that has it already is left alone, to keep exports small."""
        value = value(self) if callable(value) else value
        if self._holds(name, value):
            return
        if value is None or name in self._syntax.switches:
            self._drop_flags(name)
            if self._holds(name, value):
                return
        used = self._flags_used(name)
        for flag in used:
            self.argv = flags.set_flag(self.argv, flag, value)
        if self._override(name) is not None:
            self._set_override(name, value)
        elif not used:
            self._add(name, value)

    def _holds(self, name: str, value: object) -> bool:
        if isinstance(value, bool):
            return self.is_on(name) == value
        if isinstance(value, int | float):
            return self.number(name) == value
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

    def _drop_flags(self, name: str) -> None:
        for flag in self._flags_used(name):
            self.argv = flags.drop_flag(self.argv, flag, values=self._syntax.switches.get(name, 1))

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
