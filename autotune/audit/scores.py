"""The score is the reference's quantity, and is that of the run's end."""

from __future__ import annotations

import re
from collections.abc import Iterator

from autotune import logs, scoring
from autotune.audit.facts import Facts, TrainedRun
from autotune.core.curve import Curve, Rival
from autotune.core.reference import Mode, Reference

_ERROR_RATE = re.compile(r"err|(?<![a-z])[wc]er(?![a-z])", re.IGNORECASE)
_OTHER_MODE = {"max": "min", "min": "max"}


def _are_enough(facts: Facts, runs: int) -> bool:
    """One or two runs may be their own recipes' failure, so until the verdict a check waits for a third."""
    return runs >= (1 if facts.has_ended else 3)


def units(facts: Facts) -> str | None:
    """A percentage on one side and a fraction on the other."""
    reference = facts.problem.reference
    if reference.take == "curve" or (reference.mode == "min" and not _ERROR_RATE.search(reference.metric)):
        return None  # a loss can really be a hundred times the reference's
    pairs = [(run, ours, theirs) for run, ours, theirs in _comparable_scores(facts) if min(ours, theirs) > 0]
    if any(0.5 < ours / theirs < 2 for _, ours, theirs in pairs):
        return None
    for run, ours, theirs in pairs:
        low, high = sorted((ours, theirs))
        # A model at chance among 200 classes also prints 0.5, but its loss does not fall.
        # One whose evaluation alone is broken has a falling loss, so a score that never improved needs more runs.
        is_worse = (ours < theirs) == (reference.mode == "max")
        is_sure = not is_worse or (
            _has_learnt(run) and (_are_enough(facts, len(pairs)) or _has_improved(run, reference))
        )
        if low <= 1 < high <= 100 and 50 < high / low < 200 and is_sure:
            kind = "a percentage" if ours > theirs else "a fraction"
            return (
                f"{run.name} printed {reference.metric} {ours:.5g}, and the reference has {theirs:.5g}: the units "
                f"differ by a factor of 100. Give reference.value and reference.tolerance as {kind}, as the trainer "
                "prints it, and leave out a reference.log in other units."
            )
    return None


def _comparable_scores(facts: Facts) -> Iterator[tuple[TrainedRun, float, float]]:
    """A run that was ended early is held against the reference at that step."""
    reference = facts.problem.reference
    logged = next((curve.metric for curve in reference.curves if curve.metric), ())
    for run in facts.runs:
        if run.outcome.metric is not None:
            yield run, run.outcome.metric, reference.value
        elif logged and run.outcome.curve.metric:
            step, value = run.outcome.curve.metric[-1]
            yield run, value, min(logged, key=lambda point: abs(point[0] - step))[1]


def _has_learnt(run: TrainedRun) -> bool:
    return run.loss_range is None or run.loss_range[1] < 0.8 * run.loss_range[0]


def _has_improved(run: TrainedRun, reference: Reference) -> bool:
    values = [value for _, value in run.outcome.curve.metric]
    return bool(values) and (values[-1] > 1.5 * values[0] if reference.mode == "max" else values[0] > 1.5 * values[-1])


def mode(facts: Facts) -> str | None:
    """The reference's trend outranks the metric's name. A name or a trial's trend counts only where it decides."""
    reference = facts.problem.reference
    other = _OTHER_MODE[reference.mode]
    if reference.take == "curve":
        return None
    fix, shown = f"Set reference.mode: {other}.", [_shown_mode(curve, reference) for curve in reference.curves]
    if other in shown and reference.mode not in shown:
        scores = reference.curves[shown.index(other)].metric
        return (
            f"reference.mode is {reference.mode}, but the reference's {reference.metric} went from "
            f"{scores[0][1]:.4g} to {scores[-1][1]:.4g}, so a run that learns nothing would pass. {fix}"
        )
    named = logs.named_mode(reference.metric) if reference.value > 0 else None  # a negated loss is maximised
    for run in () if reference.mode in (*shown, named) else facts.finished:
        trend = _shown_mode(run.outcome.curve, reference) if _has_learnt(run) else None
        if other in (named, trend) and -reference.shortfall(run.outcome.metric) > reference.tolerance:
            return (
                f"reference.mode is {reference.mode}, so {run.name} passes with {run.outcome.metric:.5g} against "
                f"{reference.value:.5g}, but {'lower' if other == 'min' else 'higher'} is better for "
                f"{reference.metric}. {fix}"
            )
    return None


def _shown_mode(curve: Curve, reference: Reference) -> Mode | None:
    values = [value for _, value in curve.metric]
    has_moved = bool(values) and abs(values[-1] - values[0]) > reference.tolerance
    return logs.shown_mode(reference.metric, values) if has_moved else None


def two_series(facts: Facts) -> str | None:
    """Two series of a log could each be the metric, and they disagree."""
    reference = facts.problem.reference
    logged = [("reference.log", curve) for curve in reference.curves if facts.value_is_logged]
    logged += [(f"The output of {run.name}", run.outcome.curve) for run in facts.finished]
    for name, curve in () if reference.take == "curve" else logged:
        scores = [scoring.score(Curve(metric=rival.points), reference) for rival in curve.rivals]
        for rival, score in zip(curve.rivals[1:], scores[1:], strict=True):
            gap = reference.shortfall(score) - reference.shortfall(scores[0])
            # Any port would pass against an average of the weights that has not caught up with them.
            is_bad_goal = name == "reference.log" and curve.rivals[0].is_average and gap < 0
            if abs(gap) > reference.tolerance and (is_bad_goal or not rival.is_outranked):
                key = "trial.evaluate.metric" if facts.is_evaluated and name != "reference.log" else "trial.log.metric"
                return _which_series(name, key, reference.metric, curve.rivals[0], rival)
    return None


def _which_series(log: str, key: str, metric: str, *rivals: Rival) -> str:
    lines = " and ".join(f"'{rival.line}'" for rival in rivals)
    choices = " or ".join(f"'{rival.pattern}'" for rival in rivals if rival.pattern)
    fix = f"to {choices}" if choices else "to a pattern that matches only one of them"
    return f"{log} has two series that could be {metric}, and they disagree: {lines}. Set {key} {fix}."


def high_score(facts: Facts) -> str | None:
    """A port may beat its reference, but not by a quarter, and not with a perfect score from far below."""
    reference = facts.problem.reference
    for run in facts.finished:
        gain = -reference.shortfall(run.outcome.metric)
        is_perfect = reference.mode == "max" and run.outcome.metric in (1, 100)
        tolerances, share = (5, 0.04) if is_perfect else (10, 0.25)
        if gain > max(tolerances * reference.tolerance, share * abs(reference.value)):
            return (
                f"{run.name} reached {reference.metric} {run.outcome.metric:.5g} against the reference's "
                f"{reference.value:.5g}, which is too good to be true. Check the units of reference.value, "
                "reference.mode, and that trial.log.metric reads the same quantity on the same data."
            )
    return None


def final_evaluation(facts: Facts) -> str | None:
    """Full runs end without a score that can be used, whatever the recipe."""
    own = [run for run in facts.finished if run.number >= 0]
    if not _are_enough(facts, len(own)) or not all(run.outcome.metric is None and run.outcome.detail for run in own):
        return None
    return (
        f"No full run has a score: in {own[-1].name}, {own[-1].outcome.detail}. "
        "Make the trainer evaluate at its end, or score its last checkpoint with trial.evaluate."
    )
