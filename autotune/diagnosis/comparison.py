"""One run beside the reference: how far apart their losses are, and their results."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from autotune import divergence
from autotune.core.curve import Curve, Points
from autotune.diagnosis.context import Context
from autotune.diagnosis.raw_loss import RawLoss, at_shared_steps

# The usual acceptance limits for a port to Ascend, as shares of the reference's loss.
FIRST_STEP_LIMIT = 0.005
MEAN_LIMIT = 0.01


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


def compare(curve: Curve, raw_loss: RawLoss, context: Context) -> ReferenceComparison | None:
    reference = context.reference
    if reference is None:
        return None
    pairs = [(curve, theirs) for theirs in reference.curves]
    for index, their_loss in enumerate(context.raw_losses):
        pairs[index] = at_shared_steps(curve, raw_loss, reference.curves[index], their_loss)
    errors = filter(None, (divergence.loss_error(*pair) for pair in pairs))
    error = min(errors, key=lambda error: error.mean, default=None)  # the closest is the one on the same seed
    value = divergence.score(curve, reference) if context.metric else None
    return ReferenceComparison(
        first_error=error.first if error else None,
        mean_error=error.mean if error else None,
        within_limits=error.first <= FIRST_STEP_LIMIT and error.mean <= MEAN_LIMIT if error else None,
        parts_at=error.parts_at if error else None,
        metric="mean loss error" if reference.take == "curve" else context.metric,
        value=value,
        reference_value=reference.value if context.metric else None,
        within_tolerance=reference.is_met_by(value) if context.is_stated and value is not None else None,
        noise=_noise(curve.metric, reference.curves[0].metric) if len(reference.curves) == 1 else None,
    )


def _noise(ours: Points, theirs: Points) -> float | None:
    at = dict(theirs)
    gaps = [value - at[step] for step, value in ours if step in at]
    crossings = [index for index, (one, other) in enumerate(pairwise(gaps), 1) if one * other < 0]
    if len(crossings) < 2 or crossings[-1] < 2 * len(gaps) / 3 or not all(map(math.isfinite, gaps)):
        return None
    before = [abs(gap) for gap in gaps[: crossings[-1] + 1]]
    return max(before) if abs(gaps[-1]) <= 3 * median(before) else None
