"""Make a passing recipe smaller. The incumbent is replaced only by one that has itself got through."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from autotune.core.recipe import (
    AMP_LEVEL,
    FP32_OPS,
    FULL_PRECISION,
    LOSS_SCALE,
    SWITCHES,
    WARMUP,
    Recipe,
    number,
    show_value,
)
from autotune.core.space import Choices, Subset
from autotune.core.trial import Plan, Purpose
from autotune.search.observations import Grade, Observation
from autotune.search.plans import Idea, horizon, new_trials
from autotune.search.space import SCALING, SPEED, SearchSpace
from autotune.search.stages.op_lists import OpSearch
from autotune.search.stages.probed import probe_cures, trimmed_cure
from autotune.search.stages.remedies import fixed_scales, free_remedies
from autotune.search.state import State, Status

_RECHECKS = 2
_MUCH_LATER = 4


def _plans(state: State, ideas: Iterable[Idea], *, short: bool) -> Iterator[Plan]:
    return new_trials(state, Purpose.SHRINK, ideas, short=short)


def safer_failure(state: State, recipe: Recipe) -> Recipe | None:
    """A safer recipe with the same hyperparameters that failed, although the space has none safer still."""
    related = (run.recipe for run in state.runs.same_hyperparameters(recipe))
    safer = (other for other in related if state.space.is_safest(other) and not state.space.is_safest(recipe))
    return next((r for r in safer if state.assessment.status(r) is Status.FAILED and state.assessment.may_run(r)), None)


def _is_the_cure(state: State, incumbent: Recipe, group: list[str]) -> bool:
    """Whether the new LR alone took the control from far off to near, so that the rest only adds room."""
    start, lr, came_near = state.start, state.space.lr, state.runs.came_near
    if group != [lr] or not safer_failure(state, start):
        return False
    return not came_near(start) and came_near(start | {lr: incumbent[lr]})


def _undo(state: State, incumbent: Recipe, knobs: list[str], *, short: bool) -> Iterator[Idea]:
    """Restores the user's values: all at once if there are many, and then one by one."""
    groups = [knobs] * (len(knobs) > 2) + [[knob] for knob in knobs]
    for group in groups:
        # The rest of a scaling policy means nothing without the scale that it came with.
        recipes = [state.space.restored(incumbent, *group, *extra) for extra in ((), SCALING * (LOSS_SCALE in group))]
        recipe = next(filter(state.space.allows, recipes), recipes[0])
        is_hopeless = safer_failure(state, recipe) or state.ranking.is_marginal(recipe)
        if short or not (is_hopeless or _is_the_cure(state, incumbent, group)):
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
    longer = [value for value in state.space.numbers(WARMUP) if value > (number(base.get(WARMUP)) or 0)]
    if longer and any(run.grade is Grade.BROKE for run in state.runs.of(base)):
        yield base | {WARMUP: longer[len(longer) // 2]}, "to see whether a longer warm-up saves your amp level"


def _faster(state: State, incumbent: Recipe) -> Iterator[Plan]:
    """Looks for a cure that costs no speed, and then for the fewest fp32 ops at the fastest level."""
    space = state.space
    own = space.hyperparameters(incumbent)
    # Lists stay under the scaling with which these hyperparameters first got through, so that their tests compare.
    through = (r.recipe for r in state.runs.same_hyperparameters(incumbent) if r.recipe in state.ranking.candidates)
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
            plans += _plans(state, fixed_scales(state, own), short=True)
            plans += _plans(state, _longer_warmup(state, base), short=False)
        if plans:
            yield from plans
            return


def _recheck(state: State, incumbent: Recipe) -> Iterator[Plan]:
    """When a pinned recipe fails a seed, the control gets that seed too: the schedule may be what is unstable."""
    space, related, status = state.space, state.runs.same_hyperparameters(incumbent), state.assessment.status

    def implicates_the_schedule(run: Observation) -> bool:
        pinned = len(space.covered(run.recipe))
        return run.failed and pinned > 0 and (run.confirms or pinned == len(space.candidates))

    refuted = [run for run in related if implicates_the_schedule(run) and status(run.recipe) is Status.FAILED]
    safest = max((run.recipe for run in related if run.grade is Grade.PASSED), key=space.size, default=None)
    if not refuted or safest is None or status(safest) is not Status.PASSED or state.runs.confirming(safest):
        return
    worst = max((r for r in refuted if r.recipe == refuted[-1].recipe), key=lambda r: r.shortfall)
    seeds = [run.seed for run in state.runs.of(safest)]
    if worst.seed not in seeds and len(seeds) <= _RECHECKS:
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
