"""Make a passing recipe smaller. The incumbent is replaced only by one that has itself got through."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from autotune.core.recipe import AMP_LEVEL, FP32_OPS, FULL_PRECISION, LOSS_SCALE, SWITCHES, WARMUP, Recipe, show_value
from autotune.core.space import Choices, Subset
from autotune.core.trial import Plan, Purpose
from autotune.search.observations import NEAR, Grade
from autotune.search.plans import Idea, horizon, new_trials
from autotune.search.space import SCALING, SPEED, SearchSpace
from autotune.search.stages.op_lists import OpSearch
from autotune.search.stages.remedies import free_remedies, probe_cures, trimmed_cure
from autotune.search.state import State

_RECHECKS = 2


def _plans(state: State, ideas: Iterable[Idea], *, short: bool) -> Iterator[Plan]:
    return new_trials(state, Purpose.SHRINK, ideas, short=short)


def safer_failure(state: State, recipe: Recipe) -> Recipe | None:
    """A safer recipe with the same hyperparameters that failed, although the space has none safer still."""
    related = (run.recipe for run in state.runs.same_hyperparameters(recipe))
    safer = (other for other in related if state.space.is_safest(other) and not state.space.is_safest(recipe))
    return next((other for other in safer if state.failure(other) and state.may_run(other)), None)


def _is_hopeless(state: State, recipe: Recipe) -> bool:
    """Whether the recipe's hyperparameters have failed, or keep an LR whose change alone brought the control near."""
    lr = state.space.lr
    near = {state.space.hyperparameters(run.recipe) for run in state.runs.all if run.shortfall < NEAR}
    lr_is_the_cure = state.start not in near and any(list(r.changes_from(state.start)) == [lr] for r in near)
    has_bad_lr = lr_is_the_cure and recipe.get(lr) == state.start.get(lr) and safer_failure(state, state.start)
    return bool(has_bad_lr or safer_failure(state, recipe)) or state.is_marginal(recipe)


def _undo(state: State, incumbent: Recipe, knobs: list[str], *, short: bool) -> Iterator[Idea]:
    """Restores the user's values: all at once if there are many, and then one by one."""
    groups = [knobs] * (len(knobs) > 2) + [[knob] for knob in knobs]
    for group in groups:
        # The rest of a scaling policy means nothing without the scale that it came with.
        recipes = [state.space.restored(incumbent, *group, *extra) for extra in ((), SCALING * (LOSS_SCALE in group))]
        recipe = next(filter(state.space.allows, recipes), recipes[0])
        if short or not _is_hopeless(state, recipe):
            yield recipe, f"to see whether your own {' and '.join(group)} will do"


def _trim_lists(space: SearchSpace, incumbent: Recipe, knobs: list[str]) -> Iterator[Idea]:
    """Lists other than the fp32 ops are short: each half is tried, and then one entry is dropped at a time."""
    for knob in knobs:
        dimension, names = space.dimensions.get(knob), incumbent[knob]
        if isinstance(dimension, Subset) and isinstance(names, tuple):
            halves = [names[: len(names) // 2], names[len(names) // 2 :]] * (len(names) > 2)
            for kept in (*halves, *(tuple(other for other in names if other != name) for name in names)):
                rest = incumbent | {knob: dimension.added_to(space.start.get(knob), kept)}
                yield rest, f"to see whether {show_value(kept)} is enough for {knob}"


def _op_lists(state: State, incumbent: Recipe, base: Recipe) -> Iterator[Plan]:
    space = state.space
    if isinstance(lists := space.dimensions.get(FP32_OPS), Choices):
        recipes = sorted((base | {FP32_OPS: ops} for ops in lists.choices), key=space.size)
        shorter = ((r, "a shorter list of fp32 ops") for r in recipes if space.size(r) < space.size(incumbent))
        yield from _plans(state, shorter, short=True)
    elif space.candidates and base.get(AMP_LEVEL) not in FULL_PRECISION and not space.loses_updates:
        yield from OpSearch(state, base).plans()


def _longer_warmup(state: State, base: Recipe) -> Iterator[Idea]:
    """What breaks at the user's amp level may hold with a longer warm-up. A lower LR would only hide the fault."""
    longer = state.space.numbers(WARMUP, above=base.number(WARMUP))
    if longer and state.runs.has(base, Grade.BROKE):
        yield base | {WARMUP: longer[len(longer) // 2]}, "to see whether a longer warm-up saves your amp level"


def _faster(state: State, incumbent: Recipe) -> Iterator[Plan]:
    """Looks for a cure that costs no speed, and then for the fewest fp32 ops at the fastest level."""
    space = state.space
    own = space.hyperparameters(incumbent)
    # Lists stay under the scaling with which these hyperparameters first got through, so that their tests compare.
    through = (r.recipe for r in state.runs.same_hyperparameters(incumbent) if r.recipe in state.candidates)
    scaled = space.restored(next(through, incumbent), *SPEED)
    cures = [
        (own, "to see whether your own precision will do now"),
        (scaled, "to see whether your own amp level and ops will do with this loss scale"),
    ]
    # A cure that costs no speed would be the smaller change, but looking for it must not starve the op lists.
    if state.budget.trials > state.problem.full_confirming_runs + 2 * len(space.candidates).bit_length():
        cures += free_remedies(state, own)
    yield from _plans(state, cures, short=True)
    for level in space.levels:
        base = scaled | {AMP_LEVEL: level} if AMP_LEVEL in scaled else scaled
        if space.size(base).slowdown >= space.size(incumbent).slowdown:
            return
        plans = list(_plans(state, [(base, f"to see whether {level} is safe enough")], short=True))
        plans += _op_lists(state, incumbent, base)
        if level == space.levels[0] != incumbent.get(AMP_LEVEL) and not plans:
            plans += _plans(state, _longer_warmup(state, base), short=False)
        if plans:
            yield from plans
            return


def _recheck(state: State, incumbent: Recipe) -> Iterator[Plan]:
    """When a pinned recipe fails a seed, the control gets that seed too: the schedule may be what is unstable."""
    space, related = state.space, state.runs.same_hyperparameters(incumbent)
    safest = max((run.recipe for run in related if run.grade is Grade.PASSED), key=space.size, default=None)
    if safest is None or state.failure(safest) or state.runs.confirming(safest):
        return
    pinned = (run for run in related if run.failed and state.failure(run.recipe) and space.covered(run.recipe))
    refuted = [run for run in pinned if run.confirms or len(space.covered(run.recipe)) == len(space.candidates)]
    seeds = [run.seed for run in state.runs.of(safest)]
    worst = max((r for r in refuted if r.recipe == refuted[-1].recipe), key=lambda r: r.shortfall, default=None)
    if worst and worst.seed not in seeds and len(seeds) <= _RECHECKS:
        why = f"the control, on the seed of {worst.name}: is precision still the fault?"
        until = None if worst.is_full_run else horizon(state, worst.recipe)
        yield Plan(safest, worst.seed, Purpose.CONTROL, why, until)


def shrink(state: State, incumbent: Recipe) -> Iterator[Plan]:
    """Hyperparameters come first, because what is learnt about precision holds for one set of them."""
    if (trimmed := trimmed_cure(state, incumbent)) is not None:
        yield from trimmed
        return
    # A late fault is first seen by the probe of a trial that comes after the control.
    yield from (plan for plan in probe_cures(state) if state.space.size(plan.recipe) < state.space.size(incumbent))
    yield from _recheck(state, incumbent)
    changed = list(incumbent.changes_from(state.start))
    others = [knob for knob in changed if knob not in (*SPEED, *SCALING)]
    yield from _plans(state, _undo(state, incumbent, others, short=False), short=False)
    yield from _plans(state, _trim_lists(state.space, incumbent, others), short=others == [SWITCHES])
    if any(knob in changed for knob in SPEED):
        yield from _faster(state, incumbent)
    yield from _plans(state, _undo(state, incumbent, [k for k in changed if k in SCALING], short=True), short=True)
