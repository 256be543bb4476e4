"""The sentences that the terminal, the page and the Markdown summary share."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from autotune import search
from autotune.core.attach import InForce
from autotune.core.decisions import Change
from autotune.core.durations import show_duration
from autotune.core.layout import RunFolder
from autotune.core.probe import Suspect
from autotune.core.recipe import show_changes, show_value
from autotune.core.reference import Reference
from autotune.core.snapshot import Snapshot
from autotune.core.trial import Ending, Purpose, Trial, is_timed_well
from autotune.report.result import StudyCost, cautions_of, checkpoint_of, cost_of, seed_runs, step_time

_VERDICTS = {"recovered": "Recovered", "inconclusive": "Inconclusive", "not-recovered": "Not recovered"}
_ENDINGS = {
    Ending.DIVERGED: "stopped",
    Ending.CUT_SHORT: "short run",
    Ending.CANCELLED: "cancelled",
    Ending.INVALID: "invalid",
    Ending.INFRASTRUCTURE: "not counted",
}


def headline(snapshot: Snapshot) -> str:
    if snapshot.verdict:
        return _VERDICTS[snapshot.verdict.kind]
    return "Running" if snapshot.live else "Unfinished"


def summary(snapshot: Snapshot) -> str:
    if snapshot.verdict:
        return snapshot.verdict.summary
    if snapshot.broken_premise:
        return f"The study was stopped. {snapshot.broken_premise}"
    return "No verdict yet." if snapshot.live else "No verdict yet: the same `autotune run` command resumes the study."


def known(snapshot: Snapshot) -> tuple[str, ...]:
    """The trials of a study whose premise broke show nothing."""
    return () if snapshot.broken_premise else search.known(snapshot.problem, snapshot.history)


def findings(snapshot: Snapshot) -> dict[str, list[str]]:
    """What the terminal and the Markdown summary say below the change, by label."""
    verdict, start = snapshot.verdict, snapshot.problem.start
    recipes = verdict.recipes if verdict and verdict.kind != "recovered" else ()
    rows: dict[str, Iterable[object]] = {
        "Reference": [goal(snapshot.problem.reference)],
        "Seeds": _seeds(snapshot),
        "Scope": [verdict and verdict.scope],
        "Model": [model(snapshot)],
        "Speed": [speed(snapshot)],
        "Differs": snapshot.comparison.findings if snapshot.comparison else (),
        "Caution": cautions_of(snapshot),
        "Ruled out": verdict.ruled_out if verdict else (),
        "Recipes": (
            f"{show_changes(r.recipe, start)} is "
            + ("ruled out." if r.status == "ruled-out" else f"{r.status.replace('-', ' ')}. {r.evidence}")
            for r in recipes
        ),
        "Next": verdict.next_steps if verdict else (),
        "Cost": [cost(cost_of(snapshot))],
    }
    return {label: [str(line) for line in lines if line] for label, lines in rows.items()}


def _seeds(snapshot: Snapshot) -> Iterator[str]:
    for recipe, runs in seed_runs(snapshot).items():
        named = "" if snapshot.export else f"{show_changes(recipe, snapshot.problem.start)} on "
        yield from (f"{named}{seed(run)}: {seed_result(run, snapshot.problem.reference)}" for run in runs)


def model(snapshot: Snapshot) -> str | None:
    if not snapshot.verdict or (number := snapshot.verdict.model_trial) is None:
        return None
    if path := checkpoint_of(snapshot):
        return f"`{path}`, trained by trial {number}"
    out = RunFolder(snapshot.folder).trial(number).out
    return f"trial {number} trained it, but no checkpoint was recognised in `{out}`"


def changes(snapshot: Snapshot) -> tuple[Change, ...]:
    if snapshot.verdict:
        return snapshot.verdict.changes
    start = snapshot.problem.start
    changed = snapshot.export.recipe.changes_from(start) if snapshot.export else {}
    return tuple(Change(knob, start.get(knob), value, "") for knob, value in changed.items())


def changes_title(snapshot: Snapshot) -> str:
    if snapshot.verdict is None:
        return "Passed so far, unconfirmed"
    if not snapshot.verdict.has_answer:
        return "The closest recipe"
    return "The change" if snapshot.verdict.kind == "recovered" else "The change, unconfirmed"


def change(change: Change) -> str:
    values = f"{change.knob}: {show_value(change.before)} -> {show_value(change.after)}"
    return f"{change.action} ({values})" if change.action else values


def place(suspect: Suspect) -> str:
    """Such as `train.py:18 in Rotary.forward, cos`."""
    holder = suspect.function.rpartition(":")[2] if suspect.function else suspect.line and suspect.module
    where = (suspect.line or suspect.name or "the model") + (f" in {holder}" if holder else "")
    return ", ".join(filter(None, (where, suspect.op or suspect.module_class)))


def number(value: float | None) -> str:
    return "none" if value is None else f"{value:.5g}"


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def seed(trial: Trial) -> str:
    """A run that helped to choose the recipe says so, because it confirms nothing."""
    name = "your own seed" if trial.plan.seed is None else f"seed {trial.plan.seed}"
    return name if trial.plan.purpose is Purpose.CONFIRM else f"{name}, in the search"


def seed_result(trial: Trial, reference: Reference) -> str:
    """How a run ended, in a few words."""
    outcome = trial.outcome
    if outcome and outcome.ending is Ending.FINISHED:
        return f"{state(trial, reference)} with {number(outcome.metric)}"
    return ending(trial, reference).partition(":")[0]


def count(n: int, noun: str) -> str:
    return f"{n} {noun}{'' if n == 1 else 's'}"


def goal(reference: Reference) -> str:
    if reference.take == "curve":
        steps = "" if reference.window is None else " on steps {} to {}".format(*reference.window)
        return f"mean loss error of {reference.tolerance:.2%} or less against the reference's curve{steps}"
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


def present_ending(trial: Trial, snapshot: Snapshot) -> str:
    return ending(trial, snapshot.problem.reference) if trial.outcome or snapshot.live else "cut off with its driver"


def in_force(seen: InForce) -> dict[str, str]:
    """What attach saw a trial's knobs do, by label."""
    lr = "" if seen.lr is None else number(seen.lr)
    facts = {
        "amp_level": seen.amp_level or "",
        "fp32_ops": ", ".join(f"{path or 'the model'} ran in {dtype}" for path, dtype in seen.pins.items() if dtype),
        "loss_scale": "" if seen.loss_scale is None else show_value(seen.loss_scale),
        "lr": lr if seen.script_lr in (None, seen.lr) else f"{lr}, where the script set {number(seen.script_lr)}",
        "seed": f"shifted in {count(seen.seed_calls, 'seeding call')}" if seen.seed_calls else "",
        "first weights": f"digest {seen.weights}" if seen.weights else "",
        "first batch": f"digest {seen.batch}" if seen.batch else "",
    }
    facts |= {knob: f"did not take effect: {why}" for knob, why in seen.not_applied.items()}
    return {label: text for label, text in facts.items() if text}


def code_spans(text: str) -> list[str]:
    """Plain text, and what stood between backticks, by turns."""
    return re.split(r"`([^`]+)`", text)


def device_time(hours: float) -> str:
    return show_duration(hours * 3600, of_devices=True)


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
    """What the change costs in step time, if both it and the user's config ran for long enough to tell."""
    verdict = snapshot.verdict
    if not verdict or not verdict.changes or not verdict.has_answer:
        return None
    times = step_time(snapshot, verdict.recipe)
    is_reliable = all(is_timed_well(snapshot.history, recipe) for recipe in (snapshot.problem.start, verdict.recipe))
    if times.yours is None or times.recipe is None or not is_reliable:
        return None
    slower = round(100 * (times.recipe / times.yours - 1))
    change = f"{slower:+d}%" if slower else "the same"
    return f"{times.recipe:.3g} s a step against your config's {times.yours:.3g} s ({change})"
