"""Follow files that a trainer is writing."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

from autotune.core.layout import TrialFolder
from autotune.worker.failures import lines_of
from autotune.worker.supervisor import Masker

_CHUNK_BYTES = 1 << 18
_ANCHOR_BYTES = 256
_END_BYTES = 1 << 17  # of each log in which the cause of a failure is looked for
_MOST_LOGS = 64
_BAR = re.compile(r"\d% ?\||[━█▏▎▍▌▋▊▉]{3}|\[[=>.#]{10,} *\]")


class Tail:
    """A file's new bytes. It may not exist yet, and may be emptied or replaced."""

    def __init__(self, path: Path, *, skip_present: bool = False) -> None:
        self.path = path
        self.decode = codecs.getincrementaldecoder("utf-8-sig")(errors="replace").decode
        self._offset = 0
        self._anchor = b""  # the bytes before the offset: if they change, this is another file
        self._skipped: os.stat_result | None = None
        if skip_present:
            self._skipped = path.stat()
            self._offset = self._skipped.st_size
            self._anchor = self._bytes_at(max(0, self._offset - _ANCHOR_BYTES), min(self._offset, _ANCHOR_BYTES))

    def read(self, *, final: bool = False) -> bytes:
        if final and self._rewritten_alike():
            self._offset, self._anchor = 0, b""
        data = self._bytes_at(self._offset - len(self._anchor), len(self._anchor) + _CHUNK_BYTES)
        if not data.startswith(self._anchor):
            if not data and not self.path.exists():  # renamed, or not reachable for a moment
                return b""
            self._offset, self._anchor = 0, b""
            data = self._bytes_at(0, _CHUNK_BYTES)
        new = data[len(self._anchor) :]
        if new:
            self._offset += len(new)
            self._anchor, self._skipped = data[-_ANCHOR_BYTES:], None
        return new

    def _rewritten_alike(self) -> bool:
        """Whether an earlier run's file has been written again, to the same length and with the same ending."""
        if self._skipped is None or not self.path.exists():
            return False
        now = self.path.stat()
        return now.st_size == self._skipped.st_size and now.st_mtime_ns != self._skipped.st_mtime_ns

    def _bytes_at(self, offset: int, size: int) -> bytes:
        try:
            with self.path.open("rb", buffering=0) as file:
                return os.pread(file.fileno(), size, offset)
        except OSError:
            return b""


class LogFiles:
    """The files of `trial.log.files`. They are copied into the trial's log, since the next trial may overwrite them."""

    def __init__(self, find: Callable[[], list[Path]], log: Path, secrets: list[bytes]) -> None:
        self._find, self._log, self._secrets = find, log, secrets
        self._tails = {path: Tail(path, skip_present=True) for path in self._files()}
        self._maskers: dict[Path, Masker] = {}
        self._last_copied: Path | None = None

    @property
    def written(self) -> list[Path]:
        """The files that this trial has written to."""
        return list(self._maskers)

    def look_for_more(self) -> None:
        for path in self._files():
            if path not in self._tails:
                self._tails[path] = Tail(path)

    def read(self, *, final: bool = False) -> Iterator[tuple[Path, str]]:
        for path, tail in self._tails.items():
            if data := tail.read(final=final):
                self._copy(path, self._maskers.setdefault(path, Masker(self._secrets)).feed(data))
                yield path, tail.decode(data)

    def close(self) -> None:
        for path, masker in self._maskers.items():
            self._copy(path, masker.close())

    def _files(self) -> list[Path]:
        return [path for path in self._find() if path.is_file() and path.resolve() != self._log.resolve()]

    def _copy(self, path: Path, data: bytes) -> None:
        if not data:
            return
        heading = b"" if path == self._last_copied else b"\n==> %s <==\n" % os.fsencode(path)
        self._last_copied = path
        with self._log.open("ab") as log:
            log.write(heading + data)


def start_of(path: Path) -> str:
    """The part of a log in which a trainer prints its settings."""
    log = Tail(path)
    return log.decode(log.read())


def last_lines(path: Path, count: int) -> list[str]:
    """The end of a log as a terminal would leave it, so that only the last frame of a progress bar remains."""
    lines = (line.rstrip("\r").rpartition("\r")[2] for line in end_of(path, 1 << 20).split("\n"))
    runs = groupby((line for line in lines if line.replace("\x1b[A", "").strip()), lambda line: bool(_BAR.search(line)))
    return [line for is_bar, run in runs for line in list(run)[-1 if is_bar else 0 :]][-count:]


def ends_of_logs(folder: TrialFolder, named: Sequence[Path] = ()) -> list[str]:
    """The last lines of every rank's log: any in `{out}`, those that the target has `named`, and our own."""
    others = [path for path in sorted(folder.out.rglob("*.log")) if path.is_file()][:_MOST_LOGS]
    return [
        line for path in dict.fromkeys([*others, *named, folder.log]) for line in lines_of(end_of(path, _END_BYTES))
    ]


def end_of(path: Path, size: int, *, start: int = 0) -> str:
    """The last `size` bytes of a file, leaving out any before `start`."""
    try:
        with path.open("rb") as file:
            file.seek(max(start, path.stat().st_size - size))
            return file.read(size).decode(errors="replace")
    except OSError:
        return ""
