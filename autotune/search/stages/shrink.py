"""Make a passing recipe smaller. The incumbent is replaced only by one that has itself got through."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from autotune.core.recipe import AMP_LEVEL, FP32_OPS, FULL_PRECISION, LOSS_SCALE, WARMUP, Recipe, number, show_value
from autotune.core.space import Choices, Subset
from autotune.core.trial import Plan, Purpose
from autotune.search.assessment import Status
from autotune.search.observations import Grade, Observation
from autotune.search.short_runs import Idea, horizon, is_unscaled_nan, new_trials, onset
from autotune.search.space import SCALING, SPEED, SearchSpace
from autotune.search.stages.op_lists import OpSearch
from autotune.search.stages.probed import fewer_pins, is_explained, known_cures
from autotune.search.stages.remedies import every_fixed_scale, free_remedies
from autotune.search.state import State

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
    """All at once if there are many, then one by one."""
    groups = [knobs] * (len(knobs) > 2) + [[knob] for knob in knobs]
    for group in groups:
        # The rest of a scaling policy means nothing without the scale that it came with.
        recipes = [state.space.restored(incumbent, *group, *extra) for extra in ((), SCALING * (LOSS_SCALE in group))]
        recipe = next(filter(state.space.allows, recipes), recipes[0])
        is_hopeless = safer_failure(state, recipe) or state.ranking.is_marginal(recipe)
        if short or not (is_hopeless or _is_the_cure(state, incumbent, group)):
            yield recipe, f"to see whether your own {' and '.join(group)} will do"


def _trim_lists(space: SearchSpace, incumbent: Recipe, knobs: list[str]) -> Iterator[Idea]:
    """Lists other than the fp32 ops cost no speed, so dropping one entry at a time is enough."""
    for knob in knobs:
        dimension, names = space.dimensions.get(knob), incumbent[knob]
        if isinstance(dimension, Subset) and isinstance(names, tuple):
            for name in names:
                rest = incumbent | {knob: dimension.added_to(space.start.get(knob), set(names) - {name})}
                yield rest, f"to see whether {knob} needs {show_value(name)}"


def _op_lists(state: State, incumbent: Recipe, base: Recipe) -> Iterator[Plan]:
    space = state.space
    if isinstance(lists := space.dimensions.get(FP32_OPS), Choices):
        recipes = sorted((base | {FP32_OPS: ops} for ops in lists.choices), key=space.size)
        shorter = ((r, "a shorter list of fp32 ops") for r in recipes if space.size(r) < space.size(incumbent))
        yield from _plans(state, shorter, short=True)
    elif space.candidates and base.get(AMP_LEVEL) not in FULL_PRECISION:
        yield from OpSearch(state, base).plans()


def _broke_at_a_gentler_lr(state: State, recipe: Recipe) -> bool:
    """Whether the like of it broke under another, sound schedule with no higher an LR.

    Where the search went on to fp32 ops under that schedule, every loss scale had had its turn there.
    """
    space, runs = state.space, state.runs
    for other in {run.recipe for run in runs.all if run.grade is Grade.BROKE}:
        differing = other.changes_from(recipe).keys()
        is_gentler = (number(other.get(space.lr)) or 0) <= (number(recipe.get(space.lr)) or 0)
        if is_gentler and differing & space.schedule and differing <= {*space.schedule, *SCALING}:
            needed_ops = any(run.confirms and space.covered(run.recipe) for run in runs.same_hyperparameters(other))
            if runs.came_near(other) and (needed_ops or differing <= space.schedule):
                return True
    return False


def _gentler(state: State, base: Recipe) -> Iterator[Idea]:
    """Before the user's amp level is given up: what breaks at it may hold with a longer warm-up or a lower LR."""
    if not any(run.grade is Grade.BROKE for run in state.runs.of(base)):
        return
    warmup, lr = (number(base.get(knob)) or 0 for knob in (WARMUP, state.space.lr))
    longer = [value for value in state.space.numbers(WARMUP) if value > warmup]
    lower = [value for value in state.space.numbers(state.space.lr) if 0 < value <= lr / 2]
    for knob, values in ((WARMUP, longer[len(longer) // 2 :][:1]), (state.space.lr, lower[-1:])):
        for value in values:
            yield base | {knob: value}, f"to see whether a gentler {knob} saves your amp level"


def _shows_sooner_unscaled(state: State, own: Recipe, scaled: Recipe) -> bool:
    """Whether lists are better tested with no scale: a NaN at once is cheaper than a scale that collapses late."""
    related = state.runs.same_hyperparameters(own)
    unscaled = [run for run in related if run.failed and state.space.restored(run.recipe, *SPEED) == own]
    if not unscaled or not all(map(is_unscaled_nan, unscaled)):  # any other failure may be for want of a scale
        return False
    late = [onset(state.runs, run, scaled) for run in state.runs.of(scaled) if run.failed]
    return bool(late) and all(step is None or step > _MUCH_LATER * unscaled[0].step for step in late)


def _faster(state: State, incumbent: Recipe) -> Iterator[Plan]:
    """The user's own speed with a free cure; else the fewest fp32 ops at the fastest level that has a cure."""
    space = state.space

    def unpinned(ideas: list[Idea]) -> Iterator[Plan]:
        return _plans(state, (idea for idea in ideas if not _broke_at_a_gentler_lr(state, idea[0])), short=True)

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
    yield from unpinned(cures)
    if _shows_sooner_unscaled(state, own, scaled):
        scaled = own
    for level in space.levels:
        base = scaled | {AMP_LEVEL: level} if AMP_LEVEL in scaled else scaled
        if space.size(base).slowdown >= space.size(incumbent).slowdown:
            return
        plans = [*unpinned([(base, f"to see whether {level} is safe enough")]), *_op_lists(state, incumbent, base)]
        if level == space.levels[0] != incumbent.get(AMP_LEVEL) and not plans:
            plans += _plans(state, every_fixed_scale(space, state.runs, own), short=True)
            plans += _plans(state, _gentler(state, base), short=False)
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
    if incumbent in dict(known_cures(state)):
        return
    if is_explained(state, incumbent):
        yield from fewer_pins(state, incumbent)
        return
    yield from _recheck(state, incumbent)
    changed = list(incumbent.changes_from(state.start))
    others = [knob for knob in changed if knob not in (*SPEED, *SCALING)]
    yield from _plans(state, _undo(state, incumbent, others, short=False), short=False)
    yield from _plans(state, _trim_lists(state.space, incumbent, others), short=False)
    if any(knob in changed for knob in SPEED):
        yield from _faster(state, incumbent)
    yield from _plans(state, _undo(state, incumbent, [k for k in changed if k in SCALING], short=True), short=True)
