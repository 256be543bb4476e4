"""Watches the training command from its start until its last process has gone."""

from __future__ import annotations

import errno
import math
import os
import signal
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from autotune.values.spec import Progress, TrialSpec
from autotune.values.trial import Cost, Fault, Outcome
from autotune.worker import endings, failures
from autotune.worker.endings import Exit
from autotune.worker.failures import Cause
from autotune.worker.folder import NodeFolder, matches
from autotune.worker.guarded import Command, Guarded
from autotune.worker.pace import Pace
from autotune.worker.reading import Reading
from autotune.worker.tails import LogFiles, Tail, end_of

_PROGRESS_SECONDS = 0.25
_PROGRESS_POINTS = 100
LINGER_SECONDS = 1.0  # for a `tee` or a tracker's service to finish after the launcher
_SORTED_BYTES = 1 << 17  # of each log
_MOST_LOGS = 64
_HELPERS_ENDS = (-signal.SIGTERM, -signal.SIGPIPE, -signal.SIGHUP, -signal.SIGINT)  # a script ends its own `tail -f`


def poll_seconds(elapsed: float) -> float:
    """The console wakes us at once. Files and a cancel wait for this: 10 ms, or a thousandth of the run so far."""
    return min(0.2, max(0.01, elapsed / 1000))


def cause_of_abort(guarded: Guarded) -> Cause | None:
    if guarded.cannot_start:
        return Cause(Fault.SETUP, f"cannot start {guarded.cannot_start}")
    if guarded.log_errno is not None:
        return cause_of(OSError(guarded.log_errno, os.strerror(guarded.log_errno)))
    return None


def cause_of(error: OSError) -> Cause:
    """For an error in our own files or processes."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Cause(Fault.DISK_FULL, f"cannot write in the trial's folder: {error}")
    passing = error.errno in (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EIO, errno.ESTALE)
    return Cause(Fault.LOST if passing else Fault.SETUP, f"cannot run the trial: {error}")


class Training:
    def __init__(
        self,
        spec: TrialSpec,
        folder: NodeFolder,
        command: Command,
        values: Mapping[str, object],
        emit: Callable[[Progress], None],
    ) -> None:
        self._spec, self._folder, self._command, self._values, self._emit = spec, folder, command, values, emit
        self._began = self._emitted = self._looked = time.monotonic()
        self._reading = Reading(spec)
        self._pace = Pace(self._began, hang_minutes=spec.hang_minutes, alone=spec.request.nodes == 1)
        self._console, self._events = Tail(folder.log), Tail(folder.events)
        self._files = LogFiles(self._find_logs, folder.log, command.secrets)
        self._returned: tuple[float, int] | None = None  # when the launcher did, and at which step
        self._bereft_checked = 0.0
        self._reported_step = 0

    def run(self, cancelled: Callable[[], bool]) -> Outcome:
        self._emit(Progress(self._spec.number, steps=self._spec.steps))
        with Guarded(self._command) as guarded:
            how = self._watch(guarded, cancelled)
        seconds = time.monotonic() - self._began
        how = self._read_the_rest(how)
        how = replace(how, cause=how.cause or cause_of_abort(guarded))
        if how == Exit(left_running=True) and self._returned and self._reading.step > self._returned[1]:
            how = Exit(cause=endings.RETURNED_EARLY)
        lines = self._last_lines() if endings.needs_logs(self._reading, how) else []
        outcome = endings.judge(self._spec, self._reading, how, lines)
        self._report()
        return replace(outcome, cost=Cost(self._steps_trained(), seconds, step_seconds=self._pace.step_seconds))

    def _watch(self, guarded: Guarded, cancelled: Callable[[], bool]) -> Exit:
        behind = False
        while not guarded.gone:
            printed = guarded.wait(0 if behind else poll_seconds(time.monotonic() - self._began))
            try:
                behind = self._read()
            except OSError as error:
                return Exit(cause=cause_of(error))
            now = time.monotonic()
            if printed or behind:
                self._pace.hear(now, self._reading.step, self._reading.kit_time)
            if self._reading.stop or cause_of_abort(guarded):
                return Exit()
            if not guarded.gone and (
                how := Exit(cancelled=True) if cancelled() else self._why_end(guarded, now, behind)
            ):
                return how
            if (
                self._reading.news or self._reading.step != self._reported_step
            ) and now - self._emitted >= _PROGRESS_SECONDS:
                self._report()
        if guarded.exit_code is None:
            return Exit(cause=Cause(Fault.LOST, "the trial's guardian or its node was ended from outside"))
        return Exit(guarded.exit_code, self._rank_code(guarded))

    def _why_end(self, guarded: Guarded, now: float, behind: bool) -> Exit | None:
        if guarded.exit_code:
            return Exit(guarded.exit_code)
        if guarded.exit_code == 0 and not self._spec.wait_for_all:
            if not behind:
                self._returned = self._returned or (now, self._reading.step)
            if self._returned and now - self._returned[0] > LINGER_SECONDS:
                return Exit(left_running=True)
        if self._pace.hangs(now, guarded.cpu_seconds):
            minutes = self._pace.silence(now) / 60
            return Exit(cause=Cause(Fault.HANG, f"no output for {minutes:.3g} minutes, at step {self._reading.step}"))
        # No launcher is left to end the peers of a rank that died in the background.
        if (code := self._rank_code(guarded)) and self._pace.has_stalled(now) and now - self._bereft_checked > 60:
            self._bereft_checked = now
            if code < 0 or failures.exception(self._last_lines()):
                return Exit(code)
        return None

    def _rank_code(self, guarded: Guarded) -> int:
        if guarded.exit_code != 0:
            return 0
        return next((code for code in guarded.failed_ranks if code not in _HELPERS_ENDS), 0)

    def _read(self, *, final: bool = False) -> bool:
        """Whether there was anything new."""
        data = self._events.read()  # first, since it outranks the console
        self._reading.feed_kit(self._events.decode(data))
        news = bool(data)
        if not self._spec.log_files:
            if data := self._console.read():
                self._reading.feed("console", self._console.decode(data))
            return news or bool(data)
        now = time.monotonic()
        if final or now - self._looked > 5 * poll_seconds(now - self._began):
            self._looked = now
            self._files.look_for_more()
        for path, text in self._files.read(final=final):
            self._reading.feed(path, text)
            news = True
        return news

    def _read_the_rest(self, how: Exit) -> Exit:
        # A flood that we have fallen behind must not hold the cards of a trial that is already decided.
        may_skip = (how.cancelled or self._reading.stop) and not self._spec.log_files
        deadline = time.monotonic() + LINGER_SECONDS if may_skip else math.inf
        try:
            while self._read(final=True) and time.monotonic() < deadline:
                pass
            self._files.close()
        except OSError as error:
            how = replace(how, cause=cause_of(error))
        self._reading.close(exited_cleanly=how == Exit())
        return how

    def _find_logs(self) -> list[Path]:
        return [path for glob in self._spec.log_files for path in matches(glob, self._values, self._spec.workdir)]

    def _last_lines(self) -> list[str]:
        """The ends of every rank's log: ours, those that the target names, and any other in `{out}`."""
        others = [path for path in sorted(self._folder.out.rglob("*.log")) if path.is_file()][:_MOST_LOGS]
        paths = dict.fromkeys([*others, *self._files.written, self._folder.log])
        return [line for path in paths for line in failures.lines_of(end_of(path, _SORTED_BYTES))]

    def _steps_trained(self) -> int:
        reading, loss = self._reading, self._reading.curve.loss
        if self._spec.plan.from_checkpoint and len(loss) > 1:
            return reading.step - max(0, 2 * loss[0][0] - loss[1][0])
        return reading.step

    def _report(self) -> None:
        reading = self._reading
        points, reading.news = reading.news, []
        stride = -(-len(points) // _PROGRESS_POINTS) or 1
        thinned = tuple(points[::-stride][::-1])
        self._emitted, self._reported_step = time.monotonic(), reading.step
        self._emit(
            Progress(self._spec.number, reading.step, reading.steps or self._spec.steps, thinned, reading.metric)
        )
