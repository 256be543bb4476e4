"""The `reference` section of a first target file, worked out from the reference's logs."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune import divergence
from autotune.configs.tree import scalar
from autotune.core.curve import Points
from autotune.core.errors import BadInputError
from autotune.init.options import InitOptions
from autotune.logs import files as log_files
from autotune.target.located_yaml import suggest

LEAST_SHARE = 0.005  # of the value: about what seeds move a converged ImageNet run
CURVE_TOLERANCE = "2%"

_ADVISES_PATTERNS = "trial:"  # advice to edit the target file is of use only once there is one


@dataclass(frozen=True)
class ReferenceDraft:
    """What a trial will have to reach. `None` is left for the user to fill in."""

    metric: str | None
    mode: str
    take: str
    values: tuple[float, ...]
    tolerance: object
    why_tolerance: str
    log_format: str | None = None
    unread: str = ""  # why the logs need patterns, and which
    notes: tuple[str, ...] = ()

    @property
    def blanks(self) -> list[str]:
        missing = [key for key, given in (("metric", self.metric), ("value", self.values)) if not given]
        return [] if self.take == "curve" else missing

    def filled_in(self) -> ReferenceDraft:
        """With stand-ins, so that the rest of the file can be checked."""
        if not (self.blanks or self.unread):
            return self
        return replace(self, metric=self.metric or "metric", values=self.values or (1,), take="last")


def draft_reference(options: InitOptions) -> ReferenceDraft:
    if not all(map(math.isfinite, options.values)):
        raise BadInputError("--value: give a finite number.")
    try:
        surveys = [log_files.survey(log, metric=options.metric) for log in options.logs]
    except BadInputError as error:
        if _ADVISES_PATTERNS not in str(error):
            raise
        return replace(draft_reference(replace(options, logs=())), unread=str(error))
    names = list(surveys[0].metrics) if surveys else []
    log_format = surveys[0].format if surveys else None
    notes = surveys[0].notes if surveys else ()
    given = None if options.tolerance is None else scalar(options.tolerance)
    if options.take == "curve" or (surveys and not (names or options.metric or options.values)):
        tolerance, why = CURVE_TOLERANCE if given is None else given, "mean error against the reference's loss"
        return ReferenceDraft("loss", "min", "curve", (), tolerance, why, log_format, notes=notes)
    metric = options.metric or log_files.main_metric(names)
    mode = options.mode or divergence.mode_of(metric or "") or "max"
    runs = [survey.metrics.get(metric or "") or survey.curve.metric for survey in surveys]
    values = tuple(options.values)
    if not values:
        for log, points in zip(options.logs, runs, strict=True):
            if not points or not math.isfinite(points[-1][1]):
                fix = suggest(metric, [name for name in names if name != metric]) or "Give its result with --value."
                raise BadInputError(f"{log} ends with no finite '{metric}'. {fix}")
        best = max if mode == "max" else min
        values = tuple(
            best(value for _, value in points if math.isfinite(value)) if options.take == "best" else points[-1][1]
            for points in runs
        )
    if given is None and values and not any(values):
        raise BadInputError(
            "the reference's value is 0, of which no share can be taken. Give --tolerance in its units."
        )
    tolerance, why = _tolerance(values, runs) if given is None else (given, "how much worse still counts")
    return ReferenceDraft(metric, mode, options.take, values, tolerance, why, log_format, notes=notes)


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
