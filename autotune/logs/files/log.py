"""What every kind of file is read through."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from autotune.core.events import Event, Unit


class Log(Protocol):
    """The properties describe what has been read so far."""

    def __iter__(self) -> Iterator[Event]:
        """Raises BadInputError if the file cannot be read, or turns out to hold no training run."""

    @property
    def format(self) -> str | None: ...

    @property
    def unit(self) -> Unit:
        """What an event's `step` counts."""

    @property
    def prints_overflows(self) -> bool:
        """Whether no report of an overflow means that there was none."""

    @property
    def notes(self) -> tuple[str, ...]:
        """What the user should know about how the file was read."""
