"""Watches the training command from its start until its last process has gone."""

from __future__ import annotations

import errno
import math
import os
import signal
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path

from autotune import audit
from autotune.core.curve import Curve
from autotune.core.spec import Progress, TrialSpec
from autotune.core.trial import TRAINED, Cost, Ending, Fault, Outcome
from autotune.worker import attach, emulation, failures, outcomes
from autotune.worker.failures import Cause
from autotune.worker.folder import NodeFolder, matches
from autotune.worker.monitor import TrialMonitor
from autotune.worker.outcomes import Exit
from autotune.worker.shared_files import FileWatcher
from autotune.worker.supervised import Invocation, Supervised
from autotune.worker.tails import LogFiles, Tail, end_of
from autotune.worker.watchdog import Watchdog

_PROGRESS_SECONDS = 0.25
_PROGRESS_POINTS = 100
LINGER_SECONDS = 1.0  # for a `tee` or a tracker's service to finish after the launcher
_SORTED_BYTES = 1 << 17  # of each log
_MOST_EVENT_CHUNKS = 16  # at a time, so that a flood of them cannot keep a trial from being ended
_MOST_LOGS = 64
_HELPERS_ENDS = (-signal.SIGTERM, -signal.SIGPIPE, -signal.SIGHUP, -signal.SIGINT)  # a script ends its own `tail -f`


def poll_seconds(elapsed: float) -> float:
    """The console wakes us at once. Files and a cancel wait for this: 10 ms, or a thousandth of the run so far."""
    return min(0.2, max(0.01, elapsed / 1000))


def cause_of_abort(supervised: Supervised) -> Cause | None:
    if supervised.cannot_start:
        return Cause(Fault.SETUP, f"cannot start {supervised.cannot_start}")
    if supervised.unprotected:
        return Cause(Fault.SETUP, supervised.unprotected)
    if supervised.log_errno is not None:
        return cause_of(OSError(supervised.log_errno, os.strerror(supervised.log_errno)))
    return None


def cause_of(error: OSError) -> Cause:
    """For an error in our own files or processes."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Cause(Fault.DISK_FULL, f"cannot write in the trial's folder: {error}")
    passing = error.errno in (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EIO, errno.ESTALE)
    return Cause(Fault.LOST if passing else Fault.SETUP, f"cannot run the trial: {error}")


class TrainingWatch:
    def __init__(
        self,
        spec: TrialSpec,
        folder: NodeFolder,
        command: Invocation,
        values: Mapping[str, object],
        emit: Callable[[Progress], None],
        earlier: Curve | None = None,
    ) -> None:
        self._spec, self._folder, self._command, self._values, self._emit = spec, folder, command, values, emit
        self._began = self._emitted = self._looked = time.monotonic()
        self._monitor = TrialMonitor(spec, earlier)
        self._is_resumed = earlier is not None
        alone = spec.launch.request.nodes == 1
        self._watchdog = Watchdog(self._began, hang_minutes=spec.stop.hang_minutes, alone=alone)
        self._console, self._events = Tail(folder.log), Tail(folder.events)
        self._files = LogFiles(self._find_logs, folder.log, command.secrets)
        self._returned: tuple[float, int] | None = None  # when the launcher did, and at which step
        self._dead_rank_checked = 0.0
        self._reported_step = 0

    def run(self, watcher: FileWatcher, cancelled: Callable[[], bool]) -> Outcome:
        self._emit(Progress(self._spec.number, steps=self._spec.steps))
        with Supervised(self._command) as supervised:
            how = self._watch(supervised, watcher, cancelled)
        seconds = time.monotonic() - self._began
        how = self._read_the_rest(how)
        watcher.poll(self._monitor.step)
        how = replace(how, cause=how.cause or cause_of_abort(supervised))
        if how == Exit(left_running=True) and self._returned and self._monitor.step > self._returned[1]:
            how = Exit(cause=outcomes.RETURNED_EARLY)
        lines = self._last_lines() if outcomes.needs_logs(self._monitor, how) else []
        outcome = outcomes.judge(self._spec, self._monitor, how, lines)
        if cause := self._wrong_start() or self._unreadable_checkpoint(outcome) or self._not_emulated(outcome):
            outcome = outcomes.failed(cause, outcome)
        self._report()
        return replace(outcome, cost=Cost(self._steps_trained(), seconds, step_seconds=self._watchdog.step_seconds))

    def _watch(self, supervised: Supervised, watcher: FileWatcher, cancelled: Callable[[], bool]) -> Exit:
        behind = False
        while not supervised.gone:
            printed = supervised.wait(0 if behind else poll_seconds(time.monotonic() - self._began))
            try:
                behind = self._read()
            except OSError as error:
                return Exit(cause=cause_of(error))
            watcher.poll(self._monitor.step)
            now = time.monotonic()
            if printed or behind:
                self._watchdog.hear(now, self._monitor.step, self._monitor.kit_time)
            if self._monitor.stop or cause_of_abort(supervised):
                return Exit()
            if not supervised.gone and (
                how := Exit(cancelled=True) if cancelled() else self._why_end(supervised, now, behind)
            ):
                return how
            if (
                self._monitor.news or self._monitor.step != self._reported_step
            ) and now - self._emitted >= _PROGRESS_SECONDS:
                self._report()
        if supervised.exit_code is None:
            return Exit(cause=Cause(Fault.LOST, "the trial's supervisor or its node was ended from outside"))
        return Exit(supervised.exit_code, self._rank_code(supervised))

    def _why_end(self, supervised: Supervised, now: float, behind: bool) -> Exit | None:
        if supervised.exit_code:
            return Exit(supervised.exit_code)
        if cause := self._wrong_start():
            return Exit(cause=cause)
        report = self._monitor.attach
        if report and (cause := attach.cause_while_running(self._spec, report, self._monitor.logged_losses)):
            return Exit(cause=cause)
        if supervised.exit_code == 0 and not self._spec.stop.wait_for_all:
            if not behind:
                self._returned = self._returned or (now, self._monitor.step)
            if self._returned and now - self._returned[0] > LINGER_SECONDS:
                return Exit(left_running=True)
        if self._watchdog.hangs(now, supervised.cpu_seconds):
            minutes = self._watchdog.silence(now) / 60
            return Exit(cause=Cause(Fault.HANG, f"no output for {minutes:.3g} minutes, at step {self._monitor.step}"))
        # No launcher is left to end the peers of a rank that died in the background.
        if (
            (code := self._rank_code(supervised))
            and self._watchdog.is_stalled(now)
            and now - self._dead_rank_checked > 60
        ):
            self._dead_rank_checked = now
            if code < 0 or failures.exception(self._last_lines()):
                return Exit(code)
        return None

    def _wrong_start(self) -> Cause | None:
        window, monitor = self._spec.reference.window, self._monitor
        why = (
            window
            and self._spec.stop.must_continue
            and audit.why_not_continued(window, monitor.first_losses, monitor.attach)
        )
        return Cause(Fault.SETUP, why) if why else None

    def _unreadable_checkpoint(self, outcome: Outcome) -> Cause | None:
        if (
            self._is_resumed
            and self._monitor.first_step is None
            and outcome.ending in (Ending.FINISHED, Ending.INVALID)
        ):
            return Cause(
                Fault.CHECKPOINT, f"it could not go on from its checkpoint: {outcome.detail or 'it trained nothing'}"
            )
        return None

    def _not_emulated(self, outcome: Outcome) -> Cause | None:
        why = outcome.ending in TRAINED and emulation.why_not_emulated(self._command.env, self._folder.events)
        return Cause(Fault.SETUP, why) if why else None

    def _rank_code(self, supervised: Supervised) -> int:
        if supervised.exit_code != 0:
            return 0
        return next((code for code in supervised.failed_ranks if code not in _HELPERS_ENDS), 0)

    def _read(self, *, final: bool = False) -> bool:
        """Whether there was anything new."""
        # A metric in the log takes the kit's latest step, so the kit's lines are read last and fed first.
        texts = self._read_logs(final=final)
        events = b"".join(islice(iter(self._events.read, b""), _MOST_EVENT_CHUNKS))
        self._monitor.feed_kit(self._events.decode(events))
        for source, text in texts:
            self._monitor.feed(source, text)
        return bool(events or texts)

    def _read_logs(self, *, final: bool) -> list[tuple[Hashable, str]]:
        if not self._spec.read.log_files:
            data = self._console.read()
            return [("console", self._console.decode(data))] if data else []
        now = time.monotonic()
        if final or now - self._looked > 5 * poll_seconds(now - self._began):
            self._looked = now
            self._files.look_for_more()
        return list(self._files.read(final=final))

    def _read_the_rest(self, how: Exit) -> Exit:
        # A flood that we have fallen behind must not hold the cards of a trial that is already decided.
        may_skip = (how.cancelled or self._monitor.stop) and not self._spec.read.log_files
        deadline = time.monotonic() + LINGER_SECONDS if may_skip else math.inf
        try:
            while self._read(final=True) and time.monotonic() < deadline:
                pass
            self._files.close()
        except OSError as error:
            how = replace(how, cause=cause_of(error))
        self._monitor.close(exited_cleanly=how == Exit())
        return how

    def _find_logs(self) -> list[Path]:
        globs, workdir = self._spec.read.log_files, self._spec.launch.workdir
        return [path for glob in globs for path in matches(glob, self._values, workdir)]

    def _last_lines(self) -> list[str]:
        """The ends of every rank's log: ours, those that the target names, and any other in `{out}`."""
        others = [path for path in sorted(self._folder.out.rglob("*.log")) if path.is_file()][:_MOST_LOGS]
        paths = dict.fromkeys([*others, *self._files.written, self._folder.log])
        return [line for path in paths for line in failures.lines_of(end_of(path, _SORTED_BYTES))]

    def _steps_trained(self) -> int:
        monitor, began = self._monitor, 0
        if (self._spec.plan.from_checkpoint or self._spec.reference.window) and len(monitor.first_losses) > 1:
            began = max(0, 2 * monitor.first_losses[0][0] - monitor.first_losses[1][0])
        return monitor.step - began + monitor.steps_repeated

    def _report(self) -> None:
        monitor = self._monitor
        points, monitor.news = monitor.news, []
        stride = -(-len(points) // _PROGRESS_POINTS) or 1
        thinned = tuple(points[::-stride][::-1])
        self._emitted, self._reported_step = time.monotonic(), monitor.step
        steps, unsupported = monitor.steps or self._spec.steps, monitor.attach.unsupported if monitor.attach else {}
        self._emit(Progress(self._spec.number, monitor.step, steps, thinned, monitor.metric, unsupported=unsupported))
