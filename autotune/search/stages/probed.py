"""The cures of faults that were seen, by a check of the job or by the probe. They come before any control."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from autotune.core.recipe import AMP_LEVEL, FP32_OPS, FULL_PRECISION, LOSS_SCALE, Recipe, number
from autotune.core.trial import Plan, Purpose
from autotune.search.observations import Grade
from autotune.search.plans import Idea, horizon, new_trials, trial
from autotune.search.space import SearchSpace, pattern_of
from autotune.search.stages.remedies import scale_remedies, skips_updates
from autotune.search.state import State

_FEW_PINS = 3
_MOST_TRIALS = 2 + _FEW_PINS  # before confirmation, beyond which the probe's word is taken for each pin


def _proved(space: SearchSpace) -> list[Idea]:
    """The recipes that are no larger than their faults call for, and so need no shrinking."""
    ideas = [(space.cured(space.start), ", and ".join(cure.reason for cure in space.cures))]
    ideas += [(space.start | cure.changes, cure.reason) for cure in space.cures]
    recipe = space.cured(space.start)
    for fix in filter(None, (probe.fix for probe in space.probes)):  # One fault can hide the next.
        recipe = space.with_fix(recipe, fix)
        ideas.append((recipe, "the change that removed the error when the probe tried it"))
    if space.loses_updates and "O1" in space.levels[1:]:
        ideas.append((recipe | {AMP_LEVEL: "O1"}, "the probe finds that updates are rounded away in half precision"))
    return [(recipe, why) for recipe, why in ideas if recipe != space.start]


def _pins(space: SearchSpace, *, in_every_block: bool) -> list[str]:
    """The faulty pins, worst first. A fault in half of the repeated blocks will strike the others too."""
    faulty = [path for probe in space.probes for path in probe.faulty]
    # A line that is near its limit, in the same function as a faulty one, would fail next and cost another run.
    functions = {suspect.function for probe in space.probes for suspect in probe.suspects} - {None}
    faulty += (remark.name for probe in space.probes for remark in probe.remarks if remark.function in functions)
    signs = {suspect.name for probe in space.probes for suspect in probe.ranking if suspect.score > 0}

    def pin(path: str) -> str:
        copies = space.patterns.get(pattern_of(path), [])
        is_shared = len(signs.intersection(copies)) >= max(2, len(copies) / 2)
        return pattern_of(path) if is_shared or (copies and in_every_block) else path

    return list(dict.fromkeys(pin(path) for path in faulty if path in space.candidates))


def _rescaled(state: State) -> Idea | None:
    """The user's config with the scale that its gradients need, or with another if it skips many updates."""
    space, start = state.space, state.start
    if needed := next((probe.needed_scale for probe in space.probes if probe.needed_scale), None):
        recipe = space.with_fix(start, Recipe({LOSS_SCALE: needed}))
        recipe = space.with_dynamic_scale(start) if recipe == start else recipe
        return (recipe, f"the probe finds that gradients need a scale of about {needed:g}") if recipe != start else None
    if any(map(skips_updates, state.runs.of(start))) and not _pins(space, in_every_block=False):
        return next(((r, f"many updates overflowed, and {why}") for r, why in scale_remedies(state, start)), None)
    return None


def _suspected(state: State) -> Iterator[Idea]:
    """Likely cures for a fault that has no proved fix, such as a late one."""
    space, start, scaled = state.space, state.start, _rescaled(state)
    pins, widened = _pins(space, in_every_block=False), _pins(space, in_every_block=True)
    blamed = f"the probe blames {', '.join(pins[:3])}" + f" and {len(pins) - 3} more" * (len(pins) > 3)
    fixed = [pin for probe in space.probes if probe.fix for pin in space.added_pins(space.with_fix(start, probe.fix))]
    if not scaled:
        # Leaving each of many out would take long, so the worst get a try, if a short run can reject them.
        for count in (1, 2) if len(pins) > _FEW_PINS and not fixed else ():
            if horizon(state, recipe := space.pinning(start, pins[:count])):
                yield recipe, f"the probe blames {' and '.join(pins[:count])} most"
        yield space.pinning(start, pins + fixed), blamed
    else:  # One cause is tried at a time. An overflow breaks a run, while lost gradients only hold it back.
        broke = any(run.grade is Grade.BROKE for run in state.runs.of(start))
        # Too large a scale ruins the weights, and then sound modules overflow too.
        is_lowered = (number(scaled[0].get(LOSS_SCALE)) or 0) < (number(start.get(LOSS_SCALE)) or 0)
        yield (space.pinning(start, pins + fixed), blamed) if pins and broke and not is_lowered else scaled
        yield space.pinning(scaled[0], pins + fixed), f"{blamed}, and {scaled[1]}" if pins else scaled[1]
    others = [pin for probe in space.probes for suspect in probe.suspects for pin in suspect.pins]
    yield space.pinning(scaled[0] if scaled else start, widened + fixed + others), "all that the probe suspects"


def probe_cures(state: State) -> Iterator[Plan]:
    space, ideas = state.space, _proved(state.space)
    if space.probes and state.problem.sampler == "guided" and state.start.get(AMP_LEVEL) not in FULL_PRECISION:
        ideas += _suspected(state)
    for recipe in dict(ideas):
        if recipe != state.start and state.assessment.is_open(recipe):
            why = next(why for other, why in ideas if other == recipe)
            plan = trial(state, recipe, Purpose.REMEDY, why, short=True, is_likely=True)
            yield replace(plan, probe=plan.probe or bool(space.probes))


def trimmed_cure(state: State, recipe: Recipe) -> list[Plan] | None:
    """The trials that may shrink a cure of a fault that was seen; None if the recipe is no such cure.

    A module that half precision breaks may do no harm. Each pin is left out in turn, if that costs little.
    """
    space, pins, scaled = state.space, state.space.added_pins(recipe), _rescaled(state)
    if recipe in dict(_proved(space)):
        return []
    blamed = {pin for other, _ in _suspected(state) for pin in space.added_pins(other)}
    blamed.update(_pins(space, in_every_block=False))
    if not (pins and blamed >= set(pins) and space.restored(recipe, FP32_OPS) in (state.start, scaled and scaled[0])):
        return None
    if sum(run.number >= 0 and not run.confirms for run in state.runs.all) >= _MOST_TRIALS:
        return []
    ideas = ((space.pinning(recipe, set(pins) - {pin}), f"to see whether {pin} is needed") for pin in pins[::-1])
    return [plan for plan in new_trials(state, Purpose.SHRINK, ideas, short=True) if plan.until]
