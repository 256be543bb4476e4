"""The runs that the user already has: the reference, and those under `tried`."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from autotune import divergence, scoring
from autotune.configs.tree import Steps
from autotune.core.curve import Curve, is_measured
from autotune.core.errors import BadInputError
from autotune.core.events import LogPatterns
from autotune.core.findings import NON_FINITE, Finding
from autotune.core.reference import EARLY_STOP, FINAL_EVALUATION, Reference
from autotune.core.trial import Cost, Ending, Outcome
from autotune.logs import files as log_files
from autotune.target.located_yaml import LocatedYaml, suggest
from autotune.target.schema import ReferenceSection, TargetSection, TriedSection

_WIDEST_PLAIN_TOLERANCE = 0.25  # A wider tolerance is probably in a metric's units, and would pass any loss.
_FEWEST_IN_A_WINDOW = 4
_LOG = ("reference", "log")

Curves = tuple[Curve, ...]


@dataclass(frozen=True)
class LogSpec:
    """All that it takes to judge a log."""

    reference: Reference
    patterns: LogPatterns
    log_format: str | None
    steps: int | None


def read_reference(source: LocatedYaml, file: TargetSection) -> LogSpec:
    section, log_format = file.reference, None if file.trial.stack == "kit" else file.trial.stack
    patterns = LogPatterns(**file.trial.log.model_dump(exclude={"files"}))
    curves = tuple(_read_log(source, _LOG, log, section, patterns, section.metric) for log in section.log)
    if section.take == "curve":
        reference = _by_curve(source, section, curves)
    else:
        reference = _by_metric(source, section, curves, bool(patterns.metric))
        ends_without = any(scoring.lacks_final_evaluation(c) and scoring.is_whole(c, c.steps) for c in curves)
        # A run that stopped by design ends once its metric no longer improves. A log that was cut off seldom does.
        short = (curve for curve in curves if not scoring.is_whole(curve, curve.steps) and curve.ends_with_evaluation)
        ends_early = any(not scoring.was_improving(curve, reference) for curve in short)
        reference = replace(
            reference,
            needs_final_evaluation=not (ends_without or FINAL_EVALUATION in file.accept),
            may_stop_early=ends_early or EARLY_STOP in file.accept,
        )
    if patterns.loss and curves and not any(curve.loss for curve in curves):
        source.note(("trial", "log", "loss"), "matches no line of reference.log. Check that it matches your trainer's.")
    return LogSpec(reference, patterns, log_format, file.trial.steps)


def _read_log(
    source: LocatedYaml, at: Steps, log: str, section: ReferenceSection, patterns: LogPatterns, metric: str | None
) -> Curve:
    path = source.existing(at, log)
    columns = section.columns.model_dump(exclude_none=True) if section.columns else None
    try:
        curve = log_files.read_curve(path, metric=metric, patterns=patterns, columns=columns)
    except BadInputError as error:
        raise source.error(at, str(error)) from None
    if not curve.loss and not curve.metric:
        raise source.error(at, f"found no loss and no metric in {path}. Give its patterns under trial.log.")
    return curve


def _by_curve(source: LocatedYaml, section: ReferenceSection, curves: Curves) -> Reference:
    if not curves or not all(curve.loss for curve in curves):
        raise source.error(_LOG, "take: curve needs the reference's log, with its loss in it.")
    if curves[1:]:
        fix = "Keep the log of the run whose seed and data order the port repeats."
        raise source.error(_LOG, f"take: curve compares with one log, and there are {len(curves)}. {fix}")
    if not any(is_measured(value) for _, value in curves[0].loss):
        fix = "Check trial.log.loss or reference.columns, or give another log."
        raise source.error(_LOG, f"its loss is 0 or not finite throughout, so no error can be measured. {fix}")
    if any(section.value):
        source.note(("reference", "value"), "is not used, since take: curve scores the error against the log's loss.")
    if section.window:
        _check_window(source, section, section.window, curves[0])
    return Reference(section.metric or "loss", "min", (0.0,), _tolerance(section, 1.0), "curve", curves, section.window)


def _check_window(source: LocatedYaml, section: ReferenceSection, window: tuple[int, int], curve: Curve) -> None:
    if not isinstance(section.tolerance, str) and section.tolerance >= _WIDEST_PLAIN_TOLERANCE:
        fix = f"Write it as a percentage, such as 3%, or {100 * section.tolerance:g}% if you mean that much."
        raise source.error(("reference", "tolerance"), f"is a share of the loss under reference.window. {fix}")
    steps = [step for step, value in curve.loss if is_measured(value)]
    spacing = (steps[-1] - steps[0]) / max(1, len(steps) - 1)
    inside = sum(window[0] <= step <= window[1] for step in steps)
    if window[0] < steps[0] - spacing or window[1] > steps[-1] + spacing or inside < _FEWEST_IN_A_WINDOW:
        needed = f"needs {_FEWEST_IN_A_WINDOW} or more of the reference's losses, from end to end."
        logged = f"reference.log has one about every {spacing:.0f} steps from {steps[0]} to {steps[-1]}."
        raise source.error(("reference", "window"), f"{needed} {logged} Choose a window inside that.")


def _by_metric(source: LocatedYaml, section: ReferenceSection, curves: Curves, has_pattern: bool) -> Reference:
    if section.metric is None:
        raise source.error(("reference", "metric"), "is missing. Add the metric's name, as the log prints it.")
    if section.mode is None:
        raise source.error(("reference", "mode"), "is missing. Add max if higher is better, or min.")
    draft = Reference(section.metric, section.mode, (0.0,), 1.0, section.take, curves, needs_final_evaluation=False)
    scores = [scoring.score(curve, draft) for curve in curves]
    logged = [score for score in scores if score is not None and math.isfinite(score)]
    if not (section.value or scores):
        raise source.error(("reference", "value"), "is missing. Add what the reference reached, or reference.log.")
    for log, score in () if section.value else zip(section.log, scores, strict=True):
        if score not in logged:
            pattern = "mend trial.log.metric" if has_pattern else "a pattern as trial.log.metric"
            fix = _other_metric(source.locate(log), section.metric) or f"Add reference.value, or {pattern}."
            raise source.error(("reference", "metric"), f"{log} ends with no finite '{section.metric}'. {fix}")
    draft = replace(draft, values=tuple(section.value or logged))
    reference = replace(draft, tolerance=_tolerance(section, draft.value))
    if reference.tolerance == 0:
        raise source.error(("reference", "tolerance"), "a share of 0 is 0. Give it in the metric's units.")
    if logged and min(abs(reference.shortfall(score)) for score in logged) > reference.tolerance and section.value:
        found = f"the {section.take} {section.metric} in reference.log is {logged[0]:.6g}"
        fix = "Check its units, and reference.take."
        source.note(("reference", "value"), f"is {reference.value:.6g}, but {found}. {fix}")
    return reference


def _other_metric(log: Path, metric: str) -> str:
    try:
        return suggest(metric, [name for name in log_files.survey(log).metrics if name != metric])
    except BadInputError:
        return ""


def _tolerance(section: ReferenceSection, whole: float) -> float:
    written = section.tolerance
    return abs(whole) * float(written[:-1]) / 100 if isinstance(written, str) else float(written)


def tried_outcome(source: LocatedYaml, at: Steps, tried: TriedSection, file: TargetSection, spec: LogSpec) -> Outcome:
    """What a trial that printed this log would have come to. It cost the study nothing."""
    reference = spec.reference
    if tried.log is None and tried.value is None:
        raise source.error(at, "says nothing of how the run went. Add its log, or the value that it reached.")
    curve = Curve()
    if tried.log is not None:
        curve = _read_log(source, (*at, "log"), tried.log, file.reference, spec.patterns, reference.metric)
    steps = spec.steps or curve.steps
    replayed = divergence.replay(curve, reference, steps=steps, stop_if_behind=False)
    stopped, findings, score = replayed.stopped, replayed.findings, tried.value
    if score is None and scoring.is_whole(curve, steps or min((c.last_step for c in reference.curves), default=0)):
        score = scoring.score(curve, reference, steps)
    facts = Outcome(Ending.CUT_SHORT, findings=findings, cost=Cost(steps=curve.last_step), curve=curve)
    if stopped and not reference.is_met_by(score):
        return replace(facts, ending=Ending.DIVERGED)
    if score is not None and not math.isfinite(score):
        finding = Finding(NON_FINITE, curve.last_step, f"your run ended at {score}")
        return replace(facts, ending=Ending.DIVERGED, findings=(finding, *findings))
    return facts if score is None else replace(facts, ending=Ending.FINISHED, metric=score)
