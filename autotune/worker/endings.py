"""How a trial ended, from what was seen of it. A run counts as finished only when nothing says otherwise."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from autotune import divergence
from autotune.values.curve import Curve
from autotune.values.findings import NON_FINITE, Finding
from autotune.values.spec import TrialSpec
from autotune.values.trial import Ending, Fault, Outcome
from autotune.worker import failures
from autotune.worker.failures import Cause
from autotune.worker.reading import Reading

_OF_THE_RECIPE = (Fault.REFUSED, Fault.CRASH, Fault.OUT_OF_MEMORY)
_NEARLY_ALL = 0.95  # of the steps: a last batch may be dropped, and `trial.steps` rounded

RETURNED_EARLY = Cause(
    Fault.SETUP,
    "the command returned while its ranks were still running. Give msrun --join=True, or set `trial.wait: all`, "
    "with `trial.log.files` if the ranks write to files",
)


@dataclass(frozen=True)
class Exit:
    """What the processes did, apart from their text."""

    code: int = 0  # the launcher's
    rank_code: int = 0  # of a process that it left in the background
    cause: Cause | None = None  # why we ended it, or could not start it
    cancelled: bool = False
    left_running: bool = False  # the launcher returned, and we ended the rest


def failed(cause: Cause, base: Outcome | None = None) -> Outcome:
    ending = Ending.INVALID if cause.fault in _OF_THE_RECIPE else Ending.INFRASTRUCTURE
    return replace(base or Outcome(ending), ending=ending, metric=None, fault=cause.fault, detail=cause.line)


def needs_logs(reading: Reading, how: Exit) -> bool:
    """Whether `judge` may have a failure to sort."""
    return not reading.stop and not how.cancelled and (how != Exit() or not _is_complete(reading))


def judge(spec: TrialSpec, reading: Reading, how: Exit, lines: Sequence[str]) -> Outcome:
    """One node's outcome, not yet scored. `lines` are the ends of every rank's log."""
    seen = Outcome(Ending.FINISHED, None, reading.findings, curve=reading.curve, probe=reading.probe)
    if reading.stop:
        return replace(seen, ending=reading.stop)
    if how.cancelled:
        return replace(seen, ending=Ending.CANCELLED)
    seen = replace(seen, unmatched=reading.unmatched)
    trained = reading.first_step is not None
    known = failures.signature(lines, refusals=spec.refusals, trained=trained)
    if how.cause:
        return failed(known if known and how.cause.fault is Fault.HANG else how.cause, seen)

    # A helper that a script left in the background may fail harmlessly, but only a complete run shows that.
    code = how.code or (0 if _is_complete(reading) else how.rank_code)
    # Where the length is unknown, a traceback as its last words is the only sign that a run was cut off.
    short = _falls_short(spec, reading, seen.curve) if reading.steps else failures.ends_in_traceback(lines)
    if not known and (finding := _last_gasp(reading, lines if code or short else ())):
        return replace(seen, ending=Ending.DIVERGED, findings=(finding, *seen.findings), unmatched=())
    if code:
        return failed(failures.sort_exit(code, lines, refusals=spec.refusals, trained=trained), seen)
    if how.left_running and (short or not trained):
        for_combine = spec.request.nodes > 1 and not trained  # this node may never print: the others will tell
        return replace(seen, detail=RETURNED_EARLY.line) if for_combine else failed(RETURNED_EARLY, seen)
    return _judge_clean_exit(spec, reading, seen, lines, known) if short or not trained else seen


def _judge_clean_exit(
    spec: TrialSpec, reading: Reading, seen: Outcome, lines: Sequence[str], known: Cause | None
) -> Outcome:
    """Exit 0 with too little to show for it: scripts swallow errors, and msrun exits 0 when it is interrupted."""
    raised = failures.exception(lines)
    if reading.first_step is None and not raised:
        return seen  # a log that we cannot read, or a node that prints nothing
    if known:
        return failed(known, seen)
    where = "before any step" if reading.first_step is None else f"at step {reading.step}"
    where += f" of {reading.steps}" if reading.steps and reading.first_step is not None else ""
    advice = raised or "if the trainer stops early by design, leave `trial.steps` out"
    return failed(Cause(Fault.CRASH, f"the command exited with status 0 {where}: {advice}"), seen)


def _last_gasp(reading: Reading, lines: Sequence[str]) -> Finding | None:
    loss = reading.last_loss
    if loss and not math.isfinite(loss.value):
        return Finding(NON_FINITE, loss.step, f"the last loss, at step {loss.step}, is {loss.value}")
    line = failures.nan_complaint(lines)
    return Finding(NON_FINITE, reading.step, f"the trainer gave up: {line}") if line else None


def _is_complete(reading: Reading) -> bool:
    return reading.steps is not None and reading.step >= reading.steps


def _falls_short(spec: TrialSpec, reading: Reading, curve: Curve) -> bool:
    if reading.steps is None or reading.first_step is None or spec.plan.from_checkpoint:
        return False
    # The steps after the last line are unseen: as many as lie between two lines, less one.
    steps = [step for step, _ in (curve.loss or curve.metric)[-2:]]
    unseen = steps[-1] - (steps[0] if len(steps) > 1 else 0) - 1 if steps else 0
    return reading.step + (reading.first_step == 0) + max(0, unseen) < _NEARLY_ALL * reading.steps


def scored(spec: TrialSpec, outcome: Outcome) -> Outcome:
    """A finished run's score from its curve, unless an evaluation has given one."""
    if outcome.ending is not Ending.FINISHED:
        return outcome
    if spec.plan.from_checkpoint:  # it did not train from the start, so it can only reject
        return replace(outcome, ending=Ending.CUT_SHORT, metric=None)
    return outcome if spec.evaluation else replace(outcome, metric=divergence.score(outcome.curve, spec.reference))


def combine(spec: TrialSpec, outcomes: Sequence[Outcome]) -> Outcome:
    """A trial's outcome from those of its nodes, in order of rank. Any node may be the one that prints the loss."""
    teller = max(outcomes, key=lambda outcome: (bool(outcome.curve.loss), outcome.curve.last_step))
    decider = min(outcomes, key=_precedence)
    metrics = max((outcome.curve.metric for outcome in (teller, *outcomes)), key=len)
    whole = replace(
        decider,
        curve=replace(teller.curve, metric=metrics),
        findings=tuple(dict.fromkeys((*decider.findings, *teller.findings))),
        cost=replace(
            teller.cost, seconds=max(outcome.cost.seconds for outcome in outcomes), devices=spec.request.devices
        ),
        unmatched=tuple(key for key in decider.unmatched if all(key in other.unmatched for other in outcomes)),
        probe=next((outcome.probe for outcome in outcomes if outcome.probe), None),
        nodes=tuple(node for outcome in outcomes for node in outcome.nodes),
    )
    if whole.ending is Ending.FINISHED:
        returned_early = not teller.curve.loss and any(outcome.detail for outcome in outcomes)
        whole = failed(RETURNED_EARLY, whole) if returned_early else scored(spec, replace(whole, detail=""))
    return replace(whole, log_tail="") if whole.metric is not None and not whole.unmatched else whole


def _precedence(outcome: Outcome) -> int:
    """One node's failure makes the others crash or hang, so those explain least."""
    if outcome.ending in (Ending.DIVERGED, Ending.CUT_SHORT):
        return 0
    if outcome.ending in (Ending.CANCELLED, Ending.FINISHED):
        return 5 if outcome.ending is Ending.CANCELLED else 6
    return {Fault.LOST: 2, Fault.CRASH: 3, Fault.HANG: 4}.get(outcome.fault or Fault.CRASH, 1)
