"""The worker's end of a command that runs under a supervisor."""

from __future__ import annotations

import contextlib
import marshal
import os
import selectors
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from autotune.core.secrets import secrets_in
from autotune.worker import orphans, supervisor
from autotune.worker.environment import raylet_pid

# The supervisor is imported without the packages above it, which are slow to load.
_START = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import supervisor; supervisor.main()"


@dataclass(frozen=True)
class Invocation:
    argv: Sequence[str]
    workdir: Path
    env: Mapping[str, str]  # all of it
    log: Path  # appended to
    backups: Path  # the folder for copies of the files that it changes. Those beside its log need none
    leases: Sequence[int] = ()  # descriptors, held until the last process has gone
    known_secrets: Collection[str] = ()  # beside those of the environment
    is_in_study: bool = True

    @cached_property
    def secrets(self) -> list[bytes]:
        return [os.fsencode(secret) for secret in {*self.known_secrets, *secrets_in(os.environ, self.env)}]


class Supervised:
    """A context manager: leaving it ends every process of the command, and waits for that."""

    def __init__(self, command: Invocation) -> None:
        self.pid: int | None = None  # the supervisor's
        self.exit_code: int | None = None  # the launcher's, if it ended by itself; negative for a signal
        self.failed_ranks: list[int] = []  # exit codes of processes that the launcher left behind
        self.cannot_start = ""
        self.unprotected = ""  # why it was ended, or never started, for the sake of the user's files
        self.log_errno: int | None = None
        self.stopped = False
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
        order = marshal.dumps((*what, list(command.leases), os.getpid(), raylet_pid(), backup))
        with contextlib.suppress(BrokenPipeError):  # `wait` finds out that it died
            while order:
                order = order[self._orders.write(order) :]

    def __enter__(self) -> Supervised:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process, self._selector:
            self.stop()
            while not self.gone:
                self.wait(1.0)

    def stop(self) -> None:
        if self.gone or self.stopped:
            return
        self.stopped = True
        if self.pid:  # else its buffered read of the order could swallow the byte
            with contextlib.suppress(BrokenPipeError):
                self._orders.write(b".")
        self._orders.close()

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
            elif word == supervisor.CANNOT_START:
                self.cannot_start = value
            elif word == supervisor.EXITED:
                self.exit_code = int(value)
            elif word == supervisor.RANK_FAILED:
                self.failed_ranks.append(int(value))
            elif word == supervisor.UNWRITABLE:
                self.log_errno = int(value)
            elif word == supervisor.UNPROTECTED:
                self.unprotected = value
            elif word == supervisor.DONE:
                self.gone = True

    def cpu_seconds(self) -> float:
        """Used so far by the command's living processes, and by those that they have reaped."""
        statuses = supervisor.descendants(self.pid).values() if self.pid else ()
        return sum(int(ticks) for status in statuses for ticks in status[11:15]) / os.sysconf("SC_CLK_TCK")
