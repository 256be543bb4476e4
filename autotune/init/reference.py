"""The `reference` section of a first target file, worked out from the reference's logs."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.configs.tree import scalar
from autotune.core.curve import Points
from autotune.core.errors import BadInputError
from autotune.logs import files as log_files
from autotune.logs import main_metric, named_mode, shown_mode
from autotune.target.located_yaml import suggest

_LEAST_SHARE = 0.005  # Seeds move a converged ImageNet run by about this share of its score.
_PHASE = re.compile(r"val|valid|validation|eval|test|dev")


@dataclass(frozen=True)
class ReferenceDraft:
    """What a trial will have to reach. It begins as the user's options, and what stays unknown is left blank."""

    logs: Sequence[Path] = ()
    metric: str | None = None
    mode: str | None = None
    values: tuple[float, ...] = ()
    take: str = "last"
    tolerance: object = None
    config: Path | None = None
    devices: int | None = None
    why_tolerance: str = "how much worse still counts"
    notes: tuple[str, ...] = ()
    questions: tuple[str, ...] = ()  # what the user must settle before a study can start

    def asking(self, *lines: str) -> ReferenceDraft:
        return replace(self, questions=(*self.questions, *lines))

    def score(self, points: Points) -> float:
        finite = [value for _, value in points if math.isfinite(value)] or [math.nan]
        return points[-1][1] if self.take != "best" else max(finite) if self.mode == "max" else min(finite)


def completed(given: ReferenceDraft) -> ReferenceDraft:
    if not all(map(math.isfinite, given.values)):
        raise BadInputError("--value: give a finite number.")
    try:
        surveys = [log_files.survey(log, metric=given.metric) for log in given.logs]
    except BadInputError as error:
        if "trial:" not in str(error):  # Only an error that advises patterns can be answered in the target file.
            raise
        ask = "Fill in trial.log: patterns for the step, the loss and the metric."
        return replace(completed(replace(given, logs=())), logs=given.logs).asking(ask, *str(error).splitlines())
    names, notes = (list(surveys[0].metrics), surveys[0].notes) if surveys else ([], ())
    draft = replace(given, notes=notes, tolerance=scalar(given.tolerance or ""))
    if given.take == "curve" or (surveys and not (names or given.metric or given.values)):
        tolerance, why = "2%" if draft.tolerance is None else draft.tolerance, "mean error against the reference's loss"
        return replace(draft, take="curve", tolerance=tolerance, why_tolerance=why)
    metric = given.metric or main_metric(names)
    runs = [survey.metrics.get(metric or "") or survey.curve.metric for survey in surveys]
    trends = (shown_mode(metric or "", [value for _, value in points]) for points in runs)
    mode = given.mode or next(filter(None, trends), None) or named_mode(metric or "")
    for log, points in zip(given.logs, runs, strict=True):
        if not given.values and not (points and math.isfinite(points[-1][1])):
            fix = suggest(metric, [name for name in names if name != metric]) or "Give its result with --value."
            raise BadInputError(f"{log} ends with no finite '{metric}'. {fix}")
    if given.take == "best" and runs and not mode:
        raise BadInputError(f"neither its name nor its trend shows whether '{metric}' should rise. Give --mode.")
    draft = replace(draft, metric=metric, mode=mode)
    draft = replace(draft, values=given.values or tuple(map(draft.score, runs)))
    draft = _with_tolerance(draft, runs) if draft.tolerance is None else draft
    if blanks := [key for key, known in (("metric", metric), ("mode", mode), ("value", draft.values)) if not known]:
        draft = draft.asking(f"Fill in reference.{' and reference.'.join(blanks)}.")
    return _asking_which_series(draft, given, surveys[0]) if surveys and metric and runs[0] else draft


def _asking_which_series(draft: ReferenceDraft, given: ReferenceDraft, survey: log_files.Survey) -> ReferenceDraft:
    """Leaves the goal blank if another series could be the metric, and ends at another value."""
    metric, tolerance = draft.metric or "", str(draft.tolerance)
    curve = log_files.survey(given.logs[0], metric=metric).curve
    goal, amount = draft.score(curve.metric or ((0, math.nan),)), scalar(tolerance.rstrip("%"))
    margin = amount * (abs(goal) / 100 if "%" in tolerance else 1) if isinstance(amount, int | float) else math.inf

    def disagrees(points: Points) -> bool:
        return bool(points) and abs(draft.score(points) - goal) > margin

    def is_peer(name: str) -> bool:
        """True for the same measure on another test set, but not for a test score beside a validation score."""
        ours, its = ([w for w in re.split(r"[\W_]+", n.lower()) if not _PHASE.fullmatch(w)] for n in (metric, name))
        return ours != its and ours[-1:] == its[-1:] and main_metric([name, metric]) == name

    if rivals := [rival for rival in curve.rivals[1:] if not rival.is_outranked and disagrees(rival.points)]:
        ask = f"Several series are '{metric}', and they disagree. Give the pattern of yours as trial.log.metric:"
        lines = (f"  {each.line}" + f"   '{each.pattern}'" * bool(each.pattern) for each in (curve.rivals[0], *rivals))
        return replace(draft, values=given.values).asking(ask, *lines)
    peers = [name for name, points in survey.metrics.items() if is_peer(name) and disagrees(points)]
    ask = f"{' and '.join([metric, *peers])} could each be the metric, and they disagree. Fill in reference.metric."
    return replace(draft, metric=None, values=given.values).asking(ask) if peers and not given.metric else draft


def _with_tolerance(draft: ReferenceDraft, runs: Sequence[Points]) -> ReferenceDraft:
    """A tolerance inside the noise between seeds can never be confirmed, so the widest sign of that noise is taken."""
    if draft.values and not any(draft.values):
        raise BadInputError("the reference's value is 0, so it has no share. Give --tolerance in its units.")
    size = abs(statistics.fmean(draft.values or [0]))
    moves = [abs(points[-1][1] - points[-2][1]) for points in runs if len(points) > 1]
    unsettled = min(max(filter(math.isfinite, moves), default=0), size) / 4
    spread = 3 * statistics.stdev(draft.values) if len(draft.values) > 1 else 0
    if max(unsettled, spread) <= _LEAST_SHARE * size:
        return replace(draft, tolerance=f"{_LEAST_SHARE:.1%}", why_tolerance="a guess: set it to how much seeds differ")
    by_move = "a wide guess, as the reference had not settled: narrow it if seeds differ less"
    why = "three standard deviations of the reference's runs" if spread >= unsettled else by_move
    return replace(draft, tolerance=scalar(f"{max(unsettled, spread):.2g}"), why_tolerance=why)
