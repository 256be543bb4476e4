"""The actor that runs one trial on one node."""

from __future__ import annotations

import os
import queue
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import ray

from autotune import worker
from autotune.core.spec import Progress, TrialSpec
from autotune.core.trial import Outcome
from autotune.engines.endings import always_ending
from autotune.engines.ray.file_sync import Chunk, FileSync
from autotune.worker import Placement, supervisor
from autotune.worker.orphans import sweep_unsupervised

_QUIET_SECONDS = 1  # it answers at least this often, so that silence means trouble


@dataclass(frozen=True)
class Update:
    progress: list[Progress]
    chunks: list[Chunk]
    outcome: Outcome | None  # in the last one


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
        self._ports = worker.lease_ports(node)  # held until this process ends
        return self._ports.port

    def start(self, spec: TrialSpec, place: Placement) -> None:
        def run() -> Outcome:
            return worker.run_trial(spec, self._updates.put, self._cancelled.is_set, place)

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

    def clean_up(self, spec: TrialSpec, outcome: Outcome) -> None:
        with suppress(OSError):  # a checkpoint that stays does not change the outcome
            worker.clean_up(spec, outcome)


def _end_with_raylet() -> None:
    """Ray's own check takes a raylet that nothing has reaped for a live one."""
    raylet = int(os.environ["RAY_RAYLET_PID"])
    while supervisor.is_alive(raylet):
        time.sleep(0.25)
    os._exit(1)
