"""What a study will cost, said before it is spent."""

from __future__ import annotations

from autotune import search
from autotune.core.durations import show_duration
from autotune.core.problem import Problem
from autotune.core.trial import History
from autotune.target import Target

_LONG_HOURS = 24


def logged_run_hours(target: Target) -> float | None:
    """A full run's wall time by the user's own logs: the port's if there is one, else the reference's."""
    curves = [*(trial.outcome.curve for trial in target.tried if trial.outcome), *target.reference.curves]
    pace = next((curve.step_seconds for curve in curves if curve.step_seconds), None)
    lengths = (target.steps, *(curve.steps for curve in curves), *(c.last_step for c in target.reference.curves))
    steps = next(filter(None, lengths), None)
    return pace * steps / 3600 if pace and steps else None


def long_study_notice(target: Target, problem: Problem, history: History) -> list[str]:
    hours = search.least_hours(problem, history, logged_run_hours(target))
    if hours is None or hours <= _LONG_HOURS:
        return []
    window = "a narrower reference.window" if problem.reference.window else "reference.window, from your checkpoint,"
    return [
        f"This study takes at least {show_duration(hours * 3600)}. There are two cheaper ways: "
        f"`autotune probe -- YOUR COMMAND` names a fix in a few steps, and {window} proves it without full runs."
    ]
