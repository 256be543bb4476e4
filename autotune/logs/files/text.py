"""A log as a file, a pipe or a file that is still growing."""

from __future__ import annotations

import codecs
import io
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Protocol, cast

from autotune.core.errors import BadInputError
from autotune.core.events import Epoch, Event, Length, Loss, MissingLoss, Notice, Unit
from autotune.logs import LogReader, describe_guesses
from autotune.logs.suggest import NO_LOSS, suggest_pattern

_CHUNK = 1 << 16
_SAMPLE = 1 << 15  # characters kept from each end of a log, to explain an unknown format
_POLL_SECONDS = 0.1


class Log(Protocol):
    """Every kind of file is read through this. The properties describe what has been read so far."""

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


def chunks_of(stream: io.BufferedIOBase) -> Iterator[bytes]:
    """Whatever has arrived, without waiting for a pipe to fill a chunk."""
    return iter(lambda: stream.read1(_CHUNK), b"")


def read_file(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from chunks_of(cast(io.BufferedIOBase, file))


def follow_file(path: Path, is_over: Callable[[float], bool]) -> Iterator[bytes]:
    """`is_over` is told for how many seconds the file has been quiet. If emptied or replaced, it is read anew."""
    while True:
        with path.open("rb") as file:
            inode, quiet = path.stat().st_ino, 0.0
            while True:
                for chunk in chunks_of(cast(io.BufferedIOBase, file)):
                    yield chunk
                    quiet = 0.0
                if not file.seekable() or is_over(quiet):
                    return
                time.sleep(_POLL_SECONDS)
                quiet += _POLL_SECONDS
                if _was_replaced(path, inode, file.tell()):
                    yield b"\n"
                    break


def _was_replaced(path: Path, inode: int, size: int) -> bool:
    try:
        now = path.stat()
    except FileNotFoundError:
        return False  # between a rotation's two renames
    return now.st_ino != inode or now.st_size < size


class TextLog:
    def __init__(self, name: str, chunks: Iterable[bytes], reader: LogReader) -> None:
        self._name, self._chunks, self._reader = name, chunks, reader
        self._head = self._tail = ""
        self._has_events = self._has_loss = False

    def __iter__(self) -> Iterator[Event]:
        try:
            for text in codecs.iterdecode(self._chunks, "utf-8", "replace"):
                self._head += text[: _SAMPLE - len(self._head)]
                self._tail = (self._tail + text)[-_SAMPLE:]
                yield from self._noted(self._reader.feed(text))
        except OSError as error:
            raise BadInputError(f"{self._name}: cannot be read: {error.strerror}") from None
        yield from self._noted(self._reader.close())
        if not self._has_events:
            raise BadInputError(f"{self._name}: {self._why_unread()}")

    @property
    def format(self) -> str | None:
        return self._reader.format

    @property
    def unit(self) -> Unit:
        return self._reader.unit

    @property
    def prints_overflows(self) -> bool:
        return self._reader.prints_overflows

    @property
    def notes(self) -> tuple[str, ...]:
        return (
            *self._reader.patterns.notes,
            *filter(None, [describe_guesses(self._reader.guesses), self.unread_loss()]),
        )

    def unread_loss(self) -> str | None:
        """How to read what may be the loss, if none has been recognised."""
        hint = None if self._has_loss else self._hint(least_lines=3)
        return hint and f"No training loss was recognised. {hint}"

    def _noted(self, events: list[Event]) -> list[Event]:
        self._has_events = self._has_events or any(
            event.topic == "nan-gradient" if isinstance(event, Notice) else not isinstance(event, Length | Epoch)
            for event in events
        )
        self._has_loss = self._has_loss or any(isinstance(event, Loss | MissingLoss) for event in events)
        return events

    def _why_unread(self) -> str:
        head = self._head
        if not (head + self._tail).strip("\ufeff \t\r\n"):
            return "is empty. If the job is running, it may be buffering its output: set PYTHONUNBUFFERED=1"
        if sum(char == "\ufffd" or (char < " " and char not in "\t\r\n\x1b") for char in head) > len(head) / 4:
            return "is a binary file, or text that is not UTF-8. If it is compressed, unpack it first"
        if self._reader.unmatched:
            return " ".join(["has no loss and no score.", *self._reader.patterns.notes, self._hint() or ""]).strip()
        if self.format and not self._hint(least_lines=3):
            return (
                f"is in the {self.format} format, but has no loss and no evaluation yet, so there is nothing to judge"
            )
        return f"has no loss and no score by a name that we know. {self._hint() or NO_LOSS}"

    def _hint(self, least_lines: int = 1) -> str | None:
        sample = self._head if len(self._head) < _SAMPLE else f"{self._head}\n{self._tail}"
        return suggest_pattern(sample, least_lines=least_lines)
