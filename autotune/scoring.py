"""The score of a run, or why it has none."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import stdev

from autotune.core.curve import Curve, Points
from autotune.core.reference import Reference
from autotune.core.trial import Outcome
from autotune.divergence.loss_difference import loss_error, window_error
from autotune.divergence.stats import jitter, mean
from autotune.logs import named_mode, shown_mode

_NEARLY_ALL = 0.95  # of the steps: a last batch may be dropped, and a stated length rounded
_BROKEN_ZERO = 5  # tolerances: an evaluation that skipped every batch prints 0, which then beats the reference by more


def reference_of(curves: Sequence[Curve], metric: str | None) -> Reference:
    """A reference from logs alone. Where they hold no metric, its name is empty and only the loss is compared."""
    finals = tuple(curve.metric[-1][1] for curve in curves if curve.metric and math.isfinite(curve.metric[-1][1]))
    if not metric or not finals:
        return Reference("", "min", (0.0,), 1.0, curves=tuple(curves))
    values = next([value for _, value in curve.metric] for curve in curves if curve.metric)
    mode = shown_mode(metric, values) or named_mode(metric) or ("min" if finals[0] < values[0] else "max")
    # Nobody stated a tolerance, so it errs on the wide side.
    tolerance = max(abs(mean(finals)) / 50, 3 * stdev(finals) if len(finals) > 1 else 0.0) or 0.01
    # One run gives no spread over seeds, but how much its evaluations jump about is a floor for that.
    late = [[value for _, value in curve.metric[len(curve.metric) // 3 :] if math.isfinite(value)] for curve in curves]
    tolerance = max([tolerance, *(2 * jitter(values) for values in late if len(values) >= 5)])
    return Reference(metric, mode, finals, tolerance, curves=tuple(curves), needs_final_evaluation=False)


def is_whole(curve: Curve, steps: int | None) -> bool:
    """Whether it reaches that length. The steps after its last line are unseen: those between two lines, less one."""
    logged = [step for step, _ in curve.loss or curve.metric]
    if not steps or not logged:
        return True
    unseen = logged[-1] - (logged[-2] if logged[1:] else 0) - 1
    return curve.last_step + (logged[0] == 0) + max(0, unseen) >= _NEARLY_ALL * steps


def _evaluates_first(curve: Curve) -> bool:
    return len(curve.metric) > 1 and bool(curve.loss) and curve.metric[0][0] < curve.loss[0][0]


def lacks_final_evaluation(curve: Curve, references: Sequence[Curve] = ()) -> bool:
    """Whether training went on to where another evaluation was due."""
    steps = [step for step, _ in curve.metric]
    if not steps or not curve.loss:
        return False
    interval = max((after - before for before, after in pairwise(steps)), default=steps[0])
    # A loop that evaluates before it trains ends one interval after its last evaluation, unless it does at both ends.
    at_both_ends = any(_evaluates_first(theirs) and theirs.ends_with_evaluation for theirs in references)
    return steps[-1] + max(interval, 1) + (_evaluates_first(curve) and not at_both_ends) <= curve.loss[-1][0]


def was_improving(curve: Curve, reference: Reference) -> bool:
    """Whether the metric was still improving in the last quarter. In a run that stops early by design it was not."""
    earlier = [value for step, value in curve.metric[:-1] if step <= 0.75 * curve.metric[-1][0]]
    best = min(map(reference.shortfall, earlier), default=None)
    return best is None or best - reference.shortfall(curve.metric[-1][1]) > reference.tolerance


def with_metric(curve: Curve, metric: Points) -> Curve:
    """For a metric from a log of its own, whose steps are not the loss's: the last value is taken as the end's."""
    last = [(max(step, curve.last_step), value) for step, value in metric[-1:]]
    return replace(curve, metric=(*metric[:-1], *last))


def _curve_score(curve: Curve, reference: Reference, steps: int | None) -> float | str:
    """The start of any run matches well, so a run that quit early must not be scored on it."""
    theirs = reference.curves[0]
    if reference.window:
        first, last = reference.window
        if curve.loss and not is_whole(Curve(tuple((step - first, 0) for step, _ in curve.loss[-2:])), last - first):
            return f"it ended at step {curve.last_step}, before the window's end"
        error = window_error(curve.loss, reference)
    elif not is_whole(curve, length := curve.steps or steps or theirs.steps or theirs.last_step):
        return f"it ended at step {curve.last_step} of {length}"
    else:
        error = None if (difference := loss_error(curve, theirs)) is None else difference.mean
    return "" if error is None else error if math.isfinite(error) else "its loss ended non-finite"


def _score(curve: Curve, reference: Reference, steps: int | None, evaluated: float | None) -> float | str:
    """The value, or why there is none. The reason is empty where nothing finite was read."""
    if reference.take == "curve":
        return _curve_score(curve, reference, steps) if reference.curves else ""
    is_last = reference.take == "last" and evaluated is None
    if is_last and reference.needs_final_evaluation and lacks_final_evaluation(curve, reference.curves):
        return f"the last evaluation is missing: the newest is from step {curve.metric[-1][0]} of {curve.last_step}"
    read = [evaluated] if evaluated is not None else [v for _, v in (curve.metric[-1:] if is_last else curve.metric)]
    is_zero_broken = -reference.shortfall(0) > _BROKEN_ZERO * reference.tolerance
    usable = [value for value in read if math.isfinite(value) and not (value == 0 and is_zero_broken)]
    if usable:
        return min(usable, key=reference.shortfall)
    return f"{reference.metric} is exactly 0, as from an evaluation that skipped every batch" if 0 in read else ""


def score(curve: Curve, reference: Reference, steps: int | None = None) -> float | None:
    """The value that is held against the tolerance."""
    value = _score(curve, reference, steps, None)
    return None if isinstance(value, str) else value


def scored(outcome: Outcome, reference: Reference, steps: int | None, *, by_evaluation: bool) -> Outcome:
    """A finished trial with its score, or with the reason as its `detail`. An evaluation's result is its `metric`."""
    value = _score(outcome.curve, reference, steps, outcome.metric if by_evaluation else None)
    if isinstance(value, str):
        return replace(outcome, metric=None, detail=value)
    return replace(outcome, metric=value, detail="")
