"""Copies a trial's files from a node that does not share the run folder, as they grow."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

CHUNK_BYTES = 8 * 2**20
_GROWING = (".log", ".jsonl")


@dataclass(frozen=True)
class Chunk:
    name: str
    offset: int
    data: bytes
    mode: int


class FileSync:
    """The files at the top of the folder. Checkpoints stay where they are: in `out/`, or too large for one chunk."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sent: dict[str, tuple[int, int]] = {}  # bytes, and the time of the last change

    def chunks(self) -> list[Chunk]:
        """What has changed since the last call; call again until there is nothing."""
        chunks = []
        for path in self._folder.glob("[!.]*"):
            with suppress(OSError):  # a trainer may delete its files
                if path.is_file() and not path.is_symlink() and (chunk := self._chunk_of(path)):
                    chunks.append(chunk)
        return chunks

    def _chunk_of(self, path: Path) -> Chunk | None:
        status = path.stat()
        sent, changed = self._sent.get(path.name, (0, 0))
        growing = path.suffix in _GROWING
        if (sent, changed) == (status.st_size, status.st_mtime_ns) or (not growing and status.st_size > CHUNK_BYTES):
            return None
        offset = sent if growing and sent <= status.st_size else 0
        with path.open("rb") as file:
            file.seek(offset)
            data = file.read(CHUNK_BYTES)
        self._sent[path.name] = (offset + len(data), status.st_mtime_ns)
        return Chunk(path.name, offset, data, status.st_mode & 0o777)


def write_chunks(folder: Path, chunks: Iterable[Chunk]) -> None:
    for chunk in chunks:
        # A full disk here costs a stretch of log, which is no reason to end days of training there.
        with suppress(OSError):
            path = folder / Path(chunk.name).name
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, chunk.mode), "wb") as file:
                file.seek(chunk.offset)
                file.write(chunk.data)
                if not chunk.offset:
                    file.truncate()
