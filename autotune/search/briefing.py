"""The search in a user's words: its plan, its warnings, and what it knows so far."""

from __future__ import annotations

from autotune.search.agenda import held
from autotune.search.confirm import runs_left
from autotune.search.control import control
from autotune.search.cost import full_run_hours
from autotune.search.evidence import Evidence, Standing
from autotune.search.knobs import SCALING, SPEED
from autotune.search.rule import FEWEST_RUNS, margin, spread
from autotune.search.verdict import ruled_out
from autotune.values.problem import Problem
from autotune.values.recipe import show_changes
from autotune.values.trial import History


def known(problem: Problem, history: History) -> tuple[str, ...]:
    evidence, lines = Evidence(problem, history), []
    if runs := evidence.of(problem.start):
        lines.append(f"Your config {runs[-1].told(problem.reference)}.")
    for recipe in dict.fromkeys(r for r in (held(evidence), evidence.leader) if r is not None):
        changes, done = show_changes(recipe, problem.start), len(evidence.confirming(recipe))
        if evidence.standing(recipe) is Standing.SURVIVED:
            lines.append(f"Got through a short run, but has had no full one: {changes}.")
        else:
            total = done + runs_left(evidence, recipe)
            lines.append(f"Passed: {changes}" + (f", with {done} of {total} confirming runs done." if total else "."))
    return (*lines, *(f"Did not help. {line}" for line in ruled_out(evidence)))


def _stages(evidence: Evidence) -> list[str]:
    problem, knobs, safest = evidence.problem, evidence.knobs, control(evidence)
    runs = evidence.of(problem.start)
    stages = [f"Your config {runs[-1].told(problem.reference)}." if runs else "Run your config, and read its symptom."]
    if problem.sampler != "guided":
        stages.append(f"Let Optuna's {problem.sampler} sampler search {', '.join(knobs.space)} until a recipe passes.")
    else:
        if any(knob in knobs.space for knob in SCALING):
            stages.append("If the symptom points to the loss scale, change that, on a short run.")
        if safest is not None:
            stages.append(f"Run the safest precision as a control: {show_changes(safest, problem.start)[:200]}.")
        if rest := [knob for knob in knobs.space if knob not in (*SPEED, *SCALING)]:
            stages.append(
                f"If it still misses, move {', '.join(rest)} one at a time, then let a sampler search nearby."
            )
    ops = f", testing the {len(knobs.candidates)} fp32 candidates in groups" if knobs.candidates else ""
    stages.append(f"Shrink what passes{', starting from the probe' if knobs.wants_probe else ops}.")
    if evidence.can_confirm:
        seeds = "on your own seed" if evidence.same_seed else "on fresh seeds"
        stages.append(f"Confirm it with {problem.confirm_runs} full runs {seeds}, and more if the result is close.")
    return stages


def _duration(hours: float) -> str:
    if hours >= 24:
        return f"{hours / 24:.1f} days"
    return f"{hours:.1f} hours" if hours >= 1 else f"{hours * 60:.1f} minutes"


def outline(problem: Problem, history: History, *, run_hours: float | None = None) -> tuple[str, ...]:
    """`run_hours` is the wall time of one full run, for when no trial has shown it."""
    evidence = Evidence(problem, history)
    recipe, confirming = held(evidence), problem.confirm_runs * evidence.can_confirm
    searching = recipe is None and evidence.standing(problem.start) is Standing.UNKNOWN
    least = confirming + searching if recipe is None else runs_left(evidence, recipe)
    cost = f"The least it can cost is {least} full run{'s' * (least != 1)}"
    if device_hours := full_run_hours(problem, history):
        run_hours = device_hours / problem.devices
    if run_hours:
        rounds = searching - (least - searching) // -problem.parallel
        cost += f": {_duration(rounds * run_hours)} with {problem.parallel} at a time"
        cost += f", or {least * run_hours * problem.devices:.4g} device-hours"
    cost += ", if your config turns out to be fine" * searching
    limit = f" and {problem.budget.device_hours:g} device-hours" if problem.budget.device_hours else ""
    return (*_stages(evidence), f"{cost}. The budget is {problem.budget.trials} trials{limit}.")


def warnings(problem: Problem, history: History) -> tuple[str, ...]:
    """Reasons why the study cannot end in `recovered`, or is unlikely to."""
    evidence, reference, lines = Evidence(problem, history), problem.reference, []
    if not evidence.can_confirm:
        lines.append("There is no seed knob, so the best verdict is inconclusive. Bind `seed` under trial.knobs.")
    elif problem.confirm_runs < FEWEST_RUNS:
        lines.append(f"confirm.runs is {problem.confirm_runs}, so the best verdict is inconclusive.")
    elif problem.budget.trials <= problem.confirm_runs:
        lines.append(
            f"A budget of {problem.budget.trials} trials cannot hold one search run and {problem.confirm_runs} "
            "confirming ones, so the best verdict is inconclusive."
        )
    deviation = spread(reference)
    if deviation and (needed := max(deviation, margin(reference, deviation, problem.confirm_runs))) > 1:
        lines.append(
            f"The tolerance, {reference.tolerance:.3g}, is tighter than the noise: the reference's own seeds have a "
            f"standard deviation of {deviation * reference.tolerance:.3g}. Even a faithful port may not be confirmed. "
            f"A tolerance of {2 * needed * reference.tolerance:.2g} would be safe."
        )
    hours, limit = full_run_hours(problem, history), problem.budget.device_hours
    if hours and limit and limit < hours * problem.confirm_runs:
        lines.append(f"A full run takes {hours:.3g} device-hours, so a budget of {limit:g} cannot hold confirmation.")
    return tuple(lines)
