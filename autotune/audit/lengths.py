"""The reference and the trials are whole runs of one schedule."""

from __future__ import annotations

from dataclasses import replace

from autotune import divergence, scoring
from autotune.audit.facts import Facts
from autotune.core.curve import Curve

_NEARLY_ALL = 0.95
_CLOSE_LOSS = 0.1  # a mean relative error within which two curves are the same training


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
