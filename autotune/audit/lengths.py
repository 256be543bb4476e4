"""The reference and the trials cover the same steps: whole runs of one schedule, or `reference.window` of them."""

from __future__ import annotations

import math
from dataclasses import replace
from statistics import fmean

from autotune import divergence, scoring
from autotune.audit.facts import Facts
from autotune.core.attach import AttachReport
from autotune.core.curve import Curve, Points, is_measured
from autotune.core.decisions import Verdict

_NEARLY_ALL = 0.95
_CLOSE_LOSS = 0.1  # a mean relative error within which two curves are the same training
_FIRST_REPORTS = 4
_FAR = 3  # tolerances, so that the noise of so few reports seldom reaches it
_MOVE = "Move reference.window to where the runs part, which `autotune diagnose` shows"


def reference_length(facts: Facts) -> str | None:
    """A log that ends before the length that it announces gives too low a goal, unless it had stopped improving."""
    reference = facts.problem.reference
    for curve in reference.curves if facts.value_is_logged else ():
        if (end := _early_end(curve)) and scoring.was_improving(curve, reference):
            return (
                f"reference.log is cut short: it ends at {end}, so its "
                f"{reference.metric} of {curve.metric[-1][1]:.5g} is not the reference's result. "
                "Give the whole log, or state the result as reference.value."
            )
    return None


def _early_end(curve: Curve) -> str | None:
    if not scoring.is_whole(curve, curve.steps):
        return f"step {curve.last_step} of {curve.steps}"
    if curve.epochs and not curve.steps and curve.epochs[0] + 1 < _NEARLY_ALL * curve.epochs[1]:  # some count from 0
        return "epoch {} of {}".format(*curve.epochs)
    return None


def schedule(facts: Facts) -> str | None:
    """Another batch size also gives another length, but then the losses agree at equal shares, not at equal steps."""
    reference = facts.problem.reference
    for run in facts.finished if facts.value_is_logged else ():
        ours = run.outcome.curve
        if not (facts.problem.steps or ours.steps) or not scoring.is_whole(ours, facts.problem.steps or ours.steps):
            continue  # it may stop early by design
        for theirs in reference.curves:
            shorter, longer = sorted((ours, theirs), key=lambda curve: curve.last_step)
            if scoring.is_whole(shorter, longer.last_step) or not _agree_by_step(ours, theirs):
                continue
            if shorter is theirs and scoring.was_improving(theirs, reference):
                fix = "Give the reference's whole log, or state its result as reference.value."
            elif shorter is ours and not reference.is_met_by(run.outcome.metric):
                fix = "Train as long as the reference, or state the goal for this length as reference.value."
            else:
                continue
            return (
                f"The lengths differ: {run.name} trained for {ours.last_step} steps, and reference.log ends at step "
                f"{theirs.last_step}. Their losses agree step for step, so one is only the start of the other. {fix}"
            )
    return None


def _agree_by_step(ours: Curve, theirs: Curve) -> bool:
    by_step = divergence.loss_error(replace(ours, steps=None), theirs)
    by_share = divergence.loss_error(replace(ours, steps=ours.last_step), replace(theirs, steps=theirs.last_step))
    return bool(by_step and by_share and by_step.mean < min(_CLOSE_LOSS, by_share.mean / 2))


def partial_reference(facts: Facts) -> str | None:
    """A warning: the verdict stands, for the steps that the reference's log holds."""
    reference = facts.problem.reference
    longest = max((run.outcome.curve.last_step for run in facts.finished), default=None)
    for curve in () if reference.window else reference.curves:
        steps = curve.steps or facts.problem.steps or longest
        if reference.take == "curve" and not scoring.is_whole(curve, steps):
            return (
                f"reference.log holds only steps {curve.loss[0][0]} to {curve.last_step} of {steps}. "
                "Only those are compared, so the verdict says nothing of the rest."
            )
        if facts.value_is_logged and (end := _early_end(curve)):
            return (
                f"reference.log ends at {end}, and its {reference.metric} there is "
                "taken as the goal. If the reference went on, state its result as reference.value."
            )
    return None


def why_not_continued(window: tuple[int, int], first_losses: Points, report: AttachReport | None) -> str | None:
    """Known from a trial's first two reports, so the worker asks while the trial runs."""
    if len(first_losses) < 2:
        return None
    (start, _), (second, _) = first_losses[:2]
    first, last = window
    began = start - (second - start)
    fix = "Start it from your checkpoint, in trial.command or trial.from_checkpoint.args"
    if began <= 0 and first > second:
        return (
            f"it began at step 0, not at a checkpoint near reference.window, so its schedule starts afresh. {fix}, "
            "and check that trial.log.step reads the step since the start of the whole run"
        )
    if began > first + (last - first) / 20:
        return (
            f"it began at step {began}, inside or past reference.window. Use an earlier checkpoint, or a later window"
        )
    if began > 0 and report and report.observed and report.observed.optimizer_step == 0:
        return f"it loaded the weights of step {began}, but its optimizer began afresh. {fix}, optimizer state included"
    return None


def _error_at_start(facts: Facts, first: int) -> float:
    """The least of any run, relative to the reference's loss."""
    errors = []
    for run in facts.runs:
        ours = [point for point in run.outcome.curve.loss if point[0] >= first and is_measured(point[1])]
        if ours := ours[:_FIRST_REPORTS]:
            theirs = [point for point in facts.problem.reference.curves[0].loss if is_measured(point[1])]
            expected = fmean(min(theirs, key=lambda point: abs(point[0] - step))[1] for step, _ in ours)
            errors.append(abs(fmean(loss for _, loss in ours) - expected) / (abs(expected) or math.inf))
    return min(errors, default=0.0)


def limited_to(window: tuple[int, int], facts: Facts, verdict: Verdict) -> Verdict:
    steps = f"steps {window[0]} to {window[1]}"
    error = _error_at_start(facts, window[0]) if verdict.kind == "not-recovered" else 0
    if error > _FAR * facts.problem.reference.tolerance:
        summary = (
            f"The runs parted before the window: at step {window[0]} every recipe's loss is already "
            f"{error:.0%} off the reference's, so {steps} cannot show what would have prevented that."
        )
        advice = (f"Use an earlier checkpoint. {_MOVE}.",)
        return replace(verdict, kind="inconclusive", summary=summary, ruled_out=(), next_steps=advice, is_unmet=True)
    if verdict.has_answer and not verdict.changes:
        summary = f"The fault was not reproduced: your own config follows the reference's loss over {steps}."
        summary += " The whole run was not tried."
        return replace(verdict, kind="inconclusive", summary=summary, next_steps=(f"{_MOVE}, or widen it.",))
    return replace(verdict, summary=f"{verdict.summary} This covers {steps} only: the whole run was not tried.")
