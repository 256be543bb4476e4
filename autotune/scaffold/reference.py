"""The `reference` section of a first target file, worked out from the reference's logs."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune import divergence, sources
from autotune.configs.tree import scalar
from autotune.scaffold.wishes import Wishes
from autotune.target.source import suggest
from autotune.values.curve import Points
from autotune.values.errors import BadInputError

LEAST_SHARE = 0.005  # of the value: about what seeds move a converged ImageNet run
CURVE_TOLERANCE = "2%"

_ADVISES_PATTERNS = "trial:"  # advice to edit the target file is of use only once there is one
_HEADLINE_METRICS = (r"top.?1(?!\d)|@1(?!\d)", r"hmean|f.?score|f1", r"acc|map|iou|ssim|psnr|bleu|rouge", r"loss|ppl")


@dataclass(frozen=True)
class Bar:
    """What a trial will have to reach. `None` is left for the user to fill in."""

    metric: str | None
    mode: str
    take: str
    values: tuple[float, ...]
    tolerance: object
    why_tolerance: str
    log_format: str | None = None
    unread: str = ""  # why the logs need patterns, and which


def find_bar(wishes: Wishes) -> Bar:
    if not all(map(math.isfinite, wishes.values)):
        raise BadInputError("--value: give a finite number.")
    try:
        surveys = [sources.survey(log, metric=wishes.metric) for log in wishes.logs]
    except BadInputError as error:
        if _ADVISES_PATTERNS not in str(error):
            raise
        return replace(find_bar(replace(wishes, logs=())), unread=str(error))
    names = list(surveys[0].metrics) if surveys else []
    log_format = surveys[0].format if surveys else None
    given = None if wishes.tolerance is None else scalar(wishes.tolerance)
    if wishes.take == "curve" or (surveys and not (names or wishes.metric or wishes.values)):
        why = "mean error against the reference's loss"
        return Bar("loss", "min", "curve", (), CURVE_TOLERANCE if given is None else given, why, log_format)
    metric = wishes.metric or _headline(names)
    mode = wishes.mode or divergence.mode_of(metric or "") or "max"
    runs = [survey.metrics.get(metric or "") or survey.curve.metric for survey in surveys]
    values = tuple(wishes.values)
    if not values:
        for log, points in zip(wishes.logs, runs, strict=True):
            if not points or not math.isfinite(points[-1][1]):
                fix = suggest(metric, [name for name in names if name != metric]) or "Give its result with --value."
                raise BadInputError(f"{log} ends with no finite '{metric}'. {fix}")
        best = max if mode == "max" else min
        values = tuple(
            best(value for _, value in points if math.isfinite(value)) if wishes.take == "best" else points[-1][1]
            for points in runs
        )
    tolerance, why = _tolerance(values, runs) if given is None else (given, "how much worse still counts")
    return Bar(metric, mode, wishes.take, values, tolerance, why, log_format)


def _headline(names: Sequence[str]) -> str | None:
    likely = (name for pattern in _HEADLINE_METRICS for name in names if re.search(pattern, name, re.IGNORECASE))
    return next(likely, next(iter(names), None))


def _tolerance(values: Sequence[float], runs: Sequence[Points]) -> tuple[object, str]:
    """A tolerance inside the noise between seeds can never be confirmed, so take the widest sign of that noise."""
    size = abs(statistics.fmean(values)) if values else 0
    moves = [abs(points[-1][1] - points[-2][1]) for points in runs if len(points) > 1]
    unsettled = min(max(filter(math.isfinite, moves), default=0), size) / 4
    spread = 3 * statistics.stdev(values) if len(values) > 1 else 0
    if max(unsettled, spread) <= LEAST_SHARE * size:
        return f"{LEAST_SHARE:.1%}", "a guess: set it to how much seeds differ"
    if spread >= unsettled:
        return scalar(f"{spread:.2g}"), "three standard deviations of the reference's runs"
    return scalar(f"{unsettled:.2g}"), "a wide guess, as the reference had not settled: narrow it if seeds differ less"
