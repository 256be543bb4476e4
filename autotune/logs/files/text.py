"""A log as a file, a pipe or a file that is still growing."""

from __future__ import annotations

import codecs
import contextlib
import io
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

from autotune.core.errors import BadInputError
from autotune.core.events import Epoch, Event, Length, Loss, MissingLoss, Notice, Unit
from autotune.logs.patterns import suggest_pattern
from autotune.logs.reader import LogReader, describe_guesses

_CHUNK = 1 << 16
_SAMPLE = 1 << 15  # characters kept from each end of a log, to explain an unknown format
_POLL_SECONDS = 0.1
_NO_LOSS = (
    "No line looks like a training loss. If one holds it, give a pattern for it in a target file, "
    "as in `trial: {log: {loss: 'TEXT BEFORE THE LOSS (\\S+)'}}`."
)


@dataclass
class Log:
    """A file of any kind. Its events raise BadInputError if it cannot be read, or holds no training run."""

    events: Generator[Event, None, None]
    format: str | None = None
    unit: Unit = "step"  # what an event's `step` counts
    notes: tuple[str, ...] = ()  # what the user should know about how the file was read
    prints_overflows: bool = False  # If so, no report of an overflow means that there was none.


def chunks_of(stream: BinaryIO) -> Iterator[bytes]:
    """Whatever has arrived, without waiting for a pipe to fill a chunk."""
    return iter(lambda: cast(io.BufferedIOBase, stream).read1(_CHUNK), b"")


def read_file(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from chunks_of(file)


def follow_file(path: Path, is_over: Callable[[float], bool]) -> Iterator[bytes]:
    """`is_over` is told for how many seconds the file has been quiet. If emptied or replaced, it is read anew."""
    while True:
        with path.open("rb") as file:
            inode, quiet, was_replaced = path.stat().st_ino, 0.0, False
            while not was_replaced:
                for chunk in chunks_of(file):
                    yield chunk
                    quiet = 0.0
                if not file.seekable() or is_over(quiet):
                    return
                time.sleep(_POLL_SECONDS)
                quiet += _POLL_SECONDS
                with contextlib.suppress(FileNotFoundError):  # There is no file between a rotation's two renames.
                    was_replaced = (now := path.stat()).st_ino != inode or now.st_size < file.tell()
        yield b"\n"


class TextLog(Log):
    """The fields that describe a text log are filled in when its events end or are closed."""

    def __init__(self, name: str, chunks: Iterable[bytes], reader: LogReader) -> None:
        super().__init__(self._read(name, chunks))
        self._reader = reader
        self._head = self._tail = ""
        self._has_events = self._has_loss = False

    def _read(self, name: str, chunks: Iterable[bytes]) -> Generator[Event, None, None]:
        reader = self._reader
        try:
            for text in codecs.iterdecode(chunks, "utf-8", "replace"):
                self._head += text[: _SAMPLE - len(self._head)]
                self._tail = (self._tail + text)[-_SAMPLE:]
                yield from self._noted(reader.feed(text))
            yield from self._noted(reader.close())
        except OSError as error:
            raise BadInputError(f"{name}: cannot be read: {error.strerror}") from None
        finally:
            self.format, self.unit, self.prints_overflows = reader.format, reader.unit, reader.prints_overflows
            self.notes = (*reader.patterns.notes, *filter(None, [describe_guesses(reader.guesses), self.unread_loss()]))
        if not self._has_events:
            raise BadInputError(f"{name}: {self._why_unread()}")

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
        return f"has no loss and no score by a name that we know. {self._hint() or _NO_LOSS}"

    def _hint(self, least_lines: int = 1) -> str | None:
        sample = self._head if len(self._head) < _SAMPLE else f"{self._head}\n{self._tail}"
        return suggest_pattern(sample, least_lines=least_lines)
