"""The backstop for a guardian that was killed: find a trial's processes by a variable that they inherited."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

from autotune.values.errors import BrokenSetupError
from autotune.worker import guardian

# Each holds the path of the command's log, which no two commands share.
TRIAL_MARKER = "AUTOTUNE_TRIAL"
GUARDIAN_MARKER = "AUTOTUNE_GUARDIAN"

_UNKILLABLE_SECONDS = 120


def environment_of(pid: int) -> dict[str, str]:
    """What a process started with; nothing if it has gone or is another user's."""
    try:
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    except OSError:
        return {}
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def sweep(run_folder: Path) -> None:
    """Ends what an earlier driver of this run left on this machine, and waits until it has gone."""
    folder = run_folder.resolve()
    end_marked(lambda log: log.resolve().is_relative_to(folder))


def end_marked(is_ours: Callable[[Path], bool]) -> None:
    began = time.monotonic()
    warned: set[int] = set()
    while True:
        ranks, guardians = _marked(is_ours)
        # One with an empty environment is known only by its parent, which may go first.
        ranks |= {pid for pid in {*warned, *guardian.descendants(*ranks)} - guardians if guardian.is_alive(pid)}
        left = ranks | guardians
        if not left:
            return
        waited = time.monotonic() - began
        if waited > _UNKILLABLE_SECONDS:
            raise BrokenSetupError(
                f"processes {sorted(left)} of an earlier trial do not end on SIGKILL, and may hold its cards. "
                "A driver or a file system is probably stuck: check `dmesg` on this machine."
            )
        for pid in left - warned:
            guardian.send(pid, signal.SIGTERM)
        for pid in guardians:
            guardian.send(pid, signal.SIGCONT)
        if waited > guardian.GRACE_SECONDS:  # a guardian leaves by itself, after the last of its processes
            for pid in ranks:
                guardian.send(pid, signal.SIGKILL)
        warned = left
        time.sleep(0.02)


def _marked(is_ours: Callable[[Path], bool]) -> tuple[set[int], set[int]]:
    ranks: set[int] = set()
    guardians: set[int] = set()
    for pid in guardian.all_pids():
        environment = environment_of(pid)
        for marker, found in ((TRIAL_MARKER, ranks), (GUARDIAN_MARKER, guardians)):
            if marker in environment and is_ours(Path(environment[marker])):
                found.add(pid)
    return ranks, guardians
