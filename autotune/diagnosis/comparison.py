"""A run beside the reference, and beside other runs of its config: how far apart they are, and if it is chance."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import median

from autotune import divergence, scoring
from autotune.core.curve import MOST_POINTS, Curve, Points
from autotune.core.reference import Reference
from autotune.diagnosis.context import Context, RawLoss
from autotune.divergence.stats import CLEAR, mean
from autotune.logs.files import Survey

# The usual acceptance limits for a port to Ascend, as shares of the reference's loss.
FIRST_STEP_LIMIT = 0.005
MEAN_LIMIT = 0.01
# The most by which another seed and data order move a smoothed curve: throughout, late in a run, and on average.
_SEEDS_OFFSET, _SEEDS_PART, _SEEDS_DIFFER = 0.03, 0.15, 0.25
_ENOUGH_SHARED = 20  # steps
DEVIATIONS = 2  # a gap of more standard deviations than this is not noise
_SAME_LENGTH = 0.9
_FINAL_LOSS = "the final loss"


@dataclass(frozen=True)
class ReferenceComparison:
    """The loss errors are shares of the reference's loss, and None where the logs have no steps in common."""

    first_error: float | None = None
    mean_error: float | None = None
    within_limits: bool | None = None
    parts_at: int | None = None
    metric: str | None = None
    value: float | None = None
    reference_value: float | None = None
    within_tolerance: bool | None = None  # only a target file states one
    noise: float | None = None  # the most by which the metrics differ, if they keep crossing and end within that
    loss_gap: float | None = None  # between the smoothed losses, if more than noise explains; above 0 if ours is higher
    norm_ratio: float | None = None  # of the gradient norms, likewise
    is_as_good: bool = False  # The run is whole, and its last score matches or beats the reference's.
    falls_short: bool = False


def compare(curve: Curve, raw_loss: RawLoss, context: Context) -> ReferenceComparison | None:
    reference = context.reference
    if reference is None:
        return None
    pairs = [(curve, theirs) for theirs in reference.curves]
    for index, their_loss in enumerate(context.raw_losses):
        pairs[index] = _at_shared_steps(curve, raw_loss, reference.curves[index], their_loss)
    value = scoring.score(curve, reference) if context.metric else None
    # A score that agrees speaks for the run, so the loss of another seed then needs clearer evidence against it.
    agrees = reference.take != "curve" and reference.is_met_by(value)
    errors = filter(None, (divergence.loss_error(*pair, noise=CLEAR if agrees else 3) for pair in pairs))
    error = min(errors, key=lambda error: error.mean, default=None)  # The closest is the one on the same seed.
    noise = _noise(curve.metric, reference.curves[0].metric) if len(reference.curves) == 1 else None
    longest = max((other.last_step for other in reference.curves), default=0)
    is_whole = scoring.is_whole(curve, curve.steps or context.steps or longest)
    has_ended_well = is_whole and reference.take == "last" and curve.ends_with_evaluation
    has_ended_well &= all(math.isfinite(loss) for _, loss in curve.loss[-1:])
    # Where no tolerance is stated, only a wide gap at the end of a run as long as the reference's counts.
    can_fall_short = value is not None and (context.is_stated or (curve.last_step >= longest and noise is None))
    return ReferenceComparison(
        first_error=error.first if error else None,
        mean_error=error.mean if error else None,
        within_limits=error.first <= FIRST_STEP_LIMIT and error.mean <= MEAN_LIMIT if error else None,
        parts_at=error.parts_at if error else None,
        metric="mean loss error" if reference.take == "curve" else context.metric,
        value=value,
        reference_value=reference.value if context.metric else None,
        within_tolerance=reference.is_met_by(value) if context.is_stated and value is not None else None,
        noise=noise,
        loss_gap=_loss_gap(error) if error else None,
        norm_ratio=_norm_ratio(curve, reference.curves, shares_batches=bool(error and error.shares_batches)),
        is_as_good=has_ended_well and reference.shortfall(value) <= reference.tolerance * context.is_stated,
        falls_short=can_fall_short and not reference.is_met_by(value),
    )


def _loss_gap(error: divergence.LossError) -> float | None:
    late, whole = error.gaps[-1], mean([abs(gap) for gap in error.gaps])
    has_parted = error.parts_at is not None and abs(late) > (MEAN_LIMIT if error.shares_batches else _SEEDS_PART)
    is_offset = min(gap * late for gap in error.gaps) > 0 and whole > _SEEDS_OFFSET
    if has_parted or is_offset:
        return late
    return math.copysign(whole, sum(error.gaps)) if whole > _SEEDS_DIFFER else None


def _norm_ratio(curve: Curve, references: tuple[Curve, ...], *, shares_batches: bool) -> float | None:
    """The ratio of the gradient norm to the nearest reference run's, if it is clearly apart from them all."""
    ours = replace(curve, loss=tuple(point for point in curve.grad_norm if math.isfinite(point[1])))
    errors = (divergence.loss_error(ours, replace(theirs, loss=theirs.grad_norm)) for theirs in references)
    gap = min((median(error.gaps) for error in errors if error), key=abs, default=0.0)
    return 1 + gap if abs(gap) > (0.1 if shares_batches else 2 * _SEEDS_DIFFER if gap > 0 else 1 / 3) else None


def _at_shared_steps(ours: Curve, our_loss: RawLoss, theirs: Curve, their_loss: RawLoss) -> tuple[Curve, Curve]:
    """Both curves with the printed values at steps that both logged, where that is better than their means."""
    is_stretched = ours.steps and theirs.steps and ours.steps != theirs.steps
    if is_stretched or max(len(our_loss.steps), len(their_loss.steps)) <= MOST_POINTS:
        return ours, theirs
    import numpy

    steps, *places = numpy.intersect1d(our_loss.steps, their_loss.steps, assume_unique=True, return_indices=True)
    if len(steps) < _ENOUGH_SHARED:
        return ours, theirs
    stride = len(steps) // MOST_POINTS + 1
    one, other = (
        replace(curve, loss=tuple((int(loss.steps[i]), loss.values[i]) for i in indices[::stride]))
        for curve, loss, indices in zip((ours, theirs), (our_loss, their_loss), places, strict=True)
    )
    return one, other


def _noise(ours: Points, theirs: Points) -> float | None:
    at = dict(theirs)
    gaps = [value - at[step] for step, value in ours if step in at]
    crossings = [index for index, (one, other) in enumerate(pairwise(gaps), 1) if one * other < 0]
    if len(crossings) < 2 or crossings[-1] < 2 * len(gaps) / 3 or not all(map(math.isfinite, gaps)):
        return None
    before = [abs(gap) for gap in gaps[: crossings[-1] + 1]]
    return max(before) if abs(gaps[-1]) <= 3 * median(before) else None


@dataclass(frozen=True)
class RunResult:
    format: str | None
    measure: str
    result: float
    points: Points


@dataclass(frozen=True)
class Spread:
    measure: str
    runs: int
    mean: float
    low: float
    high: float
    deviation: float
    widest: float | None  # the most by which the last two runs differ at one step
    gap: float | None = None  # the runs' mean less the reference's
    exceeds_spread: bool | None = None


def run_of(survey: Survey, context: Context) -> RunResult | None:
    """A run's result: the reference's metric, else its own main one, else its final loss."""
    reference = context.reference
    metric = context.metric if reference else survey.main_metric
    if metric and (points := survey.curve_of(metric).metric):
        result = scoring.score(Curve(metric=points), reference) if reference else points[-1][1]
    else:
        metric, points, result = _FINAL_LOSS, survey.curve.loss, _final_loss(survey.curve.loss)
    return RunResult(survey.format, metric, result, points) if result is not None and math.isfinite(result) else None


def spread_of(runs: Sequence[RunResult], reference: Reference | None) -> Spread | None:
    """The spread of the last run and of those with its format, its measure and about its length."""
    alike = [run for run in runs if _are_alike(run, runs[-1])]
    if len(alike) < 2:
        return None
    last, ours = alike[-1], [run.result for run in alike]
    theirs = list(reference.values) if reference else []
    if reference and last.measure == _FINAL_LOSS:
        so_far = (tuple(point for point in curve.loss if point[0] <= last.points[-1][0]) for curve in reference.curves)
        theirs = list(filter(math.isfinite, map(_final_loss, so_far)))
    distances = [value - mean(group) for group in (ours, theirs) for value in group]
    deviation = math.hypot(*distances) / math.sqrt(len(distances) - (2 if theirs else 1))  # pooled over both groups
    earlier = dict(alike[-2].points)
    differences = [abs(value - earlier[step]) for step, value in last.points if step in earlier]
    widest, gap = max(filter(math.isfinite, differences), default=None), mean(ours) - mean(theirs) if theirs else None
    is_real = None if gap is None else abs(gap) > DEVIATIONS * deviation
    return Spread(last.measure, len(ours), mean(ours), min(ours), max(ours), deviation, widest, gap, is_real)


def _are_alike(one: RunResult, other: RunResult) -> bool:
    shorter, longer = sorted((one.points[-1][0], other.points[-1][0]))
    return (one.format, one.measure) == (other.format, other.measure) and shorter >= _SAME_LENGTH * longer


def _final_loss(points: Points) -> float:
    return mean(ending(points) or [math.nan])


def ending(points: Points) -> list[float]:
    """The values of the last tenth, since a single one is noisy."""
    return [value for _, value in points[-max(1, len(points) // 10) :]]
