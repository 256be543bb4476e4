"""Runs a command under a supervisor, and follows it until its last process has gone."""

from __future__ import annotations

import contextlib
import marshal
import math
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from autotune.core.secrets import secrets_in
from autotune.core.spec import StopSpec
from autotune.core.trial import Fault
from autotune.worker import orphans, supervisor
from autotune.worker.failures import Cause, cause_of
from autotune.worker.watchdog import Watchdog

# The supervisor is imported without the packages above it, which are slow to load.
_START = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import supervisor; supervisor.main()"
LINGER_SECONDS = 1.0  # for a `tee` or a tracker's service to finish after the launcher
_HELPER_EXITS = (-signal.SIGTERM, -signal.SIGPIPE, -signal.SIGHUP, -signal.SIGINT)  # as a script ends its `tail -f`


@dataclass(frozen=True)
class Invocation:
    argv: Sequence[str]
    workdir: Path
    env: Mapping[str, str]  # the whole environment
    log: Path  # It is appended to.
    backups: Path  # The folder for copies of the files that it changes. Those beside its log need none.
    leases: Sequence[int] = ()  # descriptors, held until the last process has gone
    known_secrets: Collection[str] = ()  # beside those of the environment
    is_in_study: bool = True  # Outside a study, a file that was only added to is put back too.

    @cached_property
    def secrets(self) -> list[bytes]:
        return [os.fsencode(secret) for secret in {*self.known_secrets, *secrets_in(os.environ, self.env)}]


@dataclass(frozen=True)
class Exit:
    """What a command's processes did, apart from their text."""

    code: int = 0  # the launcher's
    rank_code: int = 0  # of a process that it left in the background
    cause: Cause | None = None  # why we ended it, or could not start it
    cancelled: bool = False
    left_running: bool = False  # the launcher returned, and we ended the rest


def poll_seconds(elapsed: float) -> float:
    """The console wakes us at once. Files and a cancel wait for this: 10 ms, or a thousandth of the run so far."""
    return min(0.2, max(0.01, elapsed / 1000))


def follow(
    command: Invocation,
    stop: StopSpec,
    cancelled: Callable[[], bool],
    on_text: Callable[[], bool] = lambda: False,
    should_end: Callable[[Supervised], Exit | None] = lambda _: None,
    watchdog: Watchdog | None = None,
) -> Exit:
    """Runs the command until it fails, returns, hangs or is cancelled, or until `should_end` gives a reason.

    `on_text` reads what the command has written, and returns whether it found anything, in which case more may wait.
    """
    began, returned, how, is_behind = time.monotonic(), math.inf, None, False
    watchdog = watchdog or Watchdog(began, hang_minutes=stop.hang_minutes, alone=True)
    with Supervised(command) as supervised:
        while how is None:
            printed = supervised.wait(0 if is_behind else poll_seconds(time.monotonic() - began))
            is_behind, now = on_text(), time.monotonic()
            if printed or is_behind:
                watchdog.hear(now)
            if supervised.exit_code == 0 and not (stop.wait_for_all or is_behind):
                returned = min(returned, now)
            how = supervised.own_exit() or (Exit(cancelled=True) if cancelled() else should_end(supervised))
            if how is None and now - returned > LINGER_SECONDS:
                how = Exit(left_running=True)
            if how is None and watchdog.hangs(now, supervised.cpu_seconds):
                silence = f"no output for {watchdog.silence(now) / 60:.3g} minutes, at step {watchdog.step}"
                how = Exit(cause=Cause(Fault.HANG, silence))
    return replace(how, cause=how.cause or supervised.aborted)


class Supervised:
    """A context manager: leaving it ends every process of the command, and waits for that."""

    def __init__(self, command: Invocation) -> None:
        self.pid: int | None = None  # the supervisor's
        self.exit_code: int | None = None  # the launcher's, if it ended by itself; negative for a signal
        self.aborted: Cause | None = None  # why the supervisor could not start it, keep its log or protect a file
        self._failed_ranks: list[int] = []  # exit codes of processes that the launcher left behind
        self.gone = False
        self._log = command.log
        self._unread = b""

        env = {**command.env, orphans.TRIAL_MARKER: str(command.log)}
        with command.log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _START],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
                cwd="/",
                env={**os.environ, orphans.SUPERVISOR_MARKER: str(command.log)},
                pass_fds=(log.fileno(), *command.leases),
                start_new_session=True,
            )
            what = (list(command.argv), env, str(command.workdir), log.fileno(), command.secrets)
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._orders, self._output, self._reports = self._process.stdin, self._process.stdout, self._process.stderr
        self._selector = selectors.PollSelector()
        self._selector.register(self._output, selectors.EVENT_READ)
        self._selector.register(self._reports, selectors.EVENT_READ)
        backup = (str(command.backups), str(command.log), (str(command.log.parent),), not command.is_in_study)
        order = marshal.dumps((*what, list(command.leases), os.getpid(), orphans.raylet_pid(), backup))
        with contextlib.suppress(BrokenPipeError):  # `wait` finds out that it died
            while order:
                order = order[self._orders.write(order) :]

    def __enter__(self) -> Supervised:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process, self._selector:
            # Until the supervisor has started, its buffered read of the order could swallow this byte.
            if self.pid and not self.gone:
                with contextlib.suppress(BrokenPipeError):
                    self._orders.write(b".")
            self._orders.close()
            while not self.gone:
                self.wait(1.0)

    @property
    def rank_code(self) -> int:
        """The exit code of a rank that failed in the background, once the launcher has returned 0."""
        failures = (code for code in self._failed_ranks if code not in _HELPER_EXITS)
        return next(failures, 0) if self.exit_code == 0 else 0

    def own_exit(self) -> Exit | None:
        """How the command ended without our doing. None while it runs, and nothing has failed."""
        if self.aborted or self.exit_code:
            return Exit(self.exit_code or 0, cause=self.aborted)
        if not self.gone:
            return None
        if self.exit_code is None:
            return Exit(cause=Cause(Fault.LOST, "the command's supervisor or its node was ended from outside"))
        return Exit(rank_code=self.rank_code)

    def wait(self, seconds: float) -> bool:
        """Returns as soon as there is news, and says whether the command printed."""
        ready = [key.fileobj for key, _ in self._selector.select(seconds)]
        printed = self._output in ready and bool(self._output.read(1 << 16))
        if self._reports in ready:
            self._read_reports()
        return printed

    def _read_reports(self) -> None:
        data = self._reports.read(1 << 16)
        if not data:  # the supervisor itself was killed
            orphans.end_marked(lambda log: log == self._log)
            self.gone = True
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            word, _, value = line.decode(errors="replace").partition(" ")
            if word == supervisor.STARTED:
                self.pid = int(value)
            elif word == supervisor.EXITED:
                self.exit_code = int(value)
            elif word == supervisor.RANK_FAILED:
                self._failed_ranks.append(int(value))
            elif word == supervisor.ABORTED:
                self.aborted = Cause(Fault.SETUP, value)
            elif word == supervisor.UNWRITABLE:
                self.aborted = self.aborted or cause_of(OSError(int(value), os.strerror(int(value))))
            elif word == supervisor.DONE:
                self.gone = True

    def cpu_seconds(self) -> float:
        """Used so far by the command's living processes, and by those that they have reaped."""
        statuses = supervisor.descendants(self.pid).values() if self.pid else ()
        return sum(int(ticks) for status in statuses for ticks in status[11:15]) / os.sysconf("SC_CLK_TCK")
