"""How far the trials that have not ended have come."""

from __future__ import annotations

from dataclasses import dataclass

from autotune.core.durations import show_duration
from autotune.core.snapshot import Snapshot
from autotune.core.spec import Progress
from autotune.core.trial import Trial, step_seconds_of


@dataclass(frozen=True)
class RunningTrial:
    trial: Trial
    step: int
    last_step: int | None  # at which it is meant to end
    loss: float | None
    seconds_left: float | None

    @property
    def position(self) -> str:
        if self.loss is None:
            return "no loss yet"
        text = f"step {self.step}{f' of {self.last_step}' if self.last_step else ''}, loss {self.loss:.4g}"
        return f"{text}, about {show_duration(self.seconds_left)} left" if self.seconds_left else text


def running_trials(snapshot: Snapshot) -> list[RunningTrial]:
    trials = {trial.number: trial for trial in snapshot.history}
    return [_running(snapshot, trials[progress.number], progress) for progress in snapshot.progress]


def _running(snapshot: Snapshot, trial: Trial, progress: Progress) -> RunningTrial:
    logged = (other.outcome.curve.steps for other in snapshot.history if other.outcome)
    window = snapshot.problem.reference.window
    last_step = next(filter(None, (trial.plan.until, window and window[1], progress.steps, *logged)), None)
    if not progress.loss:
        return RunningTrial(trial, progress.step, last_step, None, None)
    pace = step_seconds_of(snapshot.history, trial.plan.recipe)
    if pace is None and (trained := progress.step - progress.loss[0][0]):  # start-up is included, so this errs long
        pace = snapshot.elapsed.get(trial.number, 0) / trained
    left = max(last_step - progress.step, 0) * pace if snapshot.live and last_step and pace else None
    return RunningTrial(trial, progress.step, last_step, progress.loss[-1][1], left)
