"""A diagnosis in words, as plain lines."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterator

from autotune.core.curve import Points
from autotune.core.durations import show_duration
from autotune.core.findings import ZERO_LOSS
from autotune.diagnosis.comparison import FIRST_STEP_LIMIT, MEAN_LIMIT, ReferenceComparison
from autotune.diagnosis.context import Context
from autotune.diagnosis.plot import plot
from autotune.diagnosis.result import DiagnosedLog
from autotune.diagnosis.spread import DEVIATIONS, Spread
from autotune.diagnosis.time_saved import Saving

_WIDTH = 100
_LONGEST_DOUBT = 200


def printable(text: str) -> str:
    """A log's own text must not steer the terminal."""
    return "".join(char if char == "\n" or char.isprintable() else " " for char in text)


def headline(result: DiagnosedLog, context: Context) -> str:
    return printable(f"{result.diagnosis.log} ({result.diagnosis.format or 'generic'}): {_verdict(result, context)}")


def _verdict(result: DiagnosedLog, context: Context) -> str:
    """The gravest thing that the body says. An all-clear needs a loss that was read, and nothing against it."""
    diagnosis, advice, comparison = result.diagnosis, result.diagnosis.advice, result.diagnosis.comparison
    mismatch = " and ".join(mismatches(comparison))
    if comparison and comparison.is_as_good and (mismatch or diagnosis.findings):
        scores = f"{comparison.metric} {comparison.value:.5g} against {comparison.reference_value:.5g}"
        is_better = context.reference and context.reference.shortfall(comparison.value) < 0
        rest = f"it does not match the reference: {mismatch}" if mismatch else "it had trouble on the way"
        return f"it scores {'better than' if is_better else 'as well as'} the reference ({scores}), though {rest}"
    if result.has_recovered:
        return f"a live trial would have been stopped at {result.unit} {diagnosis.stop_at}, but this run recovered"
    if diagnosis.stop_at is not None:
        return f"stop it at {result.unit} {diagnosis.stop_at}" + (f": {advice.headline}" if advice else "")
    if advice and result.too_little and (result.survey.curve.loss or not result.survey.metrics):
        return f"too little to judge, but it looks bad: {advice.headline}"
    if advice:
        return f"no firm reason to stop it, but look at it: {advice.headline}"
    if mismatch:
        return f"it does not match the reference: {mismatch}"
    if not result.survey.curve.loss:
        metric = result.survey.shown_metric(context.metric)
        return f"no loss was read, and {metric} alone gives no reason to stop it" if metric else "nothing was read"
    if result.too_little:
        return "too little to judge"
    if result.doubts:
        return f"no divergence was seen, but {result.doubts[0][0].lower()}{result.doubts[0][1:_LONGEST_DOUBT]}"
    return "no divergence, and no reason to stop it"


def mismatches(comparison: ReferenceComparison | None) -> Iterator[str]:
    if comparison is None:
        return
    if comparison.loss_gap is not None:
        yield f"its loss is {_share(abs(comparison.loss_gap))} {'higher' if comparison.loss_gap > 0 else 'lower'}"
    if comparison.norm_ratio is not None:
        yield f"its gradient norm is {comparison.norm_ratio:.3g} times the reference's"
    if comparison.falls_short:
        yield f"its {comparison.metric} falls short"


def body(result: DiagnosedLog, context: Context) -> str:
    diagnosis = result.diagnosis
    facts = [f"{finding.kind}: {finding.evidence}" for finding in diagnosis.findings]
    facts = [re.sub(r"\bstep(?= \d)", result.unit, fact) for fact in facts]
    facts += [_summary(result, context), _saving(diagnosis.saving) if diagnosis.saving else ""]
    facts += _comparison(diagnosis.comparison, result) if diagnosis.comparison else []
    parts = ["\n".join(_wrap(fact) for fact in facts if fact), "\n".join(_plot(result, context))]
    if advice := diagnosis.advice:
        causes = [_wrap(cause, "    - ") for cause in advice.causes]
        remedies = [_wrap(remedy, f"    {number}. ") for number, remedy in enumerate(advice.remedies, 1)]
        parts.append("\n".join(["  Likely causes:", *causes, "  Try first:", *remedies]))
    parts += [textwrap.indent(note, "  ") if "\n" in note else _wrap(note) for note in diagnosis.notes]
    return printable("\n\n".join(filter(None, parts)))


def spread_text(spread: Spread) -> str:
    text = (
        f"{spread.runs} runs end with {spread.measure} from {spread.low:.4g} to {spread.high:.4g}. If they share a "
        f"config, that is run-to-run noise: a range of {spread.high - spread.low:.3g}, "
        f"standard deviation {spread.deviation:.2g}"
    )
    text += f", and up to {spread.widest:.3g} apart on the way." if spread.widest else "."
    if spread.gap == 0:
        text += " Their mean equals the reference."
    elif spread.gap is not None:
        text += f" Their mean is {abs(spread.gap):.3g} {'above' if spread.gap > 0 else 'below'} the reference, which "
        text += "exceeds" if spread.exceeds_spread else "is within"
        text += f" their own spread ({DEVIATIONS} standard deviations, {DEVIATIONS * spread.deviation:.2g}): "
        text += "the gap is real." if spread.exceeds_spread else "noise can explain it."
    return printable(_wrap(text, ""))


def _wrap(text: str, lead: str = "  ") -> str:
    indent = " " * len(lead)
    return textwrap.fill(text, _WIDTH, initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False)


def _summary(result: DiagnosedLog, context: Context) -> str:
    curve, overflows = result.survey.curve, result.diagnosis.overflows
    metric = result.survey.shown_metric(context.metric)
    series = (("loss", curve.loss), (metric, result.survey.points_of(metric)))
    facts = [f"{name} {_course(points)}" for name, points in series if points]
    facts += [] if overflows is None else [f"overflows reported: {overflows}"]
    last = max((points[-1][0] for _, points in series if points), default=None)
    if last is None:
        return ""
    return f"Up to {result.unit} {last}{f' of {curve.steps}' if curve.steps else ''}: {'; '.join(facts)}."


def _course(points: Points) -> str:
    first, last = points[0][1], points[-1][1]
    if all(str(value) == str(first) for _, value in points):
        return f"{first:.5g}" + (" throughout" if len(points) > 1 else "")
    return f"{first:.5g} to {last:.5g}"


def _saving(saving: Saving) -> str:
    saved, logged = show_duration(saving.seconds), show_duration(saving.of_seconds)
    text = f"Stopping there would have saved {saved} of the {logged} logged"
    if saving.unlogged_seconds is None:
        return f"{text}." if saving.seconds else ""
    rest = f"about {show_duration(saving.unlogged_seconds)}"
    return f"{text}, and {rest} to the end of the run." if saving.seconds else f"Stopping there saves {rest}."


def _comparison(comparison: ReferenceComparison, result: DiagnosedLog) -> Iterator[str]:
    if comparison.first_error is not None and comparison.mean_error is not None:
        yield (
            f"Loss error against the reference: first step {_against(comparison.first_error, FIRST_STEP_LIMIT)}, "
            f"mean {_against(comparison.mean_error, MEAN_LIMIT)}."
        )
        if comparison.loss_gap is None:
            yield "Smoothed, the curves agree." + ("" if comparison.within_limits else " Other seeds differ like this.")
        elif comparison.parts_at is not None:
            yield f"The curves part at {result.unit} {comparison.parts_at}."
        if comparison.is_as_good and (comparison.loss_gap or 0) > 0:
            yield "A higher loss with as good a score suggests more regularisation, such as dropout or label smoothing."
        if comparison.norm_ratio is not None:
            yield (
                "A gradient norm that differs more than the loss suggests that the gradients are averaged or scaled "
                "differently, or that a backward pass is wrong."
            )
    elif result.survey.curve.loss:
        yield "The loss was not compared: the reference has none at these steps."
    if comparison.value is not None and comparison.reference_value is not None:
        verdict = {None: "", True: ": within the tolerance", False: ": short by more than the tolerance"}
        yield (
            f"{comparison.metric} is {comparison.value:.5g} against the reference's {comparison.reference_value:.5g}"
            f"{verdict[comparison.within_tolerance]}."
        )
        if comparison.noise is not None:
            yield (
                f"The two keep crossing, up to {comparison.noise:.3g} apart, so the gap of "
                f"{abs(comparison.value - comparison.reference_value):.3g} looks like run-to-run noise."
            )


def _share(error: float) -> str:
    return f"{error:,.{2 if error < 1 else 0}%}" if math.isfinite(error) else "infinitely"


def _against(error: float, limit: float) -> str:
    size = _share(error) if math.isfinite(error) else "infinite"
    return f"{size} ({'within' if error <= limit else 'over'} the {limit * 100:g}% limit)"


def _plot(result: DiagnosedLog, context: Context) -> list[str]:
    """The loss, unless the trouble shows only in the metric."""
    diagnosis, curve, metric = result.diagnosis, result.survey.curve, result.survey.shown_metric(context.metric)
    theirs = context.reference.curves[0] if context.reference and context.reference.curves else None
    stop_at = diagnosis.stop_at if result.should_stop else None
    in_metric = bool(diagnosis.findings) and "metric" in diagnosis.findings[0].kind
    if metric and (in_metric or len(curve.loss) < 2):
        their_metric = theirs.metric if theirs and metric == context.metric else ()
        return plot(metric, result.survey.points_of(metric), their_metric, stop_at)
    # The 0 of a skipped step would squash the rest of the curve flat.
    shows_zeros = any(finding.kind == ZERO_LOSS for finding in diagnosis.findings)
    loss = tuple(point for point in curve.loss if point[1] or shows_zeros)
    return plot("loss", loss, theirs.loss if theirs else (), stop_at)
