"""What only the whole of a log shows: that a run came back from a stop, or that its score never got going."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import median

from autotune.core import findings
from autotune.core.curve import Points
from autotune.core.findings import Finding
from autotune.logs import named_mode

# Of the way to a perfect result. A dead model still learns its biases, which lowers its loss more than its error.
_SCORE_GAIN, _LOSS_GAIN = 0.25, 0.5
_NEAR_ZERO, _FEWEST_SCORES = 0.01, 5
_IN_THE_METRIC = {findings.FROZEN_METRIC, findings.METRIC_COLLAPSE}


def has_recovered(found: Sequence[Finding], loss: Points, metric: str | None, scores: Points) -> bool:
    """Whether the run ends with a sound loss, and clearly better than it ever was before its last finding."""
    faults = [finding for finding in found if finding.kind != findings.OVERFLOWS]
    kinds, step = {fault.kind for fault in faults}, max(fault.step for fault in faults)
    if findings.BEHIND_REFERENCE in kinds or not all(math.isfinite(value) and value for value in _ending(loss)):
        return False
    has_better_score = _ends_better(_errors(metric or "", scores), step, _SCORE_GAIN)
    return has_better_score or (_ends_better(loss, step, _LOSS_GAIN) and not kinds & _IN_THE_METRIC)


def never_scored(metric: str | None, scores: Points) -> Finding | None:
    """Finds a score that stayed near 0 and lost its gains. A slow start looks the same, so it stops no run."""
    values = [value for _, value in scores if math.isfinite(value)]
    if len(values) < _FEWEST_SCORES or named_mode(metric or "") != "max":
        return None
    if not 0 < max(values) < _NEAR_ZERO or max(values[-3:]) > max(values) / 2:
        return None
    evidence = f"{metric} has stayed near 0 for {len(values)} evaluations, at {max(values):.4g} at most."
    return Finding(findings.FROZEN_METRIC, scores[-1][0], evidence)


def _errors(metric: str, scores: Points) -> Points:
    """How far each score is from a perfect one, which is 0, 1 or 100."""
    mode = named_mode(metric)
    perfect = 0 if mode == "min" else 100 if any(score > 1 for _, score in scores) else 1
    return tuple((step, abs(perfect - score)) for step, score in scores) if mode else ()


def _ends_better(errors: Points, step: int, gain: float) -> bool:
    measured = [(at, value) for at, value in errors if math.isfinite(value) and value]  # a skipped step may print 0
    if not measured or not all(map(math.isfinite, _ending(errors))):
        return False
    best = min((value for at, value in measured if at <= step), default=measured[0][1])
    return best > 0 and median(_ending(errors)) <= (1 - gain) * best


def _ending(points: Points) -> list[float]:
    return [value for _, value in points[-max(1, len(points) // 10) :]]
