"""A diagnosis in words and a small plot, as plain lines."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterator

import plotille

from autotune.core.curve import Points
from autotune.core.durations import show_duration
from autotune.core.findings import ZERO_LOSS
from autotune.diagnosis.analyze import DiagnosedLog
from autotune.diagnosis.comparison import DEVIATIONS, FIRST_STEP_LIMIT, MEAN_LIMIT, ReferenceComparison, Spread
from autotune.diagnosis.context import Context
from autotune.diagnosis.result import Saving

_WIDTH = 100
_LONGEST_DOUBT = 200
_COLUMNS, _ROWS, _MARGIN = 60, 8, 10
_LOG_SCALE_FROM = 100  # times between the lowest value and the highest


def verdict(result: DiagnosedLog, context: Context) -> str:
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
    if advice and result.is_too_little and (result.curve.loss or not result.metric):
        return f"too little to judge, but it looks bad: {advice.headline}"
    if advice:
        return f"no firm reason to stop it, but look at it: {advice.headline}"
    if mismatch:
        return f"it does not match the reference: {mismatch}"
    if not result.curve.loss:
        metric = result.metric
        return f"no loss was read, and {metric} alone gives no reason to stop it" if metric else "nothing was read"
    if result.is_too_little:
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
    facts += [_summary(result), _saving(diagnosis.saving) if diagnosis.saving else ""]
    facts += _comparison(diagnosis.comparison, result) if diagnosis.comparison else []
    parts = ["\n".join(_wrap(fact) for fact in facts if fact), "\n".join(_plot(result, context))]
    if advice := diagnosis.advice:
        causes = [_wrap(cause, "    - ") for cause in advice.causes]
        remedies = [_wrap(remedy, f"    {number}. ") for number, remedy in enumerate(advice.remedies, 1)]
        parts.append("\n".join(["  Likely causes:", *causes, "  Try first:", *remedies]))
    parts += [textwrap.indent(note, "  ") if "\n" in note else _wrap(note) for note in diagnosis.notes]
    return "\n\n".join(filter(None, parts))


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
    return _wrap(text, "")


def _wrap(text: str, lead: str = "  ") -> str:
    indent = " " * len(lead)
    return textwrap.fill(text, _WIDTH, initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False)


def _summary(result: DiagnosedLog) -> str:
    curve, overflows = result.curve, result.diagnosis.overflows
    series = (("loss", curve.loss), (result.metric, curve.metric))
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
    elif result.curve.loss:
        yield "The loss was not compared: the reference has none at these steps."
    if comparison.value is not None and comparison.reference_value is not None:
        outcome = {None: "", True: ": within the tolerance", False: ": short by more than the tolerance"}
        yield (
            f"{comparison.metric} is {comparison.value:.5g} against the reference's {comparison.reference_value:.5g}"
            f"{outcome[comparison.within_tolerance]}."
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
    diagnosis, curve, metric = result.diagnosis, result.curve, result.metric
    theirs = context.reference.curves[0] if context.reference and context.reference.curves else None
    stop_at = diagnosis.stop_at if result.should_stop else None
    in_metric = bool(diagnosis.findings) and "metric" in diagnosis.findings[0].kind
    if metric and (in_metric or len(curve.loss) < 2):
        their_metric = theirs.metric if theirs and metric == context.metric else ()
        return _draw(metric, curve.metric, their_metric, stop_at)
    # The 0 of a skipped step would squash the rest of the curve flat.
    shows_zeros = any(finding.kind == ZERO_LOSS for finding in diagnosis.findings)
    loss = tuple(point for point in curve.loss if point[1] or shows_zeros)
    return _draw("loss", loss, theirs.loss if theirs else (), stop_at)


def _draw(name: str, ours: Points, theirs: Points, stop_at: int | None) -> list[str]:
    """The run as a line, and the reference as dots over the same steps."""
    if len(ours) < 2 or ours[0][0] >= ours[-1][0]:
        return []
    first, last = ours[0][0], ours[-1][0]
    theirs = tuple(point for point in theirs if first <= point[0] <= last and math.isfinite(point[1]))
    values = [value for _, value in (*ours, *theirs) if math.isfinite(value)]
    if not values:
        return []
    low, high = min(values), max(values)
    is_log = low > 0 and high > _LOG_SCALE_FROM * low
    scaled = math.log if is_log else lambda value: value / 2  # halved, so that the range cannot overflow
    bottom, span = scaled(low), scaled(high) - scaled(low)

    def place(step: int, value: float) -> tuple[float, float]:
        height = (scaled(value) - bottom) / span if span else 0.5
        return (step - first) / (last - first) * (1 - 0.5 / _COLUMNS), height * (1 - 0.25 / _ROWS)

    canvas = plotille.Canvas(_COLUMNS, _ROWS)
    line = [place(*point) for point in ours if math.isfinite(point[1])]
    for start, end in zip(line, line[1:] or line, strict=False):
        canvas.line(*start, *end)
    for point in theirs[:: max(1, len(theirs) // 20)]:
        canvas.point(*place(*point), marker="o")
    labels = [f"{high:.4g}", *[""] * (_ROWS - 2), f"{low:.4g}"]
    rows = [f"{label:>{_MARGIN}} │{row}" for label, row in zip(labels, canvas.plot().splitlines(), strict=True)]
    marks = [(step, "x") for step, value in ours if not math.isfinite(value)]
    marks += [(stop_at, "^")] if stop_at is not None and stop_at >= first else []
    by_column = {min(_COLUMNS - 1, (step - first) * _COLUMNS // (last - first)): mark for step, mark in marks}
    axis = "".join(by_column.get(column, "─") for column in range(_COLUMNS))
    key = [name + (" (log scale)" if is_log else ""), *(["o reference"] if theirs else [])]
    key += [meaning for meaning in ("^ stop", "x not finite") if meaning[0] in axis]
    indent = " " * (_MARGIN + 1)
    return [f"{indent} {'   '.join(key)}", *rows, f"{indent}└{axis}", f"{indent} {first:<20}{last:>{_COLUMNS - 20}}"]
