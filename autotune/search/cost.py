"""What a study has cost, and what its budget still allows."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import fmean

from autotune.core.problem import Problem
from autotune.core.trial import Ending, History, Plan, Purpose, Trial


@dataclass(frozen=True)
class Spent:
    """The user's `tried` runs cost nothing. A broken machine costs device time, but no trial."""

    trials: int
    full_runs: float  # steps trained, in full runs
    device_hours: float
    full_runs_saved: float  # by ending runs early


def _full_runs(history: History) -> list[Trial]:
    return [t for t in history if t.outcome and t.outcome.ending is Ending.FINISHED and not t.plan.from_checkpoint]


def full_length(problem: Problem, history: History) -> int | None:
    """The steps of a full run: as the target file says, else as the trials have shown."""
    if problem.steps:
        return problem.steps
    if problem.reference.window:  # no trial shows it
        return max((curve.steps or curve.last_step for curve in problem.reference.curves), default=None)
    stated = (t.outcome.curve.steps or 0 for t in history if t.outcome)
    reached = (t.outcome.curve.last_step for t in _full_runs(history) if t.outcome)
    return max(stated, default=0) or max(reached, default=0) or None


def trial_share(problem: Problem, history: History) -> float:
    """The part of a full run that a trial trains if nothing ends it: all of it, or the reference's window."""
    window, length = problem.reference.window, full_length(problem, history)
    return (window[1] - window[0]) / length if window and length else 1.0


def spent(problem: Problem, history: History) -> Spent:
    """While the length of a run is unknown, the reference's or the longest so far stands in for it."""
    ours = [t for t in history if t.plan.purpose is not Purpose.TRIED]
    ended = [(t.plan, t.outcome) for t in ours if t.outcome]
    lengths = [curve.last_step for curve in problem.reference.curves] + [o.cost.steps for _, o in ended]
    length = full_length(problem, history) or max([1, *lengths])
    runs, saved, unstopped = 0.0, 0.0, trial_share(problem, history)
    for plan, outcome in ended:
        is_full_run = outcome.ending is Ending.FINISHED and not (plan.from_checkpoint or problem.reference.window)
        share = 1.0 if is_full_run else min(1.0, outcome.cost.steps / length)
        runs += share
        if outcome.ending in (Ending.DIVERGED, Ending.CUT_SHORT):
            saved += max(0.0, unstopped - share)
    trials = len(ours) - sum(outcome.ending is Ending.INFRASTRUCTURE for _, outcome in ended)
    return Spent(trials, runs, math.fsum(outcome.cost.device_hours for _, outcome in ended), saved)


def full_run_hours(problem: Problem, history: History) -> float | None:
    """The device-hours of a trial that runs to its end: from such trials, else from the pace of partial ones."""
    hours = [t.outcome.cost.device_hours for t in _full_runs(history) if t.outcome and t.outcome.cost.seconds]
    if hours:
        return fmean(hours)
    length = full_length(problem, history)
    costs = [t.outcome.cost for t in history if t.outcome and t.outcome.cost.steps and t.outcome.cost.seconds]
    if not costs or not length:
        return None
    longest = max(costs, key=lambda cost: cost.steps)
    step_seconds = longest.step_seconds or longest.seconds / longest.steps
    steps_left = max(0, length * trial_share(problem, history) - longest.steps)
    return (longest.seconds + step_seconds * steps_left) * longest.devices / 3600


class RemainingBudget:
    """The budget that is left once the running trials have had their share."""

    def __init__(self, problem: Problem, history: History) -> None:
        used, limit = spent(problem, history), problem.budget.device_hours
        self._length = full_length(problem, history)
        self._run_hours = full_run_hours(problem, history)
        running = [t.plan for t in history if t.outcome is None]
        self.trials = problem.budget.trials - used.trials
        self.hours = math.inf if limit is None else limit - used.device_hours - sum(map(self._hours_of, running))
        # Until one trial has shown what a run costs, a second beside it could overdraw the hours.
        self._blind = limit is not None and self._run_hours is None and bool(running)

    def _hours_of(self, plan: Plan) -> float:
        share = min(1.0, plan.until / self._length) if plan.until and self._length else 1.0
        return share * (self._run_hours or 0.0)

    def affords(self, plan: Plan | None = None, *, then: int = 0) -> bool:
        """Whether `plan` fits, and `then` full runs after it."""
        hours = then * (self._run_hours or 0.0) + (self._hours_of(plan) if plan else 0.0)
        return self.trials >= then + (plan is not None) and 0 < self.hours >= hours - 1e-9 and not self._blind
