"""Watches the training command from its start until its last process has gone."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable
from dataclasses import replace
from itertools import islice

from autotune import audit
from autotune.core.curve import Curve
from autotune.core.spec import Progress, TrialSpec
from autotune.core.trial import TRAINED, Cost, Ending, Fault, Outcome
from autotune.worker import attach, emulation, failures, outcomes
from autotune.worker.environment import NodeLaunch
from autotune.worker.failures import Cause
from autotune.worker.folder import matches
from autotune.worker.monitor import TrialMonitor
from autotune.worker.shared_files import FileWatcher
from autotune.worker.supervised import LINGER_SECONDS, Exit, Invocation, Supervised, follow, poll_seconds
from autotune.worker.tails import LogFiles, Tail, ends_of_logs
from autotune.worker.watchdog import Watchdog

_PROGRESS_SECONDS = 0.25
_PROGRESS_POINTS = 100
_MOST_EVENT_CHUNKS = 16  # at a time, so that a flood of them cannot keep a trial from being ended
_DEAD_RANK_SECONDS = 60  # between two searches of the logs for a dead rank's error


class TrainingWatch:
    def __init__(
        self,
        spec: TrialSpec,
        node: NodeLaunch,
        command: Invocation,
        watcher: FileWatcher,
        emit: Callable[[Progress], None],
        earlier: Curve | None,
    ) -> None:
        """`earlier` is the curve of the interrupted attempt that this one goes on from."""
        self._spec, self._folder, self._command, self._watcher, self._emit = spec, node.folder, command, watcher, emit
        self._began = self._emitted = self._globbed = time.monotonic()
        self._monitor, self._is_resumed = TrialMonitor(spec, earlier), earlier is not None
        self._watchdog = Watchdog(
            self._began, hang_minutes=spec.stop.hang_minutes, alone=spec.launch.request.nodes == 1
        )
        self._console, self._events = Tail(self._folder.log), Tail(self._folder.events)
        globs, values, workdir = spec.read.log_files, node.placeholders, spec.launch.workdir
        self._files = LogFiles(
            lambda: [path for glob in globs for path in matches(glob, values, workdir)], command.log, command.secrets
        )
        self._copy_error: OSError | None = None  # from copying the log files into the trial's log
        self._is_behind = False
        self._step_at_return = math.inf  # where the log stood when the launcher returned
        self._dead_rank_checked = 0.0
        self._reported_step = 0

    def run(self, cancelled: Callable[[], bool]) -> Outcome:
        spec, monitor = self._spec, self._monitor
        self._emit(Progress(spec.number, steps=spec.steps))
        how = follow(self._command, spec.stop, cancelled, self._poll, self._why_end, self._watchdog)
        seconds = time.monotonic() - self._began
        how = self._read_the_rest(Exit() if monitor.stop else how)
        self._watcher.poll(monitor.leader.step)
        if how == Exit(left_running=True) and monitor.leader.step > self._step_at_return:
            how = Exit(cause=outcomes.RETURNED_EARLY)
        outcome = outcomes.judge(spec, monitor, how, self._last_lines)
        if cause := self._wrong_start() or self._why_not_counted(outcome):
            outcome = outcomes.failed(cause, outcome)
        self._report()
        return replace(outcome, cost=Cost(self._steps_trained(), seconds, step_seconds=self._watchdog.step_seconds))

    def _poll(self) -> bool:
        self._is_behind = self._read()
        run, now = self._monitor.leader, time.monotonic()
        self._watcher.poll(run.step)
        if self._is_behind:
            self._watchdog.hear(now, run.step, self._monitor.kit_time)
        if (run.new_losses or run.step != self._reported_step) and now - self._emitted >= _PROGRESS_SECONDS:
            self._report()
        return self._is_behind

    def _why_end(self, supervised: Supervised) -> Exit | None:
        monitor, now = self._monitor, time.monotonic()
        if monitor.stop or self._copy_error:
            return Exit()
        report, losses = monitor.attach, monitor.logged_losses
        if cause := self._wrong_start() or (report and attach.cause_while_running(self._spec, report, losses)):
            return Exit(cause=cause)
        if supervised.exit_code == 0 and not self._is_behind:
            self._step_at_return = min(self._step_at_return, monitor.leader.step)
        # No launcher is left to end the peers of a rank that died in the background.
        code = supervised.rank_code
        if code and self._watchdog.is_stalled(now) and now - self._dead_rank_checked > _DEAD_RANK_SECONDS:
            self._dead_rank_checked = now
            if code < 0 or failures.exception(self._last_lines()):
                return Exit(code)
        return None

    def _wrong_start(self) -> Cause | None:
        window, monitor = self._spec.reference.window, self._monitor
        if not (window and self._spec.stop.must_continue):
            return None
        why = audit.why_not_continued(window, monitor.leader.first_losses, monitor.attach)
        return Cause(Fault.SETUP, why) if why else None

    def _why_not_counted(self, outcome: Outcome) -> Cause | None:
        never_trained = self._monitor.leader.first_step is None and outcome.ending in (Ending.FINISHED, Ending.INVALID)
        if self._is_resumed and never_trained:
            detail = outcome.detail or "it trained nothing"
            return Cause(Fault.CHECKPOINT, f"it could not go on from its checkpoint: {detail}")
        why = outcome.ending in TRAINED and emulation.why_not_emulated(self._command.env, self._folder.events)
        return Cause(Fault.SETUP, why) if why else None

    def _read(self, *, final: bool = False) -> bool:
        """Feeds the monitor, and returns whether there was anything new."""
        try:
            texts = self._read_logs(final=final)
        except OSError as error:
            self._copy_error = error
            return False
        # A metric in the log takes the kit's latest step, so the kit's lines are read last and fed first.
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
        if final or now - self._globbed > 5 * poll_seconds(now - self._began):
            self._globbed = now
            self._files.look_for_more()
        return list(self._files.read(final=final))

    def _read_the_rest(self, how: Exit) -> Exit:
        # A flood that we have fallen behind must not hold the cards of a trial that is already decided.
        may_skip = (how.cancelled or self._monitor.stop) and not self._spec.read.log_files
        deadline = time.monotonic() + LINGER_SECONDS if may_skip else math.inf
        while self._read(final=True) and time.monotonic() < deadline:
            pass
        try:
            self._files.close()
        except OSError as error:
            self._copy_error = error
        how = replace(how, cause=failures.cause_of(self._copy_error)) if self._copy_error else how
        self._monitor.close(exited_cleanly=how == Exit())
        return how

    def _last_lines(self) -> list[str]:
        return ends_of_logs(self._folder, self._files.written)

    def _steps_trained(self) -> int:
        run, began = self._monitor.leader, 0
        if (self._spec.plan.from_checkpoint or self._spec.reference.window) and len(run.first_losses) > 1:
            began = max(0, 2 * run.first_losses[0][0] - run.first_losses[1][0])
        return run.step - began + run.steps_repeated

    def _report(self) -> None:
        run, report, points = self._monitor.leader, self._monitor.attach, self._monitor.take_new_losses()
        stride = math.ceil(len(points) / _PROGRESS_POINTS) or 1
        thinned = tuple(points[::-stride][::-1])
        self._emitted, self._reported_step = time.monotonic(), run.step
        steps, unsupported = run.steps or self._spec.steps, report.unsupported if report else {}
        self._emit(Progress(self._spec.number, run.step, steps, thinned, run.metric, unsupported=unsupported))
