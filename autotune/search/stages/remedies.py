"""The changes that a symptom, a check of the job or the probe suggests, one cause at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from autotune.core import findings
from autotune.core.recipe import (
    AMP_LEVEL,
    CPU_OPS,
    DROP_OVERFLOW,
    DYNAMIC,
    FP32_OPS,
    FULL_PRECISION,
    LOSS_SCALE,
    SWITCHES,
    Recipe,
    show_value,
)
from autotune.core.trial import Plan, Purpose
from autotune.search.observations import Grade, Observation
from autotune.search.plans import Idea, horizon, is_unscaled_nan, new_trials, trial
from autotune.search.space import DYNAMIC_SETTINGS, SCALING, SearchSpace, pattern_of
from autotune.search.state import State

_FEW_PINS = 3
_MOST_TRIALS = 2 + _FEW_PINS  # before confirmation, beyond which the probe's word is taken for each pin
_RARELY = 0.1  # of steps: a dynamic scale that overflows less often has found its level
_OVERFLOWING = {
    findings.NON_FINITE,
    findings.EXPLOSION,
    findings.ZERO_LOSS,
    findings.OVERFLOWS,
    findings.SCALE_COLLAPSE,
    findings.NON_FINITE_GRADIENT,
}


def _skips_updates(run: Observation) -> bool:
    return (run.overflow_share or 0) > _RARELY


def overflowed(run: Observation) -> bool:
    return bool(run.kinds & _OVERFLOWING) or _skips_updates(run)


def scale_is_settled(state: State, recipe: Recipe) -> bool:
    """Whether the recipe has a dynamic scale, if one is on offer, and its overflows were seen to be rare."""
    runs = state.runs.of(recipe)
    is_counted = any(run.overflow_share is not None for run in runs)
    return recipe == state.space.with_dynamic_scale(recipe) and is_counted and not any(map(overflowed, runs))


def _fixed_scales(state: State, base: Recipe) -> list[Idea]:
    """A few fixed scales that stand for all, the likeliest cure first."""
    space, now = state.space, base.number(LOSS_SCALE) or 1
    scales, plain = space.numbers(LOSS_SCALE, above=0), space.restored(base, *DYNAMIC_SETTINGS)

    def ideas(part: list[float], first: int, why: str) -> list[Idea]:
        """Neighbouring scales behave alike, so only the one at `first`, the ends and those halfway are tried."""
        picks = [first, len(part) - 1, 0, (first + len(part)) // 2, first // 2] if part else []
        return [(space.mended(plain | {LOSS_SCALE: part[i]}), why) for i in dict.fromkeys(picks)]

    if base.get(LOSS_SCALE) == DYNAMIC:
        return ideas(scales, len(scales) - 1, "a fixed scale neither grows too far nor skips the steps that overflow")
    below, above = [s for s in scales if s < now], [s for s in scales if s > now]
    lower = ideas(below, len(below) // 2, "a lower scale leaves more headroom")
    higher = ideas(above, len(above) // 2, "a higher scale keeps small gradients from vanishing")
    is_too_high = any(map(overflowed, state.runs.of(base))) or len(below) > len(above)
    return lower + higher[::-1] if is_too_high else higher + lower


def _policies(state: State, base: Recipe) -> Iterator[Idea]:
    space, dynamic = state.space, state.space.with_dynamic_scale(base)
    yield dynamic, "a dynamic scale finds its own level between overflow and underflow"
    # A scale only makes numbers larger, so none cures a NaN that comes without one. A chip that saturates shows no NaN.
    nans = {space.restored(r.recipe, *SCALING) for r in state.runs.same_hyperparameters(base) if is_unscaled_nan(r)}
    is_cleared = space.restored(base, *SCALING) in nans or (state.failure(dynamic) and scale_is_settled(state, dynamic))
    if dynamic.get(LOSS_SCALE) == DYNAMIC and is_cleared:
        return
    if True in space.values(DROP_OVERFLOW) and base.get(LOSS_SCALE) != DYNAMIC:
        yield base | {DROP_OVERFLOW: True}, "dropping the steps that overflow keeps them out of the weights"
    for fixed, why in _fixed_scales(state, base):
        yield fixed, why
        if False in space.values(DROP_OVERFLOW):
            yield fixed | {DROP_OVERFLOW: False}, "a chip that saturates can train through its overflows"


def scale_remedies(state: State, base: Recipe) -> Iterator[Idea]:
    """Other loss-scale policies for `base`, the likeliest cure first. Some may have been tried already."""
    dynamic, seen = state.space.with_dynamic_scale(base), {base}
    tunings = [
        (dynamic | {knob: value}, f"the dynamic scale may do better with {knob}={show_value(value)}")
        for knob in DYNAMIC_SETTINGS
        for value in state.space.alternatives(base, knob)[:2]
        if dynamic.get(LOSS_SCALE) == DYNAMIC
    ]
    for recipe, why in (*_policies(state, base), *tunings):
        if recipe not in seen and state.may_run(recipe):
            seen.add(recipe)
            yield recipe, why


def free_remedies(state: State, base: Recipe) -> Iterator[Idea]:
    """Every cure for `base` that costs no speed. Where each takes a full run, only the likelier scales are tried."""
    is_costly = horizon(state, base) is None and all(r.is_full_run for r in state.runs.of(base) if r.failed)
    overflows = any(overflowed(run) for run in state.runs.same_hyperparameters(base) if run.failed)
    yield from islice(scale_remedies(state, base), 1 if is_costly and not overflows else None)
    for knob in state.space.unfamiliar:
        for value in state.space.alternatives(base, knob):
            yield base | {knob: value}, f"{knob}={show_value(value)} may cure it at no cost in speed"


def all_switches(space: SearchSpace) -> list[Idea]:
    why = "every fused kernel and other optimisation turned off at once"
    return [(space.start | {SWITCHES: switches}, why) for switches in space.values(SWITCHES)[:1]]


def _proved(space: SearchSpace) -> list[Idea]:
    """The recipes that are no larger than their faults call for, and so need no shrinking."""
    ideas = [(space.cured(space.start), ", and ".join(cure.reason for cure in space.cures))]
    ideas += [(space.start | cure.changes, cure.reason) for cure in space.cures]
    recipe = space.cured(space.start)
    for fix in space.fixes:  # One fault can hide the next.
        recipe = space.with_fix(recipe, fix)
        ideas.append((recipe, "the change that removed the error when the probe tried it"))
    if space.kernels:
        moved = space.with_fix(recipe, Recipe({CPU_OPS: [suspect.name for suspect in space.kernels]}))
        ideas.append((moved, "the probe finds that a kernel disagrees with the CPU"))
    if space.loses_updates and "O1" in space.levels[1:]:
        ideas.append((recipe | {AMP_LEVEL: "O1"}, "the probe finds that updates are rounded away in half precision"))
    return [(recipe, why) for recipe, why in ideas if recipe != space.start]


def _pins(space: SearchSpace, *, in_every_block: bool) -> list[str]:
    """The faulty pins, worst first. A fault in half of the repeated blocks will strike the others too."""
    faulty = [path for probe in space.faults for path in probe.faulty]
    # A line that is near its limit, in the same function as a faulty one, would fail next and cost another run.
    functions = {suspect.function for suspect in space.suspects} - {None}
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
    if needed := space.needed_scale:
        recipe = space.with_fix(start, Recipe({LOSS_SCALE: needed}))
        recipe = space.with_dynamic_scale(start) if recipe == start else recipe
        return (recipe, f"the probe finds that gradients need a scale of about {needed:g}") if recipe != start else None
    if any(map(_skips_updates, state.runs.of(start))) and not _pins(space, in_every_block=False):
        return next(((r, f"many updates overflowed, and {why}") for r, why in scale_remedies(state, start)), None)
    return None


def _suspected(state: State) -> Iterator[Idea]:
    """Likely cures for a fault that has no proved fix, such as a late one."""
    space, start, scaled = state.space, state.start, _rescaled(state)
    pins, widened = _pins(space, in_every_block=False), _pins(space, in_every_block=True)
    blamed = f"the probe blames {', '.join(pins[:3])}" + f" and {len(pins) - 3} more" * (len(pins) > 3)
    fixed = [pin for fix in space.fixes for pin in space.added_pins(space.with_fix(start, fix))]
    if not scaled:
        # Leaving each of many out would take long, so the worst get a try, if a short run can reject them.
        for count in (1, 2) if len(pins) > _FEW_PINS and not fixed else ():
            if horizon(state, recipe := space.pinning(start, pins[:count])):
                yield recipe, f"the probe blames {' and '.join(pins[:count])} most"
        yield space.pinning(start, pins + fixed), blamed
    else:  # One cause is tried at a time. An overflow breaks a run, while lost gradients only hold it back.
        broke = state.runs.has(start, Grade.BROKE)
        # Too large a scale ruins the weights, and then sound modules overflow too.
        is_lowered = scaled[0].number(LOSS_SCALE) < start.number(LOSS_SCALE)
        yield (space.pinning(start, pins + fixed), blamed) if pins and broke and not is_lowered else scaled
        yield space.pinning(scaled[0], pins + fixed), f"{blamed}, and {scaled[1]}" if pins else scaled[1]
    others = [pin for suspect in space.suspects for pin in suspect.pins]
    yield space.pinning(scaled[0] if scaled else start, widened + fixed + others), "all that the probe suspects"


def probe_cures(state: State) -> Iterator[Plan]:
    space = state.space
    # A switch costs far less speed than an operator on the CPU, so it gets the first chance at a wrong kernel.
    ideas = (all_switches(space) if space.kernels else []) + _proved(space)
    if space.probes and state.problem.sampler == "guided" and state.start.get(AMP_LEVEL) not in FULL_PRECISION:
        ideas += _suspected(state)
    for recipe in dict(ideas):
        if recipe != state.start and state.is_open(recipe):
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
