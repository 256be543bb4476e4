"""The changes that a symptom suggests and that cost no speed, one cause at a time."""

from __future__ import annotations

from collections.abc import Iterator

from autotune.core import findings
from autotune.core.recipe import DROP_OVERFLOW, DYNAMIC, LOSS_SCALE, Recipe, Value, number, show_value
from autotune.search.curve_checks import overflow_share
from autotune.search.observations import Grade, Observation
from autotune.search.plans import Idea, horizon, is_unscaled_nan
from autotune.search.space import DYNAMIC_SETTINGS, SCALING, SearchSpace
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
    """Neighbouring scales behave alike, so only the one at `first`, the ends and those halfway are tried."""
    last = len(scales) - 1
    picks = [first, last, 0, (first + last + 1) // 2, first // 2] if scales else []
    return [scales[i] for i in dict.fromkeys(picks)]


def fixed_scales(state: State, base: Recipe) -> list[Idea]:
    """A few fixed scales that stand for all, the likeliest cure first."""
    space, now = state.space, number(base.get(LOSS_SCALE)) or 1
    scales = [scale for scale in space.numbers(LOSS_SCALE) if scale > 0]

    def ideas(part: list[float], first: int, why: str) -> list[Idea]:
        plain = space.restored(base, *DYNAMIC_SETTINGS)
        return [(space.mended(plain | {LOSS_SCALE: scale}), why) for scale in _spread_out(part, first)]

    if base.get(LOSS_SCALE) == DYNAMIC:
        return ideas(scales, len(scales) - 1, "a fixed scale neither grows too far nor skips the steps that overflow")
    below, above = [s for s in scales if s < now], [s for s in scales if s > now]
    lower = ideas(below, len(below) // 2, "a lower scale leaves more headroom")
    higher = ideas(above, len(above) // 2, "a higher scale keeps small gradients from vanishing")
    is_too_high = any(map(overflowed, state.runs.of(base))) or len(below) > len(above)
    return lower + higher[::-1] if is_too_high else higher + lower


def _scale_is_cleared(state: State, dynamic: Recipe) -> bool:
    """Whether the runs so far show that no fixed scale would do better."""
    # A scale only makes numbers larger, so none cures a NaN that comes without one. A chip that saturates shows no NaN.
    unscaled, related = state.space.restored(dynamic, *SCALING), state.runs.same_hyperparameters(dynamic)
    if any(is_unscaled_nan(run) and state.space.restored(run.recipe, *SCALING) == unscaled for run in related):
        return True
    failures = [run for run in state.runs.of(dynamic) if run.failed]
    is_counted = any(overflow_share(run.outcome.curve) is not None for run in failures)
    return is_counted and not any(map(overflowed, failures))


def _policies(state: State, base: Recipe) -> Iterator[Idea]:
    space, dynamic = state.space, state.space.with_dynamic_scale(base)
    yield dynamic, "a dynamic scale finds its own level between overflow and underflow"
    if dynamic.get(LOSS_SCALE) == DYNAMIC and _scale_is_cleared(state, dynamic):
        return
    if True in space.values(DROP_OVERFLOW) and base.get(LOSS_SCALE) != DYNAMIC:
        yield base | {DROP_OVERFLOW: True}, "dropping the steps that overflow keeps them out of the weights"
    for fixed, why in fixed_scales(state, base):
        yield fixed, why
        if False in space.values(DROP_OVERFLOW):
            yield fixed | {DROP_OVERFLOW: False}, "a chip that saturates can train through its overflows"


def scale_remedies(state: State, base: Recipe) -> Iterator[Idea]:
    """Other loss-scale policies for `base`, the likeliest cure first. Some may have been tried already."""
    dynamic, seen = state.space.with_dynamic_scale(base), {base}
    tunings = [
        (dynamic | {knob: value}, f"the dynamic scale may do better with {knob}={show_value(value)}")
        for knob in DYNAMIC_SETTINGS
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
