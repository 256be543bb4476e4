"""The sentences that the terminal, the page and the Markdown summary share."""

from __future__ import annotations

from autotune.report.result import StudyCost, cost_of, step_time
from autotune.values.moves import Change
from autotune.values.recipe import show_value
from autotune.values.reference import Reference
from autotune.values.snapshot import Snapshot
from autotune.values.trial import Ending, Trial, is_timed_well

_VERDICTS = {"recovered": "Recovered", "inconclusive": "Inconclusive", "not-recovered": "Not recovered"}
_ENDINGS = {
    Ending.DIVERGED: "stopped",
    Ending.CUT_SHORT: "short run",
    Ending.CANCELLED: "cancelled",
    Ending.INVALID: "invalid",
    Ending.INFRASTRUCTURE: "not counted",
}


def standing(snapshot: Snapshot) -> str:
    if snapshot.verdict:
        return _VERDICTS[snapshot.verdict.kind]
    return "Running" if snapshot.live else "Unfinished"


def summary(snapshot: Snapshot) -> str:
    if snapshot.verdict:
        return snapshot.verdict.summary
    return "No verdict yet." if snapshot.live else "No verdict yet: the same `autotune run` command resumes the study."


def changes(snapshot: Snapshot) -> tuple[Change, ...]:
    if snapshot.verdict:
        return snapshot.verdict.changes
    start = snapshot.problem.start
    changed = snapshot.export.recipe.changes_from(start) if snapshot.export else {}
    return tuple(Change(knob, start.get(knob), value, "") for knob, value in changed.items())


def changes_title(snapshot: Snapshot) -> str:
    if snapshot.verdict is None:
        return "Passed so far, unconfirmed"
    return {"recovered": "The change", "inconclusive": "The change, unconfirmed"}.get(
        snapshot.verdict.kind, "The closest recipe"
    )


def change(change: Change) -> str:
    return f"{change.knob}: {show_value(change.before)} -> {show_value(change.after)}"


def number(value: float | None) -> str:
    return "none" if value is None else f"{value:.5g}"


def seed(value: int | None) -> str:
    return "your own seed" if value is None else f"seed {value}"


def count(n: int, noun: str) -> str:
    return f"{n} {noun}{'' if n == 1 else 's'}"


def goal(reference: Reference) -> str:
    if reference.take == "curve":
        return f"mean loss error of {reference.tolerance:.2%} or less against the reference's curve"
    return f"{reference.metric} {number(reference.value)}, tolerance {number(reference.tolerance)}"


def state(trial: Trial, reference: Reference) -> str:
    """A word or two."""
    if trial.outcome is None:
        return "running"
    if trial.outcome.ending is Ending.FINISHED:
        return "passed" if reference.is_met_by(trial.outcome.metric) else "missed"
    return _ENDINGS[trial.outcome.ending]


def ending(trial: Trial, reference: Reference) -> str:
    outcome, word = trial.outcome, state(trial, reference)
    if outcome is None:
        return word
    if outcome.ending is Ending.FINISHED:
        return f"{word} with {'loss error' if reference.take == 'curve' else reference.metric} {number(outcome.metric)}"
    if outcome.ending is Ending.DIVERGED and outcome.findings:
        word += f" at step {outcome.findings[0].step}"
    elif outcome.ending is Ending.CUT_SHORT:
        return f"{word}, healthy up to step {outcome.curve.last_step}"
    return f"{word}: {outcome.reason}" if outcome.reason else word


def device_time(hours: float) -> str:
    if hours >= 1:
        return f"{hours:,.1f} device-hours"
    return f"{hours * 60:.1f} device-minutes" if hours * 60 >= 1 else count(round(hours * 3600), "device-second")


def cost(spent: StudyCost) -> str:
    text = f"{spent.full_runs:.1f} full runs in {count(spent.trials, 'trial')}, {device_time(spent.device_hours)}"
    if spent.stopped_early:
        text += f"; ending {spent.stopped_early} early saved {spent.full_runs_saved:.1f} runs"
    return text


def budget_left(snapshot: Snapshot) -> str:
    budget, spent = snapshot.problem.budget, cost_of(snapshot)
    text = f"{max(budget.trials - spent.trials, 0)} of {count(budget.trials, 'trial')}"
    if budget.device_hours is not None:
        text += f", {max(budget.device_hours - spent.device_hours, 0):,.4g} of {budget.device_hours:,g} device-hours"
    return text


def speed(snapshot: Snapshot) -> str | None:
    """What the change costs in step time."""
    if not snapshot.verdict or not snapshot.verdict.changes or snapshot.verdict.kind == "not-recovered":
        return None
    times = step_time(snapshot, snapshot.verdict.recipe)
    if times.yours is None or times.recipe is None:
        return None
    doubt = "" if is_timed_well(snapshot.history, snapshot.problem.start) else ", timed too briefly to rely on"
    change = f"{times.recipe / times.yours - 1:+.0%}{doubt}"
    return f"{times.recipe:.3g} s a step against your config's {times.yours:.3g} s ({change})"
