"""How a trial ended, from what was seen of it. A run counts as finished only when nothing says otherwise."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from autotune import scoring
from autotune.core.curve import Curve
from autotune.core.findings import NON_FINITE, Finding
from autotune.core.reference import EARLY_STOP
from autotune.core.spec import JobSpec, ReplaySpec, TrialSpec
from autotune.core.trial import TRAINED, Ending, Fault, Outcome
from autotune.worker import attach, failures
from autotune.worker.failures import Cause
from autotune.worker.monitor import Account, TrialMonitor
from autotune.worker.supervised import Exit

_FEWEST_FOR_A_PLATEAU = 4
_OF_THE_RECIPE = (Fault.REFUSED, Fault.CRASH, Fault.OUT_OF_MEMORY)

RETURNED_EARLY = Cause(
    Fault.SETUP,
    "the command returned while its ranks were still running. Give msrun --join=True, or set `trial.wait: all`, "
    "with `trial.log.files` if the ranks write to files",
)


def failed(cause: Cause, base: Outcome | None = None) -> Outcome:
    ending = Ending.INVALID if cause.fault in _OF_THE_RECIPE else Ending.INFRASTRUCTURE
    return replace(base or Outcome(ending), ending=ending, metric=None, fault=cause.fault, detail=cause.line)


def judge(spec: TrialSpec, monitor: TrialMonitor, how: Exit, read_lines: Callable[[], Sequence[str]]) -> Outcome:
    """One node's outcome, not yet scored. `read_lines` gives the ends of every rank's log."""
    seen = Outcome(
        Ending.FINISHED, None, monitor.findings, curve=monitor.curve, probe=monitor.probe, attach=monitor.attach
    )
    run, seen = monitor.leader, replace(seen, reading=monitor.reading, stages=monitor.stages)
    if monitor.stop or how.cancelled:
        return replace(seen, ending=monitor.stop or Ending.CANCELLED)
    seen = replace(seen, unmatched=monitor.unmatched, counts_steps=run.counts_steps)
    trained, is_complete = run.first_step is not None, run.steps is not None and run.step >= run.steps
    lines = () if is_complete and how == Exit() else read_lines()
    known = failures.signature(lines, refusals=spec.read.refusals, trained=trained)
    if how.cause:
        return failed(known if known and how.cause.fault is Fault.HANG else how.cause, seen)

    # A helper that a script left in the background may fail harmlessly, but only a complete run shows that.
    code = how.code or (0 if is_complete else how.rank_code)
    if run.steps:
        length = spec.reference.window[1] if spec.reference.window else run.steps
        short = not spec.plan.from_checkpoint and not scoring.is_whole(seen.curve, length)
    else:  # A traceback at the end of the log is then the only sign that the run was cut off.
        short = failures.ends_in_traceback(lines)
    if not known and (finding := _non_finite_ending(run, lines if code or short else ())):
        return replace(seen, ending=Ending.DIVERGED, findings=(finding, *seen.findings), unmatched=())
    if code:
        return failed(failures.classify_exit(code, lines, refusals=spec.read.refusals, trained=trained), seen)
    if how.left_running and (short or not trained):
        for_combine = spec.launch.request.nodes > 1 and not trained  # this node may never print: the others will tell
        return replace(seen, detail=RETURNED_EARLY.line) if for_combine else failed(RETURNED_EARLY, seen)
    return _judge_clean_exit(spec, run, seen, lines, known) if short or not trained else seen


def _judge_clean_exit(
    spec: TrialSpec, run: Account, seen: Outcome, lines: Sequence[str], known: Cause | None
) -> Outcome:
    """Judges an exit 0 after too few steps. Scripts swallow errors, and msrun exits 0 when it is interrupted."""
    raised = failures.exception(lines)
    if run.first_step is None and not raised:
        return seen  # a log that we cannot read, or a node that prints nothing
    if known:
        return failed(known, seen)
    if not raised and _stopped_by_design(spec, seen.curve, lines):
        return seen
    where = "before any step" if run.first_step is None else f"at step {run.step}"
    where += f" of {run.steps}" if run.steps and run.first_step is not None else ""
    fix = "leave `trial.steps` out" if spec.steps else f"add `accept: [{EARLY_STOP}]` to the target file"
    advice = raised or f"if the trainer stops early by design, {fix}"
    return failed(Cause(Fault.CRASH, f"the command exited with status 0 {where}: {advice}"), seen)


def _stopped_by_design(spec: TrialSpec, curve: Curve, lines: Sequence[str]) -> bool:
    """Early stopping follows an evaluation. A length that the user stated holds, and so does a curve's."""
    if spec.steps or spec.reference.take == "curve" or not (spec.launch.evaluation or curve.ends_with_evaluation):
        return False
    # Stopping by patience always ends on a plateau, whatever language the trainer says it in.
    has_levelled = len(curve.metric) >= _FEWEST_FOR_A_PLATEAU and not scoring.was_improving(curve, spec.reference)
    return spec.reference.may_stop_early or has_levelled or failures.announces_early_stop(lines)


def _non_finite_ending(run: Account, lines: Sequence[str]) -> Finding | None:
    loss = run.last_loss
    if loss and not math.isfinite(loss.value):
        return Finding(NON_FINITE, loss.step, f"the last loss, at step {loss.step}, is {loss.value}")
    line = failures.nan_message(lines)
    return Finding(NON_FINITE, run.step, f"the trainer gave up: {line}") if line else None


def with_attach_checked(spec: TrialSpec, outcome: Outcome) -> Outcome:
    """Fails a trial whose changes were not seen to act. It needs the whole trial, since only one node reports."""
    report = outcome.attach
    if report is None or outcome.ending in (Ending.CANCELLED, Ending.INFRASTRUCTURE):
        return outcome
    # A script may give up on its first loss, before the update that attach waits for. Another recipe may get there.
    gave_up = outcome.ending is Ending.DIVERGED and len(outcome.curve.loss) <= 1 and bool(report.imported)
    trained = outcome.ending in TRAINED and not gave_up
    if cause := attach.cause_at_end(spec, report, trained=trained):
        return failed(cause, outcome)
    if trained or report.detached:
        return replace(outcome, attach=attach.with_unreached_knobs(report))
    if outcome.fault is Fault.CRASH and spec.stop.needs_hooks and not (report.saw_training or attach.changes_in(spec)):
        return failed(Cause(Fault.SETUP, f"before any training step, {outcome.detail}"), outcome)  # no knob acts there
    return outcome


def scored(spec: TrialSpec, outcome: Outcome) -> Outcome:
    if outcome.ending is not Ending.FINISHED:
        return outcome
    if spec.plan.from_checkpoint:  # it did not train from the start, so it can only reject
        return replace(outcome, ending=Ending.CUT_SHORT, metric=None)
    return scoring.scored(outcome, spec.reference, spec.steps, by_evaluation=bool(spec.launch.evaluation))


def combine(spec: JobSpec, outcomes: Sequence[Outcome]) -> Outcome:
    """A trial's outcome from those of its nodes, in order of rank. Any node may be the one that prints the loss."""
    decisive = min(outcomes, key=_precedence)
    if isinstance(spec, ReplaySpec):
        return decisive
    reporter = max(outcomes, key=lambda outcome: (bool(outcome.curve.loss), outcome.curve.last_step))
    scorer = max((outcome.curve for outcome in (reporter, *outcomes)), key=lambda curve: len(curve.metric))
    curve = scorer if scorer is reporter.curve else scoring.with_metric(reporter.curve, scorer.metric)
    whole = replace(
        decisive,
        curve=replace(curve, rivals=scorer.rivals),
        counts_steps=reporter.counts_steps,
        reading=reporter.reading,
        files=replace(outcomes[0].files, restored=tuple(s for each in outcomes for s in each.files.restored)),
        saved=outcomes[0].saved,
        stages=reporter.stages,
        inherited=reporter.inherited,
        checkpoint=reporter.checkpoint,
        findings=tuple(dict.fromkeys((*decisive.findings, *reporter.findings))),
        cost=replace(
            reporter.cost,
            seconds=max(each.cost.seconds for each in outcomes),
            devices=spec.launch.request.devices,
        ),
        unmatched=tuple(key for key in decisive.unmatched if all(key in other.unmatched for other in outcomes)),
        probe=next((outcome.probe for outcome in outcomes if outcome.probe), None),
        nodes=tuple(node for outcome in outcomes for node in outcome.nodes),
        attach=attach.merged([outcome.attach for outcome in outcomes if outcome.attach]),
    )
    whole = with_attach_checked(spec, whole)
    if whole.ending is Ending.FINISHED:
        returned_early = not reporter.curve.loss and any(outcome.detail for outcome in outcomes)
        whole = failed(RETURNED_EARLY, whole) if returned_early else scored(spec, replace(whole, detail=""))
    return replace(whole, log_tail="") if whole.metric is not None and not whole.unmatched else whole


def _precedence(outcome: Outcome) -> int:
    """The lowest explains the trial's ending. One node's failure makes the others crash or hang, so those come late."""
    if outcome.ending in (Ending.DIVERGED, Ending.CUT_SHORT):
        return 0
    if outcome.ending in (Ending.CANCELLED, Ending.FINISHED):
        return 5 if outcome.ending is Ending.CANCELLED else 6
    return {Fault.LOST: 2, Fault.CRASH: 3, Fault.HANG: 4}.get(outcome.fault or Fault.CRASH, 1)
