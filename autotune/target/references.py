"""The runs that the user already has: the reference, and those under `tried`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from autotune import divergence, sources
from autotune.configs.tree import Steps
from autotune.target.schema import ReferenceSection, TargetSection, TriedSection
from autotune.target.source import Source, suggest
from autotune.values.curve import Curve
from autotune.values.errors import BadInputError
from autotune.values.events import Event, LogPatterns, Loss, LossScale, Metric, Overflows
from autotune.values.findings import NON_FINITE, Finding
from autotune.values.reference import Reference
from autotune.values.trial import Cost, Ending, Outcome

_WHOLE_RUN = 0.9  # of the steps: a log's last line may fall an interval short of the end


@dataclass(frozen=True)
class Reading:
    """All that it takes to judge a log."""

    reference: Reference
    patterns: LogPatterns
    log_format: str | None
    steps: int | None


def read_reference(source: Source, file: TargetSection, log_format: str | None) -> Reading:
    section = file.reference
    patterns = LogPatterns(**file.trial.log.model_dump(exclude={"files"}))
    curves = tuple(
        _read_log(source, ("reference", "log"), log, section, patterns, section.metric) for log in section.log
    )
    if section.take == "curve":
        reference = _by_curve(source, section, curves)
    else:
        reference = _by_metric(source, section, curves, bool(patterns.metric))
    if patterns.loss and curves and not any(curve.loss for curve in curves):
        source.note(("trial", "log", "loss"), "matches no line of reference.log. Check that it matches your trainer's.")
    return Reading(reference, patterns, log_format, file.trial.steps)


def _read_log(
    source: Source, at: Steps, log: str, section: ReferenceSection, patterns: LogPatterns, metric: str | None
) -> Curve:
    path = source.existing(at, log)
    columns = section.columns.model_dump(exclude_none=True) if section.columns else None
    try:
        curve = sources.read_curve(path, metric=metric, patterns=patterns, columns=columns)
    except BadInputError as error:
        raise source.error(at, str(error)) from None
    if not curve.loss and not curve.metric:
        raise source.error(at, f"found no loss and no metric in {path}. Give its patterns under trial.log.")
    return curve


def _by_curve(source: Source, section: ReferenceSection, curves: tuple[Curve, ...]) -> Reference:
    if not curves or not all(curve.loss for curve in curves):
        raise source.error(("reference", "log"), "take: curve needs the reference's log, with its loss in it.")
    if any(section.value):
        source.note(("reference", "value"), "is not used, since take: curve scores the error against the log's loss.")
    return Reference(section.metric or "loss", "min", (0.0,), _tolerance(section, 1.0), "curve", curves)


def _by_metric(source: Source, section: ReferenceSection, curves: tuple[Curve, ...], has_pattern: bool) -> Reference:
    if section.metric is None:
        raise source.error(("reference", "metric"), "is missing. Add the metric's name, as the log prints it.")
    if section.mode is None:
        raise source.error(("reference", "mode"), "is missing. Add max if higher is better, or min.")
    draft = Reference(section.metric, section.mode, (0.0,), 1.0, section.take, curves)
    scores = [divergence.score(curve, draft) for curve in curves]
    logged = [score for score in scores if score is not None and math.isfinite(score)]
    if not section.value:
        _require_scores(source, section, scores, has_pattern)
    draft = replace(draft, values=tuple(section.value or logged))
    reference = replace(draft, tolerance=_tolerance(section, draft.value))
    if reference.tolerance == 0:
        raise source.error(("reference", "tolerance"), "a share of 0 is 0. Give it in the metric's units.")
    if logged and min(abs(reference.shortfall(score)) for score in logged) > reference.tolerance and section.value:
        source.note(
            ("reference", "value"),
            f"is {reference.value:.6g}, but the {section.take} {section.metric} in reference.log is {logged[0]:.6g}. "
            "Check its units, and reference.take.",
        )
    return reference


def _require_scores(source: Source, section: ReferenceSection, scores: list[float | None], has_pattern: bool) -> None:
    if not scores:
        raise source.error(("reference", "value"), "is missing. Add what the reference reached, or reference.log.")
    for log, score in zip(section.log, scores, strict=True):
        if score is None or not math.isfinite(score):
            try:
                others = [name for name in sources.survey(source.locate(log)).metrics if name != section.metric]
            except BadInputError:
                others = []
            pattern = "mend trial.log.metric" if has_pattern else "a pattern as trial.log.metric"
            fix = suggest(section.metric, others) or f"Add reference.value, or {pattern}."
            raise source.error(("reference", "metric"), f"{log} ends with no finite '{section.metric}'. {fix}")


def _tolerance(section: ReferenceSection, whole: float) -> float:
    written = section.tolerance
    return abs(whole) * float(written[:-1]) / 100 if isinstance(written, str) else float(written)


def tried_outcome(source: Source, at: Steps, tried: TriedSection, file: TargetSection, reading: Reading) -> Outcome:
    """What a trial that printed this log would have come to. It cost the study nothing."""
    reference = reading.reference
    if tried.log is None and tried.value is None:
        raise source.error(at, "says nothing of how the run went. Add its log, or the value that it reached.")
    curve = Curve()
    if tried.log is not None:
        curve = _read_log(source, (*at, "log"), tried.log, file.reference, reading.patterns, reference.metric)
    steps = reading.steps or curve.steps
    watch = divergence.Watch(reference, steps=steps, stop_if_behind=False)
    stopped = any(watch.feed(event) for event in _events(curve, reference.metric))
    findings = watch.findings
    full = steps or min((other.last_step for other in reference.curves), default=0)
    score = tried.value
    if score is None and curve.last_step >= _WHOLE_RUN * full:
        score = divergence.score(curve, reference)
    facts = Outcome(Ending.CUT_SHORT, findings=findings, cost=Cost(steps=curve.last_step), curve=curve)
    if stopped and not reference.is_met_by(score):
        return replace(facts, ending=Ending.DIVERGED)
    if score is not None and not math.isfinite(score):
        finding = Finding(NON_FINITE, curve.last_step, f"your run ended at {score}")
        return replace(facts, ending=Ending.DIVERGED, findings=(finding, *findings))
    return facts if score is None else replace(facts, ending=Ending.FINISHED, metric=score)


def _events(curve: Curve, metric: str) -> list[Event]:
    events: list[Loss | Metric | Overflows | LossScale] = [
        *(Overflows(step, round(count)) for step, count in curve.overflows),
        *(LossScale(step, scale) for step, scale in curve.loss_scale),
        *(Loss(step, loss) for step, loss in curve.loss),
        *(Metric(step, metric, value) for step, value in curve.metric),
    ]
    return list(sorted(events, key=lambda event: event.step))  # noqa: C413
