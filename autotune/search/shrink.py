"""Make a passing recipe smaller. The recipe held is replaced only by one that has itself got through."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.search.evidence import Evidence
from autotune.search.knobs import FULL_PRECISION, SCALING, SPEED
from autotune.search.lengths import trial
from autotune.search.op_lists import OpSearch
from autotune.search.readings import Result
from autotune.search.remedies import free_remedies
from autotune.values.recipe import AMP_LEVEL, FP32_OPS, LOSS_SCALE, Recipe, show_value
from autotune.values.space import Choices, Subset
from autotune.values.trial import Plan, Purpose


def safer_failure(evidence: Evidence, recipe: Recipe) -> Recipe | None:
    """A recipe of the same setting that failed although its precision was the safest, or at least safer."""
    alike = evidence.alike(recipe)
    if any(not run.failed and run.result is not Result.INVALID for run in alike):
        return None
    knobs = evidence.knobs
    safer = (r.recipe for r in alike if r.failed and knobs.size(r.recipe)[:2] > knobs.size(recipe)[:2])
    return next((r for r in safer if r.get(AMP_LEVEL) == knobs.levels[-1] != recipe.get(AMP_LEVEL)), None)


def _undo(evidence: Evidence, held: Recipe, knobs: list[str], *, short: bool) -> Iterator[Plan]:
    """All at once if there are many, then one by one."""
    groups = [knobs] * (len(knobs) > 2) + [[knob] for knob in knobs]
    for group in groups:
        # The rest of a scaling policy means nothing without the scale that it came with.
        recipes = [evidence.knobs.restored(held, *group, *extra) for extra in ((), SCALING * (LOSS_SCALE in group))]
        recipe = next(filter(evidence.knobs.allows, recipes), recipes[0])
        if evidence.is_open(recipe) and not safer_failure(evidence, recipe):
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
        if evidence.is_open(recipe):
            yield trial(evidence, recipe, Purpose.SHRINK, why, short=True)
    for level in knobs.levels:
        base = scaled | {AMP_LEVEL: level} if AMP_LEVEL in scaled else scaled
        if knobs.size(base)[:2] >= knobs.size(held)[:2]:
            return
        plans = list(_op_lists(evidence, held, base))
        if evidence.is_open(base):
            plans.insert(0, trial(evidence, base, Purpose.SHRINK, f"to see whether {level} is safe enough", short=True))
        if plans:
            yield from plans
            return


def shrink(evidence: Evidence, held: Recipe) -> Iterator[Plan]:
    """The setting comes first, because what is learnt about arithmetic holds for one setting."""
    changed = list(held.changes_from(evidence.start))
    setting = [knob for knob in changed if knob not in (*SPEED, *SCALING)]
    yield from _undo(evidence, held, setting, short=False)
    yield from _trim_lists(evidence, held, setting)
    if any(knob in changed for knob in SPEED):
        yield from _faster(evidence, held)
    yield from _undo(evidence, held, [knob for knob in changed if knob in SCALING], short=True)
