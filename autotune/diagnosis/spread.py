"""Several runs of one config: how much they differ by chance, and whether the reference lies beyond that."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from autotune import scoring
from autotune.core.curve import Curve, Points
from autotune.core.reference import Reference
from autotune.diagnosis.context import Context
from autotune.divergence.stats import mean
from autotune.logs.files import Survey

DEVIATIONS = 2  # a gap of more standard deviations than this is not noise
_SAME_LENGTH = 0.9
_FINAL_LOSS = "the final loss"


@dataclass(frozen=True)
class RunResult:
    format: str | None
    measure: str
    result: float
    last_step: int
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
    points = survey.points_of(metric)
    if metric and points:
        result = scoring.score(Curve(metric=points), reference) if reference else points[-1][1]
        measure = metric
    else:
        points, measure, result = survey.curve.loss, _FINAL_LOSS, _final_loss(survey.curve.loss)
    if result is None or not math.isfinite(result):
        return None
    return RunResult(survey.format, measure, result, points[-1][0], points)


def spread_of(runs: Sequence[RunResult], reference: Reference | None) -> Spread | None:
    """The spread of the last run and of those with its format, its measure and about its length."""
    alike = [run for run in runs if _are_alike(run, runs[-1])]
    if len(alike) < 2:
        return None
    last, results = alike[-1], [run.result for run in alike]
    theirs = _results_of(reference, last) if reference else []
    deviation = _pooled_deviation([results, theirs])
    earlier = dict(alike[-2].points)
    differences = [abs(value - earlier[step]) for step, value in last.points if step in earlier]
    gap = mean(results) - mean(theirs) if theirs else None
    return Spread(
        last.measure,
        len(results),
        mean(results),
        min(results),
        max(results),
        deviation,
        max(filter(math.isfinite, differences), default=None),
        gap,
        None if gap is None else abs(gap) > DEVIATIONS * deviation,
    )


def _are_alike(one: RunResult, other: RunResult) -> bool:
    shorter, longer = sorted((one.last_step, other.last_step))
    return (one.format, one.measure) == (other.format, other.measure) and shorter >= _SAME_LENGTH * longer


def _results_of(reference: Reference, like: RunResult) -> list[float]:
    if like.measure != _FINAL_LOSS:
        return list(reference.values)
    so_far = [tuple(point for point in curve.loss if point[0] <= like.last_step) for curve in reference.curves]
    return [loss for points in so_far if (loss := _final_loss(points)) is not None and math.isfinite(loss)]


def _final_loss(points: Points) -> float | None:
    """The mean of the last tenth, as one batch's loss is noisy."""
    last = points[-max(1, len(points) // 10) :]
    return mean([value for _, value in last]) if last else None


def _pooled_deviation(groups: list[list[float]]) -> float:
    centred = [(group, mean(group)) for group in groups if group]
    distances = [value - centre for group, centre in centred for value in group]
    return math.hypot(*distances) / math.sqrt(len(distances) - len(centred))
