"""The `reference` section of a first target file, worked out from the reference's logs."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune.configs.tree import scalar
from autotune.core.curve import Points
from autotune.core.errors import BadInputError
from autotune.init.options import InitOptions
from autotune.logs import files as log_files
from autotune.logs import main_metric, named_mode, shown_mode
from autotune.target.located_yaml import suggest

_LEAST_SHARE = 0.005  # Seeds move a converged ImageNet run by about this share of its score.
_PHASE = re.compile(r"val|valid|validation|eval|test|dev")


@dataclass(frozen=True)
class ReferenceDraft:
    """What a trial will have to reach. `None` is left for the user to fill in."""

    metric: str | None
    mode: str | None
    take: str
    values: tuple[float, ...]
    tolerance: object
    why_tolerance: str
    notes: tuple[str, ...] = ()
    questions: tuple[str, ...] = ()  # what the user must settle before a study can start


def draft_reference(options: InitOptions) -> ReferenceDraft:
    if not all(map(math.isfinite, options.values)):
        raise BadInputError("--value: give a finite number.")
    try:
        surveys = [log_files.survey(log, metric=options.metric) for log in options.logs]
    except BadInputError as error:
        if "trial:" not in str(error):  # Only an error that advises patterns can be answered in the target file.
            raise
        draft = draft_reference(replace(options, logs=()))
        ask = "Fill in trial.log: patterns for the step, the loss and the metric."
        return replace(draft, questions=(*draft.questions, ask, *str(error).splitlines()))
    names, notes = (list(surveys[0].metrics), surveys[0].notes) if surveys else ([], ())
    given = None if options.tolerance is None else scalar(options.tolerance)
    if options.take == "curve" or (surveys and not (names or options.metric or options.values)):
        why = "mean error against the reference's loss"
        return ReferenceDraft("loss", "min", "curve", (), "2%" if given is None else given, why, notes)
    metric = options.metric or main_metric(names)
    runs = [survey.metrics.get(metric or "") or survey.curve.metric for survey in surveys]
    trends = (shown_mode(metric or "", [value for _, value in points]) for points in runs)
    mode = options.mode or next(filter(None, trends), None) or named_mode(metric or "")
    for log, points in zip(options.logs, runs, strict=True):
        if not options.values and not (points and math.isfinite(points[-1][1])):
            fix = suggest(metric, [name for name in names if name != metric]) or "Give its result with --value."
            raise BadInputError(f"{log} ends with no finite '{metric}'. {fix}")
    if options.take == "best" and runs and not mode:
        raise BadInputError(f"neither its name nor its trend shows whether '{metric}' should rise. Give --mode.")
    values = tuple(options.values) or tuple(_score(points, options.take, mode) for points in runs)
    if given is None and values and not any(values):
        raise BadInputError("the reference's value is 0, so it has no share. Give --tolerance in its units.")
    tolerance, why = _tolerance(values, runs) if given is None else (given, "how much worse still counts")
    draft = ReferenceDraft(metric, mode, options.take, values, tolerance, why, notes)
    if blanks := [key for key, known in (("metric", metric), ("mode", mode), ("value", values)) if not known]:
        draft = replace(draft, questions=(f"Fill in reference.{' and reference.'.join(blanks)}.",))
    return _asking_which_series(draft, options, surveys[0]) if surveys and metric and runs[0] else draft


def _score(points: Points, take: str, mode: str | None) -> float:
    finite = [value for _, value in points if math.isfinite(value)] or [math.nan]
    return points[-1][1] if take != "best" else max(finite) if mode == "max" else min(finite)


def _asking_which_series(draft: ReferenceDraft, options: InitOptions, survey: log_files.Survey) -> ReferenceDraft:
    """Where another series could be the metric and ends elsewhere, the goal is left blank."""
    metric, tolerance = draft.metric or "", str(draft.tolerance)
    curve = log_files.survey(options.logs[0], metric=metric).curve
    goal, amount = _score(curve.metric or ((0, math.nan),), draft.take, draft.mode), scalar(tolerance.rstrip("%"))
    margin = amount * (abs(goal) / 100 if "%" in tolerance else 1) if isinstance(amount, int | float) else math.inf

    def disagrees(points: Points) -> bool:
        return bool(points) and abs(_score(points, draft.take, draft.mode) - goal) > margin

    def is_peer(name: str) -> bool:
        """It is the same measure, as on another test set. A test score beside a validation score is no peer."""
        ours, its = ([w for w in re.split(r"[\W_]+", n.lower()) if not _PHASE.fullmatch(w)] for n in (metric, name))
        return ours != its and ours[-1:] == its[-1:] and main_metric([name, metric]) == name

    if rivals := [rival for rival in curve.rivals[1:] if not rival.is_outranked and disagrees(rival.points)]:
        ask = f"Several series are '{metric}', and they disagree. Give the pattern of yours as trial.log.metric:"
        lines = (
            f"  {rival.line}" + f"   '{rival.pattern}'" * bool(rival.pattern) for rival in (curve.rivals[0], *rivals)
        )
        return replace(draft, values=tuple(options.values), questions=(*draft.questions, ask, *lines))
    peers = [name for name, points in survey.metrics.items() if is_peer(name) and disagrees(points)]
    if peers and not options.metric:
        ask = f"{' and '.join([metric, *peers])} could each be the metric, and they disagree. Fill in reference.metric."
        return replace(draft, metric=None, values=tuple(options.values), questions=(*draft.questions, ask))
    return draft


def _tolerance(values: Sequence[float], runs: Sequence[Points]) -> tuple[object, str]:
    """A tolerance inside the noise between seeds can never be confirmed, so take the widest sign of that noise."""
    size = abs(statistics.fmean(values)) if values else 0
    moves = [abs(points[-1][1] - points[-2][1]) for points in runs if len(points) > 1]
    unsettled = min(max(filter(math.isfinite, moves), default=0), size) / 4
    spread = 3 * statistics.stdev(values) if len(values) > 1 else 0
    if max(unsettled, spread) <= _LEAST_SHARE * size:
        return f"{_LEAST_SHARE:.1%}", "a guess: set it to how much seeds differ"
    if spread >= unsettled:
        return scalar(f"{spread:.2g}"), "three standard deviations of the reference's runs"
    return scalar(f"{unsettled:.2g}"), "a wide guess, as the reference had not settled: narrow it if seeds differ less"
