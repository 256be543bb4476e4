"""Ends processes that have lost their parent: a trial's by a variable that they inherited, and Ray's by session."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

from autotune.core.errors import BrokenSetupError
from autotune.worker import supervisor

# Each holds the path of the command's log, which no two commands share.
TRIAL_MARKER = "AUTOTUNE_TRIAL"
SUPERVISOR_MARKER = "AUTOTUNE_SUPERVISOR"
_MARKERS = (TRIAL_MARKER, SUPERVISOR_MARKER)

_UNKILLABLE_SECONDS = 120


def environment_of(pid: int) -> dict[str, str]:
    """What a process started with; nothing if it has gone or is another user's."""
    try:
        entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
    except OSError:
        return {}
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def raylet_pid() -> int | None:
    """Inside a Ray worker, the process that stands for its node."""
    pid = os.environ.get("RAY_RAYLET_PID", "")
    return int(pid) if pid.isdigit() else None


def sweep(run_folder: Path) -> None:
    """Ends what an earlier driver of this run left on this machine, and waits until it has gone."""
    folder = run_folder.resolve()
    end_marked(lambda log: log.resolve().is_relative_to(folder))


def sweep_unsupervised(trials: Path) -> None:
    """Ends any trial in this folder whose supervisor was killed along with its worker. Its leases went with them."""
    running, supervised = (set(logs.values()) for logs in _marked())
    if logs := {log for log in running - supervised if log.is_relative_to(trials)}:
        end_marked(logs.__contains__)


def _marked() -> list[dict[int, Path]]:
    """The commands' processes, and then the supervisors, each with its command's log."""
    environments = {pid: environment_of(pid) for pid in supervisor.all_pids()}
    return [{pid: Path(env[marker]) for pid, env in environments.items() if marker in env} for marker in _MARKERS]


def end_marked(is_ours: Callable[[Path], bool]) -> None:
    began = time.monotonic()
    warned: set[int] = set()
    while True:
        ranks, supervisors = ({pid for pid, log in logs.items() if is_ours(log)} for logs in _marked())
        # A process with an empty environment is known only by its parent, which may exit first.
        ranks |= {pid for pid in {*warned, *supervisor.descendants(*ranks)} - supervisors if supervisor.is_alive(pid)}
        left = ranks | supervisors
        if not left:
            return
        waited = time.monotonic() - began
        if waited > _UNKILLABLE_SECONDS:
            raise BrokenSetupError(
                f"processes {sorted(left)} of an earlier trial do not end on SIGKILL, and may hold its cards. "
                "A driver or a file system is probably stuck: check `dmesg` on this machine."
            )
        for pid in left - warned:
            supervisor.send(pid, signal.SIGTERM)
        for pid in supervisors:
            supervisor.send(pid, signal.SIGCONT)
        if waited > supervisor.GRACE_SECONDS:  # a supervisor leaves by itself, after the last of its processes
            for pid in ranks:
                supervisor.send(pid, signal.SIGKILL)
        warned = left
        time.sleep(0.02)


def kill_session(leader: int) -> None:
    """Kills all of the session but the caller. Ray's agents would outlive their raylet by a minute, with no parent."""

    def is_member(pid: int) -> bool:
        return supervisor.status_of(pid)[3:4] == [b"%d" % leader] and supervisor.is_alive(pid)

    deadline = time.monotonic() + _UNKILLABLE_SECONDS
    while (left := set(filter(is_member, supervisor.all_pids())) - {os.getpid()}) and time.monotonic() < deadline:
        for pid in left:
            supervisor.send(pid, signal.SIGKILL)
        time.sleep(0.02)
