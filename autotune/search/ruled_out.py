"""When no recipe has met the reference: what the trials rule out, what they do not, and what to do next."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.core.comparison import COMPARE_ADVICE
from autotune.core.decisions import Verdict
from autotune.core.recipe import AMP_LEVEL, FULL_PRECISION, Recipe, show_changes, show_value
from autotune.search.cautions import ignored_knobs, no_effect, unjudged
from autotune.search.observations import NEAR, Observation
from autotune.search.space import SPEED
from autotune.search.stages.control import changed_nothing, control
from autotune.search.stages.coordinate_search import penalty
from autotune.search.stages.exhaustive import untried_recipes
from autotune.search.stages.find import find
from autotune.search.stages.repeats import near_misses
from autotune.search.state import State

_SHOWN = 4
_IF_READ = " The curve did not change, so this holds only if the trainer reads the setting."


def _closest(state: State) -> Recipe:
    def distance(recipe: Recipe) -> tuple[bool, float]:
        return not any(run.is_full_run for run in state.runs.of(recipe)), penalty(state.runs, recipe)

    return min(filter(state.space.offers, state.runs.by_recipe), key=distance, default=state.start)


def _value_tried(state: State, knob: str, run: Observation) -> str:
    """A run rules a value out only together with the run's other changes."""
    rest = state.space.restored(run.recipe, knob)
    others = f" (with {show_changes(rest, state.start)})" * (rest != state.start)
    return f"{show_value(run.recipe.get(knob))}{others} {run.describe(state.problem.reference)}"


def ruled_out(state: State) -> Iterator[str]:
    safest, ignored, unsure = control(state), ignored_knobs(state), near_misses(state)
    recipes = sorted(state.runs.by_recipe, key=lambda recipe: penalty(state.runs, recipe))
    failures = {r: run for r in recipes if r not in unsure and (run := state.assessment.failure(r))}
    if safest is not None and (run := failures.get(safest)):
        what = "full fp32" if safest.get(AMP_LEVEL) in FULL_PRECISION else "the safest precision on offer"
        yield (
            f"Precision alone: {what} ({show_changes(safest, state.start)}) misses too. "
            f"It {run.describe(state.problem.reference)}." + _IF_READ * changed_nothing(state, safest)
        )
    for knob in state.space.dimensions:
        own, best = state.start.get(knob), dict[object, Observation]()
        for recipe, run in failures.items():
            if recipe.get(knob) != own:
                best.setdefault(recipe.get(knob), run)
        if best and knob not in SPEED and all(recipe.get(knob) == own for recipe in state.ranking.candidates):
            tried = [_value_tried(state, knob, run) for run in best.values()]
            rest = f"; and {len(tried) - _SHOWN} more" * (len(tried) > _SHOWN)
            yield f"{knob}: {'; '.join(tried[:_SHOWN])}{rest}." + _IF_READ * (knob in ignored)


def _on_full_precision(state: State) -> Iterator[str]:
    runs = [run for run in state.runs.all if run.recipe.get(AMP_LEVEL) in FULL_PRECISION]
    if any(run.failed for run in runs):
        yield COMPARE_ADVICE
        yield "A first-generation Ascend 910 multiplies matrices in fp16 even at O0: compare a few steps on CPU or GPU."
    elif refused := next((run for run in runs if state.assessment.failure(run.recipe)), None):
        yield f"Full fp32 could not run ({refused.name}), so precision is not ruled out."
    elif not runs and not any(level in FULL_PRECISION for level in state.space.levels):
        yield "Full fp32 was not run. Offer it in search.amp_level, to tell whether precision is the fault at all."


def _next_steps(state: State, recipe: Recipe, *, has_more: bool) -> Iterator[str]:
    if has_more:
        yield "Raise the budget and run again: the study continues, and has untried ideas."
    elif untried := untried_recipes(state):
        needed = state.problem.budget.trials - state.budget.trials + len(untried)
        yield f"{len(untried)} recipes in the space were not run. A budget of {needed} trials would try them all."
    if penalty(state.runs, recipe) < NEAR:
        yield "The closest recipe misses narrowly. Check the tolerance against the spread of the reference's own seeds."
    knob = state.space.lr
    lrs = [lr for lr in state.space.numbers(knob) if lr]
    if len(lrs) > 1 and recipe.get(knob) != state.start.get(knob) and recipe.get(knob) in (lrs[0], lrs[-1]):
        yield f"The best {knob}, {show_value(recipe[knob])}, is at the edge of the search space: widen it."
    yield from _on_full_precision(state)
    yield "Set reference.config and run `autotune check`, to compare the global batch, effective LR, decay and EMA."
    yield "Compare what no knob reaches: the data pipeline, the initialisation and the evaluation."


def _doubts(state: State, *, has_more: bool) -> Iterator[tuple[Recipe, str, str]]:
    """Each recipe that may yet recover, with why it is not ruled out and what would settle it."""
    problem, raise_budget = state.problem, "Raise the budget and run again: the study continues."
    yield from unjudged(state)
    for recipe in state.ranking.candidates[:1]:
        yield recipe, "got through a short run, and the budget ran out before a full one", raise_budget
    for recipe in near_misses(state)[:1]:
        scores = ", ".join(f"{run.outcome.metric:.5g}" for run in state.runs.of(recipe) if run.is_full_run)
        if not problem.has_seed_knob:
            step = "Bind `seed` under trial.knobs, or put {seed} in the command, and run again."
        else:
            step = raise_budget if has_more else "Raise confirm.runs and run again, for more seeds."
        yield recipe, f"reached {scores}, which is too near the tolerance for so few seeds to tell", step


def unmet(state: State) -> Verdict:
    has_more = next(find(state), None) is not None
    doubts = list(_doubts(state, has_more=has_more))
    recipe = doubts[0][0] if doubts else _closest(state)
    summary = "No recipe met the reference" + (" before the budget ran out." if has_more else ".")
    for doubted, why, _ in doubts:
        summary += f" Not ruled out: {show_changes(doubted, state.start)} {why}."
    if not doubts and (runs := state.runs.of(recipe)):
        run = state.assessment.failure(recipe) or runs[-1]
        summary += f" The closest, {show_changes(recipe, state.start)}, {run.describe(state.problem.reference)}."
    steps = [step for _, _, step in doubts]
    steps += _next_steps(state, recipe, has_more=has_more and not any("budget" in step for step in steps))
    return Verdict(
        "inconclusive" if doubts else "not-recovered",
        recipe,
        summary,
        cautions=tuple(no_effect(state, recipe)),
        ruled_out=tuple(ruled_out(state)),
        next_steps=tuple(dict.fromkeys(steps)),
        is_unmet=bool(doubts),
    )
