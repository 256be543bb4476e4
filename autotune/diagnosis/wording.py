"""A diagnosis in words, as plain lines."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator

from autotune.diagnosis.comparison import FIRST_STEP_LIMIT, MEAN_LIMIT, Comparison
from autotune.diagnosis.plot import plot
from autotune.diagnosis.record import Case
from autotune.diagnosis.spread import DEVIATIONS, Spread
from autotune.diagnosis.standard import Standard, main_metric, points_of
from autotune.diagnosis.stopwatch import Saving, duration
from autotune.values.curve import Points
from autotune.values.findings import ZERO_LOSS

_WIDTH = 100


def printable(text: str) -> str:
    """A log's own text must not steer the terminal."""
    return "".join(char if char == "\n" or char.isprintable() else " " for char in text)


def headline(case: Case) -> str:
    diagnosis = case.diagnosis
    verdict = "no divergence, and no reason to stop it"
    if diagnosis.stop_at is not None:
        verdict = f"stop it at {_unit(case)} {diagnosis.stop_at}"
    elif diagnosis.advice:
        verdict = "not worth stopping, but look at it"
    reason = f": {diagnosis.advice.headline}" if diagnosis.advice else ""
    return printable(f"{diagnosis.log} ({diagnosis.format}): {verdict}{reason}")


def body(case: Case, standard: Standard) -> str:
    diagnosis = case.diagnosis
    facts = [f"{finding.kind}: {finding.evidence}" for finding in diagnosis.findings]
    facts += [_summary(case, standard), _saving(diagnosis.saving) if diagnosis.saving else ""]
    facts += _comparison(diagnosis.comparison, case) if diagnosis.comparison else []
    parts = ["\n".join(_wrap(fact) for fact in facts if fact), "\n".join(_plot(case, standard))]
    if advice := diagnosis.advice:
        causes = [_wrap(cause, "    - ") for cause in advice.causes]
        remedies = [_wrap(remedy, f"    {number}. ") for number, remedy in enumerate(advice.remedies, 1)]
        parts.append("\n".join(["  Likely causes:", *causes, "  Try first:", *remedies]))
    parts += [textwrap.indent(note, "  ") for note in diagnosis.notes]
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


def _unit(case: Case) -> str:
    """A log that has no steps but states its length is counting epochs."""
    return "step" if case.has_steps else "epoch" if case.survey.curve.steps else "record"


def _wrap(text: str, lead: str = "  ") -> str:
    indent = " " * len(lead)
    return textwrap.fill(text, _WIDTH, initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False)


def _shown_metric(case: Case, standard: Standard) -> str | None:
    return standard.metric if points_of(case.survey, standard.metric) else main_metric(list(case.survey.metrics))


def _summary(case: Case, standard: Standard) -> str:
    curve, metric, overflows = case.survey.curve, _shown_metric(case, standard), case.diagnosis.overflows
    series = (("loss", curve.loss), (metric, points_of(case.survey, metric)))
    facts = [f"{name} {_course(points)}" for name, points in series if points]
    facts += [] if overflows is None else [f"overflows reported: {overflows}"]
    last = max((points[-1][0] for _, points in series if points), default=None)
    if last is None:
        return ""
    return f"Up to {_unit(case)} {last}{f' of {curve.steps}' if curve.steps else ''}: {'; '.join(facts)}."


def _course(points: Points) -> str:
    first, last = points[0][1], points[-1][1]
    if all(value == first for _, value in points):
        return f"{first:.5g}" + (" throughout" if len(points) > 1 else "")
    return f"{first:.5g} to {last:.5g}"


def _saving(saving: Saving) -> str:
    text = f"Stopping there would have saved {duration(saving.seconds)} of the {duration(saving.of_seconds)} logged"
    if saving.unlogged_seconds is None:
        return f"{text}." if saving.seconds else ""
    rest = f"about {duration(saving.unlogged_seconds)}"
    return f"{text}, and {rest} to the end of the run." if saving.seconds else f"Stopping there saves {rest}."


def _comparison(comparison: Comparison, case: Case) -> Iterator[str]:
    if comparison.first_error is not None and comparison.mean_error is not None:
        yield (
            f"Loss error against the reference: first step {_against(comparison.first_error, FIRST_STEP_LIMIT)}, "
            f"mean {_against(comparison.mean_error, MEAN_LIMIT)}."
        )
        if comparison.parts_at is not None:
            yield f"The curves part at {_unit(case)} {comparison.parts_at}."
        else:
            yield "The curves do not part." + ("" if comparison.within_limits else " Other seeds differ like this too.")
    elif case.survey.curve.loss:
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


def _against(error: float, limit: float) -> str:
    size = f"{error:,.{2 if error < 1 else 0}%}" if math.isfinite(error) else "infinite"
    return f"{size} ({'within' if error <= limit else 'over'} the {limit * 100:g}% limit)"


def _plot(case: Case, standard: Standard) -> list[str]:
    """The loss, unless the trouble shows only in the metric."""
    diagnosis, curve, metric = case.diagnosis, case.survey.curve, _shown_metric(case, standard)
    theirs = standard.reference.curves[0] if standard.reference and standard.reference.curves else None
    in_metric = bool(diagnosis.findings) and "metric" in diagnosis.findings[0].kind
    if metric and (in_metric or len(curve.loss) < 2):
        their_metric = theirs.metric if theirs and metric == standard.metric else ()
        return plot(metric, points_of(case.survey, metric), their_metric, diagnosis.stop_at)
    # The 0 of a skipped step would squash the rest of the curve flat.
    shows_zeros = any(finding.kind == ZERO_LOSS for finding in diagnosis.findings)
    loss = tuple(point for point in curve.loss if point[1] or shows_zeros)
    return plot("loss", loss, theirs.loss if theirs else (), diagnosis.stop_at)
