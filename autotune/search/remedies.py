"""The changes that a symptom suggests and that cost no speed, one cause at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator

from autotune.search.curves import overflow_share
from autotune.search.evidence import Evidence
from autotune.search.knobs import SCALING, number
from autotune.search.lengths import horizon, is_unscaled_nan
from autotune.search.readings import Reading, Result
from autotune.values import findings
from autotune.values.recipe import (
    DROP_OVERFLOW,
    DYNAMIC,
    LOSS_SCALE,
    LOSS_SCALE_START,
    LOSS_SCALE_WINDOW,
    Recipe,
    Value,
    show_value,
)

Remedy = tuple[Recipe, str]  # and the reason to try it

_RARELY = 0.1  # of steps: a dynamic scale that overflows less often has found its level
_OVERFLOWING = {findings.NON_FINITE, findings.EXPLOSION, findings.ZERO_LOSS, findings.OVERFLOWS}


def overflowed(run: Reading) -> bool:
    signs = run.kinds & {*_OVERFLOWING, findings.SCALE_COLLAPSE}
    return bool(signs) or (overflow_share(run.outcome.curve) or 0) > _RARELY


def _spread_out(scales: list[Value], first: int) -> list[Value]:
    """Neighbouring scales behave alike, so: the one at `first`, the two ends, and those halfway to them."""
    last = len(scales) - 1
    picks = [first, last, 0, (first + last + 1) // 2, first // 2] if scales else []
    return [scales[i] for i in dict.fromkeys(picks)]


def _fixed_scales(evidence: Evidence, base: Recipe) -> list[tuple[Value, str]]:
    scales = sorted(
        (v for v in evidence.knobs.values(LOSS_SCALE) if (number(v) or 0) > 0), key=lambda v: number(v) or 0
    )
    if base.get(LOSS_SCALE) == DYNAMIC:
        why = "a fixed scale neither grows too far nor has to skip the steps that overflow"
        return [(scale, why) for scale in _spread_out(scales, len(scales) - 1)]
    now = number(base.get(LOSS_SCALE)) or 1
    below, above = [s for s in scales if (number(s) or 0) < now], [s for s in scales if (number(s) or 0) > now]
    lower = [(s, "a lower scale leaves more headroom") for s in _spread_out(below, len(below) // 2)]
    higher = [(s, "a higher scale keeps small gradients from vanishing") for s in _spread_out(above, len(above) // 2)]
    is_too_high = any(map(overflowed, evidence.of(base))) or len(below) > len(above)
    return lower + higher[::-1] if is_too_high else higher + lower


def every_fixed_scale(evidence: Evidence, base: Recipe) -> list[Remedy]:
    """Also those that the evidence speaks against."""
    return [(evidence.knobs.mended(base | {LOSS_SCALE: scale}), why) for scale, why in _fixed_scales(evidence, base)]


def _suggested_scale(evidence: Evidence, base: Recipe) -> list[tuple[Value, str]]:
    probe = evidence.knobs.probe
    scales = {v: x for v in evidence.knobs.values(LOSS_SCALE) if (x := number(v)) and x > 0}
    if not probe or not (wanted := probe.loss_scale) or wanted <= 0 or not scales:
        return []
    nearest = min(scales, key=lambda scale: abs(math.log(scales[scale] / wanted)))
    return [(nearest, f"the probe suggests a scale of about {wanted:g}")]


def _scale_is_cleared(evidence: Evidence, dynamic: Recipe) -> bool:
    """Whether the runs so far show that no fixed scale would do better."""
    # A scale only makes numbers larger, so none cures a NaN that comes without one. A chip that saturates shows no NaN.
    unscaled = evidence.knobs.restored(dynamic, *SCALING)
    kindred = (run for run in evidence.alike(dynamic) if evidence.knobs.restored(run.recipe, *SCALING) == unscaled)
    if any(map(is_unscaled_nan, kindred)):
        return True
    failures = [run for run in evidence.of(dynamic) if run.failed]
    is_counted = any(overflow_share(run.outcome.curve) is not None for run in failures)
    return is_counted and not any(map(overflowed, failures))


def _policies(evidence: Evidence, base: Recipe) -> Iterator[Remedy]:
    knobs, dynamic = evidence.knobs, evidence.knobs.forgiving(base)
    suspects = knobs.probe.ranking if knobs.probe else ()
    suggested = _suggested_scale(evidence, base)
    if not any(suspect.score >= 1 for suspect in suspects):
        yield from ((knobs.mended(base | {LOSS_SCALE: scale}), why) for scale, why in suggested)
    yield dynamic, "a dynamic scale finds its own level between overflow and underflow"
    if dynamic.get(LOSS_SCALE) == DYNAMIC and _scale_is_cleared(evidence, dynamic):
        return
    if True in knobs.values(DROP_OVERFLOW) and base.get(LOSS_SCALE) != DYNAMIC:
        yield base | {DROP_OVERFLOW: True}, "dropping the steps that overflow keeps them out of the weights"
    for scale, why in suggested + _fixed_scales(evidence, base):
        fixed = knobs.restored(base, LOSS_SCALE_START, LOSS_SCALE_WINDOW) | {LOSS_SCALE: scale}
        yield knobs.mended(fixed), why
        if False in knobs.values(DROP_OVERFLOW):
            yield fixed | {DROP_OVERFLOW: False}, "a chip that saturates can train through its overflows"


def scale_remedies(evidence: Evidence, base: Recipe) -> Iterator[Remedy]:
    """Other loss-scale policies for `base`, the likeliest cure first. Some may have been tried already."""
    dynamic, seen = evidence.knobs.forgiving(base), {base}
    tunings = [
        (dynamic | {knob: value}, f"the dynamic scale may do better with {knob}={show_value(value)}")
        for knob in (LOSS_SCALE_START, LOSS_SCALE_WINDOW)
        for value in alternatives(evidence, base, knob)[:2]
        if dynamic.get(LOSS_SCALE) == DYNAMIC
    ]
    for recipe, why in (*_policies(evidence, base), *tunings):
        if recipe not in seen and evidence.may_run(recipe):
            seen.add(recipe)
            yield recipe, why


def alternatives(evidence: Evidence, base: Recipe, knob: str) -> list[Value]:
    """A knob's other values; of numbers, only the two ends and the middle."""
    values = list(evidence.knobs.values(knob))
    if len(values) > 3 and all(number(value) is not None for value in values):
        values.sort(key=lambda value: number(value) or 0)
        values = [values[0], values[-1], values[len(values) // 2]]
    return [value for value in values if value != base.get(knob)]


def free_remedies(evidence: Evidence, base: Recipe) -> Iterator[Remedy]:
    """Every cure for `base` that costs no speed. Where each takes a full run, only the likelier scales are tried."""
    failures = [run for run in evidence.of(base) if run.failed]
    is_dear = horizon(evidence, base) is None and all(run.result is Result.MISSED for run in failures)
    for i, remedy in enumerate(scale_remedies(evidence, base)):
        if i < 1 or not is_dear or any(map(overflowed, failures)):
            yield remedy
    for knob in evidence.knobs.unfamiliar:
        for value in alternatives(evidence, base, knob):
            yield base | {knob: value}, f"{knob}={show_value(value)} may cure it at no cost in speed"
