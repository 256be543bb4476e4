"""The JSON lines that a trial's worker reads. Of all a job's processes, one writes them."""

from __future__ import annotations

import fcntl
import json
import os
import sys
import time
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, Iterator

# Not SLURM_PROCID: every trial on a node inherits it from the `srun` that started the node.
RANK_VARIABLES = ("RANK", "RANK_ID", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")


class Clock:
    """This clock stands still during a probe, so that probing does not count towards a trial's step time."""

    def __init__(self) -> None:
        self._lost = 0.0

    def now(self) -> float:
        return time.time() - self._lost

    @contextmanager
    def stopped(self) -> Iterator[None]:
        start = time.time()
        try:
            yield
        finally:
            self._lost += time.time() - start


clock = Clock()


def report(
    step: int | None = None,
    loss: Any = None,
    metric: Any = None,
    overflows: Any = None,
    loss_scale: Any = None,
    steps: int | None = None,
) -> None:
    """Record any of these, as numbers or one-element tensors. Outside a search, and on other ranks, it reads none.

    `overflows` counts those since the previous report, and `steps` is the length of the whole run.
    """
    if not listening():
        return
    counts = {"step": step, "overflows": overflows, "steps": steps}
    values = {"loss": loss, "metric": metric, "loss_scale": loss_scale}
    record: dict[str, float] = {key: int(number(count)) for key, count in counts.items() if count is not None}
    record.update((key, number(value)) for key, value in values.items() if value is not None)
    write({**record, "time": clock.now()})


def number(value: Any) -> float:
    """Reads a number or a one-element tensor, which waits for its device."""
    if hasattr(value, "asnumpy"):  # Older MindSpore tensors have no usable `item`.
        value = value.asnumpy()
    return float(value.item() if hasattr(value, "item") else value)


def listening() -> bool:
    return descriptor() is not None


def write(record: dict[str, Any]) -> None:
    write_to(descriptor(), record)


def write_to(file: int | None, record: dict[str, Any]) -> None:
    if file is not None:
        os.write(file, (json.dumps(record) + "\n").encode())  # No buffer is used, as a stopped trial is killed.


def announce(record: dict[str, Any]) -> None:
    """Writes from any process, since any rank may fail, and a launcher must not become the one that reports."""
    path = os.environ.get("AUTOTUNE_EVENTS")
    if path:
        with Path(path).open("ab", buffering=0) as file:
            file.write((json.dumps(record) + "\n").encode())


def descriptor() -> int | None:
    """Returns the events file's descriptor in the one process that reports, and None in the others."""
    path = os.environ.get("AUTOTUNE_EVENTS")
    return _claim(path, os.getpid()) if path and _is_reporting_rank() else None


def _is_reporting_rank() -> bool:
    if os.environ.get("MS_ROLE", "MS_WORKER") != "MS_WORKER":  # msrun's scheduler has RANK_ID=0 too.
        return False
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        rank = distributed.get_rank()  # `torch.multiprocessing.spawn` sets no variable.
    else:
        ranks = (os.environ.get(name, "") for name in RANK_VARIABLES)
        rank = max((int(rank) for rank in ranks if rank.isdecimal()), default=0)
    return str(rank) == os.environ.get("AUTOTUNE_REPORTING_RANK", "0")


@lru_cache(maxsize=None)
def _claim(path: str, pid: int) -> int | None:
    """Under a launcher that tells no rank, the first process to report is the one. `pid` tells forks apart."""
    file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(file)
        return None
    except OSError:
        pass  # On a shared file system without locks, the rank alone decides.
    return file
