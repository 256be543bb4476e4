"""The search in a user's words: its plan, its warnings, and what it knows so far."""

from __future__ import annotations

import math

from autotune.core.durations import show_duration
from autotune.core.problem import Problem
from autotune.core.recipe import show_changes
from autotune.core.trial import History
from autotune.search.confirmation import FEWEST_RUNS, FRESH_SEEDS, SHORTEST, margin, needs_full_runs, spread
from autotune.search.cost import full_run_hours, trial_share
from autotune.search.ruled_out import ruled_out
from autotune.search.schedule import incumbent
from autotune.search.space import SCALING, SPEED
from autotune.search.stages.find import control
from autotune.search.state import State, Status
from autotune.search.verdict import remaining_faults


def known(problem: Problem, history: History) -> tuple[str, ...]:
    state, lines = State(problem, history), []
    if runs := state.runs.of(problem.start):
        lines.append(f"Your config {runs[-1].describe(problem.reference)}.")
    for recipe in dict.fromkeys(r for r in (incumbent(state), state.leader) if r is not None):
        changes, done = show_changes(recipe, problem.start), len(state.runs.confirming(recipe))
        if state.status(recipe) is Status.SURVIVED:
            lines.append(f"Got through a short run, but has had no full one: {changes}.")
        else:
            seen = state.confirming(recipe)
            total = done + (seen.full_left + seen.short_left) * problem.can_confirm
            lines.append(f"Passed: {changes}" + (f", with {done} of {total} confirming runs done." if total else "."))
    lines += remaining_faults(state, state.leader) if state.leader is not None else ()
    return (*lines, *(f"Did not help. {line}" for line in ruled_out(state)))


def _stages(state: State) -> list[str]:
    problem, space, safest = state.problem, state.space, control(state)
    seen = [f"Your config {run.describe(problem.reference)}." for run in state.runs.of(problem.start)]
    stages = seen[-1:] or ["Run your config, and read its symptom."]
    is_searching = incumbent(state) is None
    rest = ", ".join(knob for knob in space.dimensions if knob not in (*SPEED, *SCALING))
    if is_searching:
        stages += [f"Try the known cure: {cure.reason}." for cure in space.cures]
    if is_searching and problem.sampler != "guided":
        stages.append(f"Let Optuna's {problem.sampler} sampler search {', '.join(space.dimensions)} until one passes.")
    elif is_searching:
        if space.wants_probe:
            stages.append("If the probe sees a fault, try its fix first.")
        if any(knob in space.dimensions for knob in SCALING):
            stages.append("If the symptom points to the loss scale, change that, on a short run.")
        if safest is not None:
            stages.append(f"Run the safest precision as a control: {show_changes(safest, problem.start)[:200]}.")
        if rest:
            stages.append(f"If it still misses, move {rest} one at a time, then let a sampler search nearby.")
    ops = f", testing the {len(space.candidates)} fp32 candidates in groups" if space.candidates else ""
    stages.append(f"Shrink what passes{', starting from the probe' if space.wants_probe else ops}.")
    if problem.can_confirm:
        seeds = "on your own seed" if problem.same_seed else "on fresh seeds"
        runs = _show(problem, problem.full_confirming_runs, 0)
        stages.append(f"Confirm it with {runs} {seeds}, and more if there is doubt.")
        if problem.attached and not needs_full_runs(problem):
            stages[-1] += " One or two and some short seeds will do, if the probe sees the fault gone."
    return stages


def _show(problem: Problem, full: int, short: int) -> str:
    runs = f"run{'s' * (full != 1)}"
    text = f"{full} {runs} of the window" if problem.reference.window else f"{full} full {runs}"
    return text + f" and {short} short" * bool(short)


def _least_runs(state: State) -> tuple[int, int, int]:
    """The runs that must come first to choose a recipe, and the full and the short ones that then confirm it."""
    problem, recipe = state.problem, incumbent(state)
    searching = int(recipe is None and state.status(state.start) is Status.UNKNOWN)
    if not problem.can_confirm:
        return searching, 0, 0
    if recipe is not None:
        return 0, state.confirming(recipe).full_left, state.confirming(recipe).short_left
    if needs_full_runs(problem):
        return searching, problem.full_confirming_runs, 0
    return (0, 1, FRESH_SEEDS - 1) if problem.attached and not searching else (searching, FEWEST_RUNS - searching, 0)


def _trial_hours(problem: Problem, history: History, run_hours: float | None) -> float | None:
    if device_hours := full_run_hours(problem, history):
        return device_hours / problem.devices
    return run_hours and run_hours * trial_share(problem, history)


def least_hours(problem: Problem, history: History, run_hours: float | None = None) -> float | None:
    """The least wall time that the study can still take. `run_hours` is a full run's, until a trial has shown it."""
    searching, full, short = _least_runs(State(problem, history))
    hours = _trial_hours(problem, history, run_hours)
    rounds = max(math.ceil(full / problem.parallel), (full + short * SHORTEST) / problem.parallel)
    return hours and hours * (searching + rounds)


def outline(problem: Problem, history: History, *, run_hours: float | None = None) -> tuple[str, ...]:
    state = State(problem, history)
    searching, full, short = _least_runs(state)
    cost = f"The least it can cost is {_show(problem, searching + full, short)}"
    if hours := _trial_hours(problem, history, run_hours):
        wall = show_duration(3600 * (least_hours(problem, history, run_hours) or 0))
        cost += f": {wall} with {problem.parallel} at a time"
        cost += f", or {(searching + full + short * SHORTEST) * hours * problem.devices:.4g} device-hours"
    cost += ", if your config turns out to be fine" * searching
    limit = f" and {problem.budget.device_hours:g} device-hours" if problem.budget.device_hours else ""
    return (*_stages(state), f"{cost}. The budget is {problem.budget.trials} trials{limit}.")


def warnings(problem: Problem, history: History) -> tuple[str, ...]:
    """Reasons why the study cannot end in `recovered`, or is unlikely to."""
    state, reference, lines = State(problem, history), problem.reference, []
    if not state.problem.can_confirm:
        lines.append("There is no seed knob, so the best verdict is inconclusive. Bind `seed` under trial.knobs.")
    elif problem.full_confirming_runs < FEWEST_RUNS:
        lines.append(f"confirm.runs is {problem.full_confirming_runs}, so the best verdict is inconclusive.")
    elif problem.budget.trials <= problem.full_confirming_runs:
        lines.append(
            f"A budget of {problem.budget.trials} trials cannot hold one search run and {problem.full_confirming_runs} "
            "confirming ones, so the best verdict is inconclusive."
        )
    deviation = spread(reference)
    if deviation and (needed := max(deviation, margin(reference, deviation, problem.full_confirming_runs))) > 1:
        lines.append(
            f"The tolerance, {reference.tolerance:.5g}, is tighter than the noise: the reference's own seeds have a "
            f"standard deviation of {deviation * reference.tolerance:.3g}. Even a faithful port may not be confirmed. "
            f"A tolerance of {2 * needed * reference.tolerance:.2g} would be safe."
        )
    hours, limit = full_run_hours(problem, history), problem.budget.device_hours
    if hours and limit and limit < hours * problem.full_confirming_runs:
        lines.append(f"A full run takes {hours:.3g} device-hours, so a budget of {limit:g} cannot hold confirmation.")
    return tuple(lines)
