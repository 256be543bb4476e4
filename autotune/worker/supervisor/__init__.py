"""Runs one command, keeps its log, protects the user's files from it, and lets none of its processes outlive it.

A program of its own, started by `supervised.py`. It uses the standard library alone, and little of that: it starts once
for every trial. It is detached, since a dying Ray worker kills its children, and a subreaper, since launchers put
their ranks in new sessions. Card and port leases are descriptors that it inherits and holds to the end.

    stdin   the marshalled order; after that, a byte or the end of the file means "end everything"
    stdout  a byte whenever the command has printed
    stderr  one report a line: a word, and perhaps a value
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import marshal
import os
import select
import sys
import time

from .backups import Backups
from .interception import Interceptor

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
else:
    import _signal as signal  # the same without its enums, which would be a quarter of our start-up

STARTED, EXITED, RANK_FAILED, DONE = "started", "exited", "rank-failed", "done"
ABORTED, UNWRITABLE = "aborted", "unwritable"  # These come with a sentence, and with the log's errno.
GRACE_SECONDS = 2.0
MASK = "***"
PROTECT = "AUTOTUNE_PROTECT"  # with the value 0, nothing is intercepted

_PR_SET_CHILD_SUBREAPER = 36
_PIPE_BYTES = 1 << 20
_PF_EXITING = 4  # among the flags in /proc/PID/stat


def status_of(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the state on; none if the process has gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []


def is_alive(pid: int) -> bool:
    """A process shows as a zombie once its first thread has gone, but its other threads may still hold a card."""
    status = status_of(pid)
    return bool(status) and (status[0] not in (b"Z", b"X") or int(status[17]) > 1)


def _has_died(pid: int) -> bool:
    """Waits for a process that is exiting. It closes our stdin first, and may hold the backups' lock a while longer."""
    deadline = time.monotonic() + 60
    while is_alive(pid) and time.monotonic() < deadline:
        if (status := status_of(pid)) and not int(status[6]) & _PF_EXITING:
            return False
        time.sleep(0.01)
    return True


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def descendants(*roots: int) -> dict[int, list[bytes]]:
    """Every process below `roots`, with its status."""
    children: dict[int, dict[int, list[bytes]]] = {}
    for pid in all_pids():
        if status := status_of(pid):
            children.setdefault(int(status[1]), {})[pid] = status
    found: dict[int, list[bytes]] = {}
    parents = list(roots)
    while parents:
        below = children.pop(parents.pop(), {})
        found.update(below)
        parents.extend(below)
    return found


def send(pid: int, number: int) -> None:
    # A process that we may not signal is still waited for, since its cards are not free.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _report(word: str, value: object = "") -> None:
    with contextlib.suppress(BrokenPipeError):  # the worker has died, which is when we matter most
        os.write(2, f"{word} {value}\n".encode(errors="replace"))


class Masker:
    """Hides secrets in a stream, also one that is split between two chunks. No secret spans lines."""

    def __init__(self, secrets: list[bytes]) -> None:
        self._secrets = sorted(secrets, key=len, reverse=True)
        self._most_held = len(self._secrets[0]) - 1 if secrets else 0
        self._held = b""

    def feed(self, chunk: bytes) -> bytes:
        data = self._held + chunk
        longest_start = len(data) - self._most_held
        cut = max(data.rfind(b"\n") + 1, data.rfind(b"\r") + 1, longest_start)
        for secret in self._secrets:  # never cut through one
            start = data.find(secret, max(0, cut - len(secret) + 1), cut + len(secret) - 1)
            cut = start if 0 <= start < cut else cut
        self._held = data[cut:]
        return self._masked(data[:cut])

    def close(self) -> bytes:
        held, self._held = self._held, b""
        return self._masked(held)

    def _masked(self, data: bytes) -> bytes:
        for secret in self._secrets:
            data = data.replace(secret, MASK.encode())
        return data


class _Log:
    """Drains the command's output at once, so that it never waits for whoever parses it."""

    def __init__(self, file: int, secrets: list[bytes]) -> None:
        self._file: int | None = file
        self._masker = Masker(secrets)
        self.source, self.sink = os.pipe()
        os.set_blocking(self.source, False)
        with contextlib.suppress(OSError):  # over this user's quota: the default size will do
            fcntl.fcntl(self.source, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._write(self._masker.feed(os.read(self.source, _PIPE_BYTES)))

    def close(self) -> None:
        self.drain()
        self._write(self._masker.close())

    def _write(self, data: bytes) -> None:
        try:
            while data and self._file is not None:
                data = data[os.write(self._file, data) :]
        except OSError as error:
            self._file = None
            _report(UNWRITABLE, error.errno)
        with contextlib.suppress(BlockingIOError, BrokenPipeError):
            os.write(1, b".")


def _take_priority_of(pid: int) -> None:
    """Undoes what Ray does to its workers, which get a low priority and are killed first when memory is short."""
    with contextlib.suppress(OSError):  # needs privilege; `autotune doctor` says what to set instead
        os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, pid))
    with contextlib.suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "rb") as theirs:
        os.write(os.open("/proc/self/oom_score_adj", os.O_WRONLY), theirs.read())


def _refuse_change(error: OSError) -> None:
    _report(ABORTED, f"the command was ended before it could change {error.filename!r}: {error.strerror}")


def _launch(argv: list[str], env: dict[str, str], workdir: str, output: int, backups: Backups) -> int:
    interceptor = None if env.get(PROTECT) == "0" else Interceptor(backups, _refuse_change)
    if pid := os.fork():
        if interceptor:
            interceptor.serve(pid)
        return pid
    reports = os.dup(2)
    try:
        os.setsid()  # a script's `kill 0` must not reach us
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.chdir(workdir)
        if not interceptor or interceptor.install():
            os.execvpe(argv[0], argv, env)
        os.dup2(reports, 2)
        _report(ABORTED, f"this system lets us protect no file from the command. To run it anyway, set {PROTECT}=0")
    except (OSError, ValueError) as error:
        os.dup2(reports, 2)
        culprit = workdir if getattr(error, "filename", None) == workdir else argv[0]
        _report(ABORTED, f"cannot start {culprit!r}: {getattr(error, 'strerror', error)}")
    finally:
        os._exit(127)


class _ProcessTree:
    """The command and all that it has started."""

    def __init__(self, launcher: int, log: _Log, signals: int) -> None:
        self._launcher, self._log, self._signals = launcher, log, signals
        self._launcher_alive = True
        self._failures: set[int] = set()

    def watch(self, owners: list[int]) -> bool:
        """Waits until all have gone (False), or until we are told to end them or an owner has died (True)."""
        checked = time.monotonic()
        while self._reap(report=True):
            if self._pause(0.2, [0]):
                return True
            # The end of stdin is not enough: a worker outlives a raylet that nobody reaps.
            if time.monotonic() - checked >= 0.2:
                if not all(map(is_alive, owners)):
                    return True
                checked = time.monotonic()
        return False

    def end(self) -> None:
        warned = self._launcher if self._launcher_alive else None
        if warned:  # most trainers are in this group, and need not wait for the walk through /proc
            send(-warned, signal.SIGTERM)
        for pid, status in descendants(os.getpid()).items():
            if int(status[2]) != warned:
                send(pid, signal.SIGTERM)
        deadline = time.monotonic() + GRACE_SECONDS
        while self._reap(report=False):
            if time.monotonic() >= deadline:
                for pid in descendants(os.getpid()):
                    send(pid, signal.SIGKILL)
            self._pause(0.05, [])

    def _pause(self, seconds: float, orders: list[int]) -> bool:
        """Waits for anything to happen, and says whether that was an order to end."""
        ready = select.select([self._signals, self._log.source, *orders], [], [], seconds)[0]
        if self._signals in ready and set(os.read(self._signals, 4096)) - {signal.SIGCHLD}:
            return True
        if ready == [self._log.source]:
            self._log.drain()
            select.select([self._signals, *orders], [], [], 0.002)  # take a chatty trainer's lines in batches
        return 0 in ready

    def _reap(self, *, report: bool) -> bool:
        """Collects the processes that have exited, and returns whether any is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            code = os.waitstatus_to_exitcode(status)
            if pid == self._launcher:
                self._launcher_alive = False
                if report:
                    self._log.drain()
                    _report(EXITED, code)
            elif report and code and code not in self._failures:
                self._failures.add(code)
                _report(RANK_FAILED, code)


def main() -> None:
    if os.fork():
        os._exit(0)
    os.setsid()
    argv, env, workdir, log_file, secrets, leases, worker, raylet, backup = marshal.load(sys.stdin.buffer)
    if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        sys.exit(f"{ABORTED} this kernel has no subreapers, so a trial's processes could not be ended")
    for descriptor in (log_file, *leases):
        os.set_inheritable(descriptor, False)
    if raylet:
        _take_priority_of(raylet)
    os.set_blocking(1, False)
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])

    log = _Log(log_file, secrets)
    _report(STARTED, os.getpid())
    backup_folder, owner, ignored, undoes_everything = backup
    launcher = _launch(argv, env, workdir, log.sink, Backups(backup_folder, owner, ignored))
    processes = _ProcessTree(launcher, log, signals)
    any_left = True
    try:
        any_left = processes.watch([pid for pid in (worker, raylet) if pid])
    finally:
        if any_left:
            processes.end()
    log.close()
    for descriptor in leases:
        os.close(descriptor)
    if _has_died(worker):  # else putting the files back is left to our caller, who can say so
        with contextlib.suppress(OSError):
            Backups(backup_folder).restore(everything=undoes_everything)
    _report(DONE)
    os._exit(0)
