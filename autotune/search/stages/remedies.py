"""The changes that a symptom suggests and that cost no speed, one cause at a time."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.core import findings
from autotune.core.recipe import (
    DROP_OVERFLOW,
    DYNAMIC,
    LOSS_SCALE,
    LOSS_SCALE_START,
    LOSS_SCALE_WINDOW,
    Recipe,
    Value,
    number,
    show_value,
)
from autotune.search.curve_checks import overflow_share
from autotune.search.observations import Grade, Observation, Observations
from autotune.search.short_runs import Idea, horizon, is_unscaled_nan
from autotune.search.space import SCALING, SearchSpace
from autotune.search.state import State

_RARELY = 0.1  # of steps: a dynamic scale that overflows less often has found its level
_OVERFLOWING = {
    findings.NON_FINITE,
    findings.EXPLOSION,
    findings.ZERO_LOSS,
    findings.OVERFLOWS,
    findings.SCALE_COLLAPSE,
    findings.NON_FINITE_GRADIENT,
}


def skips_updates(run: Observation) -> bool:
    return (overflow_share(run.outcome.curve) or 0) > _RARELY


def overflowed(run: Observation) -> bool:
    return bool(run.kinds & _OVERFLOWING) or skips_updates(run)


def _spread_out(scales: list[float], first: int) -> list[float]:
    """Neighbouring scales behave alike, so: the one at `first`, the two ends, and those halfway to them."""
    last = len(scales) - 1
    picks = [first, last, 0, (first + last + 1) // 2, first // 2] if scales else []
    return [scales[i] for i in dict.fromkeys(picks)]


def _fixed_scales(space: SearchSpace, runs: Observations, base: Recipe) -> list[tuple[float, str]]:
    scales = [scale for scale in space.numbers(LOSS_SCALE) if scale > 0]
    if base.get(LOSS_SCALE) == DYNAMIC:
        why = "a fixed scale neither grows too far nor has to skip the steps that overflow"
        return [(scale, why) for scale in _spread_out(scales, len(scales) - 1)]
    now = number(base.get(LOSS_SCALE)) or 1
    below, above = [s for s in scales if s < now], [s for s in scales if s > now]
    lower = [(s, "a lower scale leaves more headroom") for s in _spread_out(below, len(below) // 2)]
    higher = [(s, "a higher scale keeps small gradients from vanishing") for s in _spread_out(above, len(above) // 2)]
    is_too_high = any(map(overflowed, runs.of(base))) or len(below) > len(above)
    return lower + higher[::-1] if is_too_high else higher + lower


def every_fixed_scale(space: SearchSpace, runs: Observations, base: Recipe) -> list[Idea]:
    """Also those that the evidence speaks against."""
    return [(space.mended(base | {LOSS_SCALE: scale}), why) for scale, why in _fixed_scales(space, runs, base)]


def _suggested_scale(space: SearchSpace) -> list[tuple[float, str]]:
    wanted = space.probe.loss_scale if space.probe else None
    nearest = space.nearest_scale(wanted) if wanted else None
    return [(nearest, f"the probe suggests a scale of about {wanted:g}")] if nearest else []


def _scale_is_cleared(state: State, dynamic: Recipe) -> bool:
    """Whether the runs so far show that no fixed scale would do better."""
    # A scale only makes numbers larger, so none cures a NaN that comes without one. A chip that saturates shows no NaN.
    unscaled = state.space.restored(dynamic, *SCALING)
    same_precision = (
        run
        for run in state.runs.same_hyperparameters(dynamic)
        if state.space.restored(run.recipe, *SCALING) == unscaled
    )
    if any(map(is_unscaled_nan, same_precision)):
        return True
    failures = [run for run in state.runs.of(dynamic) if run.failed]
    is_counted = any(overflow_share(run.outcome.curve) is not None for run in failures)
    return is_counted and not any(map(overflowed, failures))


def _policies(state: State, base: Recipe) -> Iterator[Idea]:
    space, dynamic = state.space, state.space.with_dynamic_scale(base)
    suspects = space.probe.ranking if space.probe else ()
    suggested = _suggested_scale(space)
    if not any(suspect.score >= 1 for suspect in suspects):
        yield from ((space.mended(base | {LOSS_SCALE: scale}), why) for scale, why in suggested)
    yield dynamic, "a dynamic scale finds its own level between overflow and underflow"
    if dynamic.get(LOSS_SCALE) == DYNAMIC and _scale_is_cleared(state, dynamic):
        return
    if True in space.values(DROP_OVERFLOW) and base.get(LOSS_SCALE) != DYNAMIC:
        yield base | {DROP_OVERFLOW: True}, "dropping the steps that overflow keeps them out of the weights"
    for scale, why in suggested + _fixed_scales(space, state.runs, base):
        fixed = space.restored(base, LOSS_SCALE_START, LOSS_SCALE_WINDOW) | {LOSS_SCALE: scale}
        yield space.mended(fixed), why
        if False in space.values(DROP_OVERFLOW):
            yield fixed | {DROP_OVERFLOW: False}, "a chip that saturates can train through its overflows"


def scale_remedies(state: State, base: Recipe) -> Iterator[Idea]:
    """Other loss-scale policies for `base`, the likeliest cure first. Some may have been tried already."""
    dynamic, seen = state.space.with_dynamic_scale(base), {base}
    tunings = [
        (dynamic | {knob: value}, f"the dynamic scale may do better with {knob}={show_value(value)}")
        for knob in (LOSS_SCALE_START, LOSS_SCALE_WINDOW)
        for value in alternatives(state.space, base, knob)[:2]
        if dynamic.get(LOSS_SCALE) == DYNAMIC
    ]
    for recipe, why in (*_policies(state, base), *tunings):
        if recipe not in seen and state.assessment.may_run(recipe):
            seen.add(recipe)
            yield recipe, why


def alternatives(space: SearchSpace, base: Recipe, knob: str) -> list[Value]:
    """A knob's other values; of numbers, only the two ends and the middle."""
    values = list(space.values(knob))
    if len(values) > 3 and all(number(value) is not None for value in values):
        values.sort(key=lambda value: number(value) or 0)
        values = [values[0], values[-1], values[len(values) // 2]]
    return [value for value in values if value != base.get(knob)]


def free_remedies(state: State, base: Recipe) -> Iterator[Idea]:
    """Every cure for `base` that costs no speed. Where each takes a full run, only the likelier scales are tried."""
    failures = [run for run in state.runs.of(base) if run.failed]
    is_costly = horizon(state, base) is None and all(run.grade is Grade.MISSED for run in failures)
    for i, remedy in enumerate(scale_remedies(state, base)):
        if i < 1 or not is_costly or any(map(overflowed, failures)):
            yield remedy
    for knob in state.space.unfamiliar:
        for value in alternatives(state.space, base, knob):
            yield base | {knob: value}, f"{knob}={show_value(value)} may cure it at no cost in speed"
