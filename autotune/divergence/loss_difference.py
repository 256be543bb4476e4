"""How far two loss curves lie apart, and where they part."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from statistics import median

from autotune.core.curve import MOST_POINTS, Curve, Points, is_measured
from autotune.core.reference import Reference
from autotune.divergence.reference_curves import Series
from autotune.divergence.stats import jitter, mean

_SAME_BATCHES = 0.005
_PARTS = 4  # of a run or a window: enough that a loss which parts late is not averaged away


@dataclass(frozen=True)
class LossError:
    """How far a loss is from the reference's, as a share of the reference's: 0.01 is 1%."""

    first: float  # at the first step that both logs cover
    mean: float
    parts_at: int | None  # the run's step from which the two stay apart
    gaps: tuple[float, ...] = ()  # between the two means, in each quarter of the run; 0 where noise explains it
    shares_batches: bool = False  # The two begin so alike that they had one seed and one data order.


def loss_error(curve: Curve, reference_curve: Curve, *, noise: float = 3) -> LossError | None:
    """Compares two losses where both have steps, if they do. A loss that ends as NaN is infinitely wrong.

    Between runs on different batches, a gap within `noise` standard errors counts as none.
    """
    stretch = curve.steps / reference_curve.steps if curve.steps and reference_curve.steps else 1
    theirs = tuple((round(step * stretch), value) for step, value in reference_curve.loss if is_measured(value))
    has_recovered = bool(curve.loss) and is_measured(curve.loss[-1][1])
    ours = tuple(point for point in curve.loss if is_measured(point[1]) or not has_recovered)
    readings = [_pair(ours, theirs)]
    # Where only one log has a step 0, it may count from 0 and the other from 1.
    shift = (reference_curve.loss[0][0] == 0) - (curve.loss[0][0] == 0) if ours and theirs else 0
    if shift:
        readings.append(_pair(ours, tuple((step + shift, value) for step, value in theirs)))
    # A long curve may hold means of several reports, and those match only means over the same steps.
    if len(reference_curve.loss) > MOST_POINTS / 2:
        readings.append(_pair(_means_like(ours, theirs), theirs))
    if len(curve.loss) > MOST_POINTS / 2:
        readings.append(_pair(ours, _means_like(theirs, ours)))
    return min((_error_of(pairs, noise) for pairs in readings if pairs), key=lambda error: error.mean, default=None)


def window_error(loss: Points, reference: Reference) -> float | None:
    """The relative difference of the mean losses, averaged over the parts of `reference.window`, or else None.

    Another seed gives other batches, so single steps would differ by their noise however faithful the port.
    """
    assert reference.window
    first, last = reference.window
    ours = [(step, value) for step, value in loss if first <= step <= last]
    if not ours or not is_measured(ours[-1][1]):  # A run that ends as NaN is infinitely wrong.
        return math.inf if ours else None
    theirs = Series.of(reference.curves[0].loss, keep=is_measured)
    pairs = [(step, value, theirs.at(step)) for step, value in ours if is_measured(value)]
    parts = [
        list(part) for _, part in groupby(pairs, lambda at: min(_PARTS - 1, _PARTS * (at[0] - first) // (last - first)))
    ]
    return sum(abs(sum(a - b for _, a, b in part)) / mean([abs(b) for *_, b in part]) for part in parts) / len(pairs)


def _means_like(points: Points, other: Points) -> Points:
    """The mean of `points` up to each step of `other`, as far as they reach."""
    ends = [step for step, _ in other if points and step <= points[-1][0]]
    groups = groupby(points, key=lambda point: bisect_left(ends, point[0]))
    return tuple((ends[at], mean([value for _, value in group])) for at, group in groups if at < len(ends))


def _error_of(pairs: list[tuple[int, float, float]], noise: float) -> LossError:
    # Where the reference passes through 0, an error relative to that one point would swamp the mean.
    least = median(abs(expected) for _, _, expected in pairs) / 10
    errors = [(ours - expected) / max(abs(expected), least, math.ulp(0)) for _, ours, expected in pairs]
    errors = [error if math.isfinite(error) else math.inf for error in errors]
    parting = _parting(errors)
    sizes = [abs(error) for error in errors]
    shares_batches = median(sizes[: max(3, len(sizes) // 4)]) < _SAME_BATCHES
    parts_at = None if parting is None else pairs[parting][0]
    return LossError(
        sizes[0], mean(sizes), parts_at, tuple(_gaps(pairs, 3 if shares_batches else noise)), shares_batches
    )


def _gaps(pairs: list[tuple[int, float, float]], noise: float) -> Iterator[float]:
    """A loss that has all but vanished varies manyfold, so a gap is a share of at least a twentieth of its start."""
    parts = min(_PARTS, len(pairs) // 5) or 1
    for part in range(parts):
        block = pairs[part * len(pairs) // parts : (part + 1) * len(pairs) // parts]
        differences = [ours - theirs for _, ours, theirs in block]
        gap, size = mean(differences), max(mean([abs(theirs) for *_, theirs in block]), abs(pairs[0][2]) / 20)
        is_noise = abs(gap) <= noise * jitter(differences) / math.sqrt(len(block))
        yield math.inf if not math.isfinite(gap) else 0.0 if is_noise else gap / (size or 1)


def _pair(ours: Points, theirs: Points) -> list[tuple[int, float, float]]:
    """At the steps that both logged, if there are enough; or else at the sparser log's, by interpolation."""
    if not ours or not theirs:
        return []
    start, end = max(ours[0][0], theirs[0][0]), min(ours[-1][0], theirs[-1][0])
    covered = [{step for step, _ in points if start <= step <= end} for points in (ours, theirs)]
    sparser, shared = min(covered, key=len) or max(covered, key=len), covered[0] & covered[1]
    steps = shared if len(shared) >= max(len(sparser) / 5, min(len(sparser), 5)) else sparser
    one, other = Series.of(ours), Series.of(theirs)
    return [(step, one.at(step), other.at(step)) for step in sorted(steps)]


def _parting(errors: list[float]) -> int | None:
    """The start of the last stretch that stays on one side of the reference, by more than 1% and than the noise."""
    # A narrow window places a sharp parting, and a wide one sees an offset that is smaller than the noise.
    narrow, wide = (_parting_in(errors, max(3, len(errors) // share)) for share in (50, 6))
    if wide is None or (narrow is not None and narrow <= wide + len(errors) // 6):
        return narrow
    return wide


def _parting_in(errors: list[float], window: int) -> int | None:
    side = math.copysign(1, median(errors[-window:]))
    early = [error for error in errors[: max(5, len(errors) // 4)] if math.isfinite(error)]
    bar = max(0.01, min(0.5, 3 * jitter(early) / math.sqrt(window)))
    start = len(errors)
    while start > 0 and median(side * error for error in errors[max(0, start - window) : start]) > bar:
        start -= 1
    if start == len(errors):
        return None
    return next(index for index in range(max(0, start - window // 2), len(errors)) if side * errors[index] > bar)
