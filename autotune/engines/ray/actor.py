"""The actor that runs one trial on one node, and sends its files back if the node does not share the run folder."""

from __future__ import annotations

import os
import queue
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import ray

from autotune.core.spec import JobSpec, Progress
from autotune.core.trial import Outcome
from autotune.engines.engine import always_ending
from autotune.worker import Placement, run_trial, supervisor
from autotune.worker.folder import clean_up
from autotune.worker.orphans import sweep_unsupervised
from autotune.worker.placement import lease_ports

_QUIET_SECONDS = 1  # it answers at least this often, so that silence means trouble
CHUNK_BYTES = 8 * 2**20
_GROWING = (".log", ".jsonl")


@dataclass(frozen=True)
class Chunk:
    name: str
    offset: int
    data: bytes
    mode: int


@dataclass(frozen=True)
class Update:
    progress: list[Progress]
    chunks: list[Chunk]
    outcome: Outcome | None  # only in the last update


class TrialActor:
    def __init__(self) -> None:
        self._granted = ray.get_runtime_context().get_accelerator_ids()
        self._updates: queue.SimpleQueue[Progress | Outcome] = queue.SimpleQueue()
        self._cancelled = threading.Event()
        self._sync: FileSync | None = None
        self._outcome: Outcome | None = None
        threading.Thread(target=_end_with_raylet, daemon=True).start()

    def granted(self, kind: str) -> list[str]:
        return list(self._granted.get(kind, ()))

    def prepare(self, mark: Path) -> None:
        """The driver has left `mark` in the trial's folder, so it shows whether this node shares that folder."""
        sweep_unsupervised(mark.parent.parent)  # the driver can sweep only its own node
        for folder in reversed(mark.parents):
            with suppress(OSError):  # opening it makes NFS drop what it has cached
                os.close(os.open(folder, os.O_RDONLY))
        if mark.exists():
            return
        self._sync = FileSync(mark.parent)
        with suppress(OSError):  # as a rule there is none, but an earlier study's checkpoints must not be scored
            mark.parent.rename(f"{mark.parent}.earlier-{time.time_ns()}")

    def lease_port(self, node: str) -> int:
        self._ports = lease_ports(node)  # held until this process ends
        return self._ports.port

    def start(self, spec: JobSpec, place: Placement) -> None:
        def run() -> Outcome:
            return run_trial(spec, self._updates.put, self._cancelled.is_set, place)

        threading.Thread(target=lambda: self._updates.put(always_ending(run)), daemon=True).start()

    def cancel(self) -> None:
        self._cancelled.set()

    def next_update(self) -> Update:
        """Returns as soon as there is news."""
        progress: list[Progress] = []
        with suppress(queue.Empty):
            while self._outcome is None:
                update = self._updates.get(timeout=0 if progress else _QUIET_SECONDS)
                if isinstance(update, Outcome):
                    self._outcome = update
                else:
                    progress.append(update)
        chunks = self._sync.chunks() if self._sync else []
        return Update(progress, chunks, None if chunks else self._outcome)

    def clean_up(self, spec: JobSpec, outcome: Outcome) -> None:
        with suppress(OSError):  # a checkpoint that stays does not change the outcome
            clean_up(spec, outcome)


def _end_with_raylet() -> None:
    """Ray's own check takes a raylet that nothing has reaped for a live one."""
    raylet = int(os.environ["RAY_RAYLET_PID"])
    while supervisor.is_alive(raylet):
        time.sleep(0.25)
    os._exit(1)


class FileSync:
    """Follows the files at the top of a folder. Checkpoints stay behind, as they are in `out/` or too large."""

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
