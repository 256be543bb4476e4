"""Whole curves against each other: a finished run's score, and how far two losses lie apart."""

from __future__ import annotations

import math
import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import median, stdev

from autotune.divergence.trace import jitter, mean
from autotune.values.curve import MOST_POINTS, Curve, Points
from autotune.values.reference import Mode, Reference

_LOWER_IS_BETTER = re.compile(
    r"loss|err|ppl|perplex|entropy|(?<![a-z])(r?mse|mae|[wc]er|fid|nll|bp[bcd]|lpips)(?![a-z])"
)
_HIGHER_IS_BETTER = re.compile(r"acc|top|prec|recall|score|mean$|iou|dice|psnr|ssim|bleu|rouge|auc|f1|map|(?<![a-z])ap")


@dataclass(frozen=True)
class LossError:
    """Relative to the reference: 0.01 is 1%."""

    first: float  # at the first step that both logs cover
    mean: float
    parts_at: int | None  # the run's step from which the two stay apart


def mode_of(metric: str) -> Mode | None:
    """Which way is better, where the name gives it away."""
    name = metric.lower()
    return "min" if _LOWER_IS_BETTER.search(name) else "max" if _HIGHER_IS_BETTER.search(name) else None


def reference_of(curves: Sequence[Curve], metric: str | None) -> Reference:
    """A reference from logs alone. Where they hold no metric, its name is empty and only the loss is compared."""
    finals = tuple(curve.metric[-1][1] for curve in curves if curve.metric and math.isfinite(curve.metric[-1][1]))
    if not metric or not finals:
        return Reference("", "min", (0.0,), 1.0, curves=tuple(curves))
    start = next(curve.metric[0][1] for curve in curves if curve.metric)
    mode = mode_of(metric) or ("min" if finals[0] < start else "max")
    # Nobody stated a tolerance, so it errs on the wide side.
    tolerance = max(abs(mean(finals)) / 50, 3 * stdev(finals) if len(finals) > 1 else 0.0) or 0.01
    return Reference(metric, mode, finals, tolerance, curves=tuple(curves))


def score(curve: Curve, reference: Reference) -> float | None:
    """The value that is held against the tolerance, or None where the run has no finite one."""
    if reference.take == "curve":
        error = loss_error(curve, reference.curves[0]) if reference.curves and _is_whole(curve) else None
        values = [error.mean] if error else []
    else:
        values = [value for _, value in (curve.metric if reference.take == "best" else curve.metric[-1:])]
    return min(filter(math.isfinite, values), key=reference.shortfall, default=None)


def loss_error(curve: Curve, reference_curve: Curve) -> LossError | None:
    """None where the two have no stretch of training in common. A loss that ends as NaN is infinitely wrong."""
    stretch = curve.steps / reference_curve.steps if curve.steps and reference_curve.steps else 1
    theirs = tuple((round(step * stretch), value) for step, value in reference_curve.loss if _is_measured(value))
    has_recovered = bool(curve.loss) and _is_measured(curve.loss[-1][1])
    ours = tuple(point for point in curve.loss if _is_measured(point[1]) or not has_recovered)
    readings = [_pair(ours, theirs)]
    # A long curve may hold means of several reports, and those match only means over the same steps.
    if len(reference_curve.loss) > MOST_POINTS / 2:
        readings.append(_pair(_means_like(ours, theirs), theirs))
    if len(curve.loss) > MOST_POINTS / 2:
        readings.append(_pair(ours, _means_like(theirs, ours)))
    return min(filter(None, map(_error_of, readings)), key=lambda error: error.mean, default=None)


def _means_like(points: Points, other: Points) -> Points:
    """The mean of `points` up to each step of `other`, as far as they reach."""
    ends = [step for step, _ in other if points and step <= points[-1][0]]
    groups = groupby(points, key=lambda point: bisect_left(ends, point[0]))
    return tuple((ends[at], mean([value for _, value in group])) for at, group in groups if at < len(ends))


def _error_of(pairs: list[tuple[int, float, float]]) -> LossError | None:
    if not pairs:
        return None
    # Where the reference passes through 0, an error relative to that one point would swamp the mean.
    least = median(abs(expected) for _, _, expected in pairs) / 10
    errors = [(ours - expected) / max(abs(expected), least, math.ulp(0)) for _, ours, expected in pairs]
    errors = [error if math.isfinite(error) else math.inf for error in errors]
    parting = _parting(errors)
    sizes = [abs(error) for error in errors]
    return LossError(sizes[0], mean(sizes), None if parting is None else pairs[parting][0])


def _is_whole(curve: Curve) -> bool:
    """The start of any run matches well, so a run that quit early must not be scored on it."""
    if not curve.steps or not curve.loss:
        return True
    last = curve.loss[-1][0]
    return last + last / len(curve.loss) >= 0.9 * curve.steps


def _is_measured(value: float) -> bool:
    return math.isfinite(value) and value != 0  # a skipped step prints NaN or 0


def _pair(ours: Points, theirs: Points) -> list[tuple[int, float, float]]:
    """At the steps that both logged, if there are enough; or else at the sparser log's, by interpolation."""
    if not ours or not theirs:
        return []
    start, end = max(ours[0][0], theirs[0][0]), min(ours[-1][0], theirs[-1][0])
    covered = [{step for step, _ in points if start <= step <= end} for points in (ours, theirs)]
    sparser, shared = min(covered, key=len) or max(covered, key=len), covered[0] & covered[1]
    steps = shared if len(shared) >= max(len(sparser) / 5, min(len(sparser), 5)) else sparser
    return [(step, _at(ours, step), _at(theirs, step)) for step in sorted(steps)]


def _at(points: Points, step: int) -> float:
    index = bisect_left(points, step, key=lambda point: point[0])
    after, value = points[index]
    if after == step:
        return value
    before, earlier = points[index - 1]
    return earlier + (value - earlier) * (step - before) / (after - before)


def _parting(errors: list[float]) -> int | None:
    """The start of the last stretch that stays on one side of the reference, by more than 1% and than the noise."""
    window = max(3, len(errors) // 50)
    side = math.copysign(1, median(errors[-window:]))
    early = [error for error in errors[: max(5, len(errors) // 4)] if math.isfinite(error)]
    bar = max(0.01, min(0.5, 3 * jitter(early) / math.sqrt(window)))
    start = len(errors)
    while start > 0 and median(side * error for error in errors[max(0, start - window) : start]) > bar:
        start -= 1
    if start == len(errors):
        return None
    return next(index for index in range(max(0, start - window // 2), len(errors)) if side * errors[index] > bar)
