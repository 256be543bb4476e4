"""Make a passing recipe smaller. The recipe held is replaced only by one that has itself got through."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.search.evidence import Evidence, Standing
from autotune.search.knobs import FULL_PRECISION, SCALING, SCHEDULE, SPEED, number
from autotune.search.lengths import horizon, is_unscaled_nan, onset, trial
from autotune.search.op_lists import OpSearch
from autotune.search.readings import NEAR, Result
from autotune.search.remedies import every_fixed_scale, free_remedies
from autotune.values.recipe import AMP_LEVEL, FP32_OPS, LOSS_SCALE, LR, WARMUP, Recipe, show_value
from autotune.values.space import Choices, Subset
from autotune.values.trial import Plan, Purpose

_RECHECKS = 2
_MUCH_LATER = 4


def safer_failure(evidence: Evidence, recipe: Recipe) -> Recipe | None:
    """A recipe of the same setting that failed at the safest amp level."""
    safest = evidence.knobs.levels[-1]
    safer = (
        run.recipe for run in evidence.alike(recipe) if run.recipe.get(AMP_LEVEL) == safest != recipe.get(AMP_LEVEL)
    )
    return next((r for r in safer if evidence.standing(r) is Standing.FAILED and evidence.may_run(r)), None)


def _is_the_cure(evidence: Evidence, held: Recipe, group: list[str]) -> bool:
    """Whether the new LR alone took the control from far off to near, so that the rest only adds room."""
    start = evidence.start
    if group != [LR] or not safer_failure(evidence, start) or any(run.miss < NEAR for run in evidence.alike(start)):
        return False
    return any(run.miss < NEAR for run in evidence.alike(start | {LR: held[LR]}))


def _undo(evidence: Evidence, held: Recipe, knobs: list[str], *, short: bool) -> Iterator[Plan]:
    """All at once if there are many, then one by one."""
    groups = [knobs] * (len(knobs) > 2) + [[knob] for knob in knobs]
    for group in groups:
        # The rest of a scaling policy means nothing without the scale that it came with.
        recipes = [evidence.knobs.restored(held, *group, *extra) for extra in ((), SCALING * (LOSS_SCALE in group))]
        recipe = next(filter(evidence.knobs.allows, recipes), recipes[0])
        is_known = safer_failure(evidence, recipe) or evidence.is_narrow(recipe) or _is_the_cure(evidence, held, group)
        if evidence.is_open(recipe) and (short or not is_known):
            why = f"to see whether your own {' and '.join(group)} will do"
            yield trial(evidence, recipe, Purpose.SHRINK, why, short=short)


def _trim_lists(evidence: Evidence, held: Recipe, knobs: list[str]) -> Iterator[Plan]:
    """Lists other than the fp32 ops cost no speed, so dropping one entry at a time is enough."""
    for knob in knobs:
        dimension, names = evidence.knobs.space.get(knob), held[knob]
        if isinstance(dimension, Subset) and isinstance(names, tuple):
            for name in names:
                rest = held | {knob: dimension.added_to(evidence.start.get(knob), set(names) - {name})}
                if evidence.is_open(rest):
                    yield trial(evidence, rest, Purpose.SHRINK, f"to see whether {knob} needs {show_value(name)}")


def _op_lists(evidence: Evidence, held: Recipe, base: Recipe) -> Iterator[Plan]:
    knobs = evidence.knobs
    if isinstance(lists := knobs.space.get(FP32_OPS), Choices):
        for recipe in sorted((base | {FP32_OPS: ops} for ops in lists.choices), key=knobs.size):
            if knobs.size(recipe) < knobs.size(held) and evidence.is_open(recipe):
                yield trial(evidence, recipe, Purpose.SHRINK, "a shorter list of fp32 ops", short=True)
    elif knobs.candidates and base.get(AMP_LEVEL) not in FULL_PRECISION:
        yield from OpSearch(evidence, base).plans()


def _broke_at_a_gentler_lr(evidence: Evidence, recipe: Recipe) -> bool:
    """Whether the like of it broke under another, sound schedule with no higher an LR.

    Where the search went on to fp32 ops under that schedule, every loss scale had had its turn there.
    """
    knobs, lr = evidence.knobs, number(recipe.get(LR)) or 0
    for other in {run.recipe for run in evidence.readings if run.result is Result.BROKE}:
        differing = other.changes_from(recipe).keys()
        if differing & SCHEDULE and differing <= {*SCHEDULE, *SCALING} and (number(other.get(LR)) or 0) <= lr:
            alike = evidence.alike(other)
            needed_ops = any(run.confirms and knobs.covered(run.recipe) for run in alike)
            if any(run.miss < NEAR for run in alike) and (needed_ops or differing <= set(SCHEDULE)):
                return True
    return False


def _gentler(evidence: Evidence, base: Recipe) -> Iterator[Plan]:
    """Before the user's amp level is given up: what breaks at it may hold with a longer warm-up or a lower LR."""
    if not any(run.result is Result.BROKE for run in evidence.of(base)):
        return
    warmup, lr = (number(base.get(knob)) or 0 for knob in (WARMUP, LR))
    longer = sorted(
        (v for v in evidence.knobs.values(WARMUP) if (number(v) or 0) > warmup), key=lambda v: number(v) or 0
    )
    lower = sorted(
        (v for v in evidence.knobs.values(LR) if 0 < (number(v) or 0) <= lr / 2), key=lambda v: number(v) or 0
    )
    for knob, values in ((WARMUP, longer[len(longer) // 2 :][:1]), (LR, lower[-1:])):
        for recipe in filter(evidence.is_open, (base | {knob: value} for value in values)):
            yield trial(evidence, recipe, Purpose.SHRINK, f"to see whether a gentler {knob} saves your amp level")


def _shows_sooner_unscaled(evidence: Evidence, own: Recipe, scaled: Recipe) -> bool:
    """Whether lists are better tested with no scale: a NaN at once is cheaper than a scale that collapses late."""
    unscaled = [r for r in evidence.alike(own) if r.failed and evidence.knobs.restored(r.recipe, *SPEED) == own]
    if not unscaled or not all(map(is_unscaled_nan, unscaled)):  # any other failure may be for want of a scale
        return False
    late = [onset(evidence, run) for run in evidence.of(scaled) if run.failed]
    return bool(late) and all(step is None or step > _MUCH_LATER * unscaled[0].step for step in late)


def _faster(evidence: Evidence, held: Recipe) -> Iterator[Plan]:
    """The user's own speed with a free cure; else the fewest fp32 ops at the fastest level that has a cure."""
    knobs = evidence.knobs
    setting = knobs.setting(held)
    # Lists stay under the scaling with which this setting first got through, so that their tests are comparable.
    first = next((run.recipe for run in evidence.alike(held) if run.recipe in evidence.contenders), held)
    scaled = knobs.restored(first, *SPEED)
    # A cure that costs no speed would be the smaller change, but looking for it must not starve the op lists.
    has_room = evidence.purse.trials > evidence.problem.confirm_runs + 2 * len(knobs.candidates).bit_length()
    cures = [(setting, "to see whether your own precision will do now"), *free_remedies(evidence, setting)]
    cures.insert(1, (scaled, "to see whether your own amp level and ops will do with this loss scale"))
    for recipe, why in cures if has_room else cures[:2]:
        if evidence.is_open(recipe) and not _broke_at_a_gentler_lr(evidence, recipe):
            yield trial(evidence, recipe, Purpose.SHRINK, why, short=True)
    if _shows_sooner_unscaled(evidence, setting, scaled):
        scaled = setting
    for level in knobs.levels:
        base = scaled | {AMP_LEVEL: level} if AMP_LEVEL in scaled else scaled
        if knobs.size(base)[:2] >= knobs.size(held)[:2]:
            return
        plans = list(_op_lists(evidence, held, base))
        if evidence.is_open(base) and not _broke_at_a_gentler_lr(evidence, base):
            plans.insert(0, trial(evidence, base, Purpose.SHRINK, f"to see whether {level} is safe enough", short=True))
        if level == knobs.levels[0] != held.get(AMP_LEVEL) and not plans:
            scales = (remedy for remedy in every_fixed_scale(evidence, setting) if evidence.is_open(remedy[0]))
            plans = [trial(evidence, recipe, Purpose.SHRINK, why, short=True) for recipe, why in scales]
            plans += _gentler(evidence, base)
        if plans:
            yield from plans
            return


def _recheck(evidence: Evidence, held: Recipe) -> Iterator[Plan]:
    """When a pinned recipe fails a seed, the control gets that seed too: the setting may be what is unstable."""
    knobs, alike = evidence.knobs, evidence.alike(held)
    failures = [
        r for r in alike if r.failed and 0 < len(knobs.covered(r.recipe)) >= len(knobs.candidates) * (not r.confirms)
    ]
    refuted = [r for r in failures if evidence.standing(r.recipe) is Standing.FAILED]
    safest = max((r.recipe for r in alike if r.result is Result.PASSED), key=knobs.size, default=None)
    if not refuted or safest is None or evidence.standing(safest) is not Standing.PASSED or evidence.confirming(safest):
        return
    worst = max((r for r in refuted if r.recipe == refuted[-1].recipe), key=lambda r: r.miss)
    seeds = [run.plan.seed for run in evidence.of(safest)]
    if evidence.may_run(safest) and worst.plan.seed not in seeds and len(seeds) <= _RECHECKS:
        why = f"the control, on the seed of {worst.name}: is precision still the fault?"
        until = None if worst.is_whole else horizon(evidence, worst.recipe)
        yield Plan(safest, worst.plan.seed, Purpose.CONTROL, why, until)


def shrink(evidence: Evidence, held: Recipe) -> Iterator[Plan]:
    """The setting comes first, because what is learnt about arithmetic holds for one setting."""
    yield from _recheck(evidence, held)
    changed = list(held.changes_from(evidence.start))
    setting = [knob for knob in changed if knob not in (*SPEED, *SCALING)]
    yield from _undo(evidence, held, setting, short=False)
    yield from _trim_lists(evidence, held, setting)
    if any(knob in changed for knob in SPEED):
        yield from _faster(evidence, held)
    yield from _undo(evidence, held, [knob for knob in changed if knob in SCALING], short=True)
