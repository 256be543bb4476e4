"""The answer, with the evidence for each part of it."""

from __future__ import annotations

from statistics import fmean

from autotune.core.decisions import Change, Verdict
from autotune.core.problem import Problem
from autotune.core.recipe import FP32_OPS, LOSS_SCALE, Recipe
from autotune.search.assessment import Status
from autotune.search.cautions import cautions
from autotune.search.cost import show_runs
from autotune.search.noninferiority import CONFIDENCE, FEWEST_RUNS, Confirmation, bound
from autotune.search.observations import Observation
from autotune.search.ruled_out import unmet
from autotune.search.space import SPEED, SearchSpace
from autotune.search.stages.confirm import runs_left
from autotune.search.stages.shrink import safer_failure
from autotune.search.state import State


def _probes_evidence(space: SearchSpace, recipe: Recipe, knob: str) -> str:
    pinned = space.covered(recipe)
    for probe in space.probes:
        blamed = [suspect for suspect in probe.ranking if suspect.score >= 1 and suspect.name in pinned]
        if knob == FP32_OPS and blamed:
            return f" The probe, on {blamed[0].name}: {blamed[0].evidence}."
        if knob == LOSS_SCALE and probe.needed_scale:
            return f" The probe found that the gradients need a scale of about {probe.needed_scale:g}."
    return ""


def _change(state: State, recipe: Recipe, knob: str) -> Change:
    reference = state.problem.reference
    before, without = state.start.get(knob), state.space.restored(recipe, knob)
    scaled = state.space.with_dynamic_scale(without) if knob in SPEED else None
    witnesses = (
        (without, "Without it, the run"),
        (safer_failure(state, without), "Without it, even the safest precision"),
        (scaled, "Without it, even with a dynamic scale, the run"),
        (state.start, "It is part of the cure, and was not tested alone. Your config"),
    )
    why, trials = "It is part of the recipe that passed, and was not tested alone.", []
    for witness, subject in witnesses:
        if run := state.assessment.failure(witness):
            why, trials = f"{subject} {run.describe(reference)}.", [run.number]
            break
    if not state.space.allows(without):
        why, trials = f"The rest of the recipe requires it: {state.problem.forbids(without)}", []
    elif state.assessment.status(without) is Status.PASSED:
        run = next(run for run in state.runs.of(without) if run.is_full_run)
        why, trials = f"Without it, the run {run.describe(reference)}: too close to confirm.", [run.number]
    why += "".join(f" The check found that {cure.reason}." for cure in state.space.cures if knob in cure.changes)
    why += _probes_evidence(state.space, recipe, knob)
    return Change(knob, before, recipe[knob], why, tuple(number for number in trials if number >= 0))


def _scores(problem: Problem, runs: list[Observation]) -> str:
    reference, mean = problem.reference, fmean(run.outcome.metric or 0.0 for run in runs)
    if reference.take == "curve":
        return f"a mean loss error of {mean:.3g}, with a tolerance of {reference.tolerance:.3g}"
    return f"{reference.metric} {mean:.5g} against {reference.value:.5g}, with a tolerance of {reference.tolerance:.5g}"


def _what_would_settle_it(state: State, recipe: Recipe) -> tuple[str, tuple[str, ...]]:
    asked, shortfalls = state.problem.full_confirming_runs, [run.shortfall for run in state.runs.confirming(recipe)]
    if not state.problem.can_confirm:
        return "there is no seed knob", ("Bind `seed` under trial.knobs, or put {seed} in the command, and run again.",)
    if asked < FEWEST_RUNS:
        return f"confirm.runs is {asked}", (f"Raise confirm.runs to {FEWEST_RUNS} and run again: the study continues.",)
    if len(shortfalls) < state.assessment.seeds_needed(recipe)[0] or state.runs.unfinished:
        more = max(1, runs_left(state, recipe))
        return "the budget ran out", (f"Raise the budget by {show_runs(state.problem, more)} and run again.",)
    worst = bound(state.problem.reference, shortfalls) * state.problem.reference.tolerance
    limit = "the budget" if state.assessment.confirmation(recipe) is Confirmation.OPEN else "confirm.runs"
    return f"the seeds differ so much that the shortfall could be {worst:.3g}", (
        f"Raise {limit} and run again, for more seeds.",
        f"Give more reference runs, or accept a tolerance of {worst * 1.01:.3g}.",
    )


def _met(state: State, recipe: Recipe) -> Verdict:
    changes = tuple(_change(state, recipe, knob) for knob in recipe.changes_from(state.start))
    runs, notes = state.runs.confirming(recipe), tuple(cautions(state, recipe))
    numbers = tuple(run.number for run in runs)
    subject = "The recipe" if changes else "Your config, unchanged,"
    if state.assessment.confirmation(recipe) is Confirmation.CONFIRMED:
        where = "repeats" if state.problem.same_seed else "fresh seeds"
        summary = (
            f"{subject} met the reference on {len(runs)} {where}: {_scores(state.problem, runs)}. "
            f"The shortfall is within it with {CONFIDENCE:.0%} confidence."
        )
        return Verdict("recovered", recipe, summary, changes, numbers, notes)
    reason, steps = _what_would_settle_it(state, recipe)
    scores = _scores(state.problem, [run for run in state.runs.of(recipe) if run.is_full_run])
    summary = f"{subject} met the reference ({scores}), but is not confirmed: {reason}."
    return Verdict("inconclusive", recipe, summary, changes, numbers, notes, next_steps=steps)


def verdict(state: State) -> Verdict:
    confirmed = (r for r in state.ranking.candidates if state.assessment.confirmation(r) is Confirmation.CONFIRMED)
    recipe = next(confirmed, state.ranking.leader)
    return unmet(state) if recipe is None else _met(state, recipe)
