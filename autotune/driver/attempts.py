"""What a trial can take over from earlier attempts at the same run: a checkpoint, or a training to evaluate."""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile

from autotune.core.layout import RunFolder
from autotune.core.spec import TrialSpec
from autotune.core.trial import Cost, Ending, Fault, History, Outcome, Plan

_MOST_UNREADABLE = 2  # the newest checkpoint may be half written, but not the one before it too

Attempts = list[tuple[int, Outcome]]


def earlier_attempts(plan: Plan, trials: History) -> Attempts:
    """Those since the run last had a result, newest first, that ended for no fault of the recipe or the set-up."""
    run = (plan.recipe, plan.seed, plan.from_checkpoint)
    same = (
        (trial.number, trial.outcome)
        for trial in reversed(trials)
        if trial.outcome and (trial.plan.recipe, trial.plan.seed, trial.plan.from_checkpoint) == run
    )
    return list(takewhile(lambda pair: _was_interrupted(pair[1]), same))


def _was_interrupted(outcome: Outcome) -> bool:
    is_unevaluated = outcome.fault is Fault.EVALUATION
    return is_unevaluated or (
        outcome.ending is Ending.INFRASTRUCTURE and outcome.fault not in (Fault.SETUP, Fault.SHARED_FILE)
    )


def taking_over(spec: TrialSpec, attempts: Attempts, folder: RunFolder) -> TrialSpec:
    """The spec, with what the worker needs to go on from these attempts if their files are on its node."""
    unevaluated = next(((folder.trial(n).path, o) for n, o in attempts if o.fault is Fault.EVALUATION), None)
    unreadable = [o.checkpoint for _, o in takewhile(lambda pair: pair[1].fault is Fault.CHECKPOINT, attempts)]
    resume = None
    if spec.resume and attempts and len(unreadable) < _MOST_UNREADABLE:
        costs = [outcome.cost for _, outcome in attempts]
        resume = replace(
            spec.resume,
            attempts=tuple((folder.trial(number).path, outcome.curve) for number, outcome in attempts),
            unreadable=tuple(filter(None, unreadable)),
            cost=Cost(sum(cost.steps for cost in costs), sum(cost.seconds for cost in costs)),
        )
    return replace(spec, unevaluated=unevaluated, resume=resume, keeps_checkpoints=spec.resume is not None)


def taken_over(number: int, outcome: Outcome, attempts: Attempts) -> Attempts:
    """The attempts whose cost this trial now includes, as they are to be stored."""
    if not outcome.inherited:
        return []
    if outcome.checkpoint:
        return [(n, replace(o, cost=Cost(), detail=f"trial {number} went on from its checkpoint")) for n, o in attempts]
    detail = f"it was not evaluated, and trial {number} took it over"
    unevaluated = [(n, o) for n, o in attempts if o.fault is Fault.EVALUATION][:1]
    return [
        (n, Outcome(Ending.INFRASTRUCTURE, curve=o.curve, fault=Fault.SETUP, detail=detail)) for n, o in unevaluated
    ]
