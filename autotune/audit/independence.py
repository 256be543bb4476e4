"""No trial begins where another run ended, or is scored on another run's weights."""

from __future__ import annotations

import math
from collections import Counter
from itertools import chain, combinations

from autotune.audit.facts import Facts, TrainedRun
from autotune.core.files import RESULT, is_checkpoint, is_resumable, without_numbers
from autotune.core.trial import TRAINED, Ending, Fault

_FIX = (
    "Send the trainer's checkpoints to {out}, which is each trial's own, or turn its resuming off. "
    "Then start again with another --out."
)


def independence(facts: Facts) -> str | None:
    runs = [run for run in facts.ours if not run.plan.from_checkpoint]
    ended = (TrainedRun(t.number, t.plan, t.outcome) for t in facts.history if t.outcome)
    voided = [run for run in ended if run.outcome.ending not in TRAINED]
    writers = {path: run for run in voided for path in run.outcome.files.written}
    written = Counter(name for run in runs + voided for name in set(map(without_numbers, run.outcome.files.written)))
    previous = None
    for run in runs:
        read = [path for path in run.outcome.files.read_first if path in writers]
        sources = Counter(name for name, _ in {(without_numbers(path), writers[path].number) for path in read})
        for path in read:
            # A data cache or a downloaded model is written once, a list of past runs is read whole,
            # and a counter of runs leaves the loss alone.
            is_handed_on = written[without_numbers(path)] > 1 and sources[without_numbers(path)] == 1
            signs = (is_checkpoint(path), is_resumable(path), is_handed_on, _skips_training(run, runs[0]))
            if sum(signs) >= 2 or _skips_a_stage(run, writers[path]):
                return f"{run.name} read {path}, a checkpoint that {writers[path].name} had written. {_FIX}"
        if previous and _continues(run, previous, runs[0]):
            step, loss = run.outcome.curve.loss[0]
            return (
                f"{run.name} began at step {step} with a loss of {loss:.4g}, where {previous.name} had left off: "
                f"it resumed from an earlier trial's checkpoint. {_FIX}"
            )
        writers |= dict.fromkeys(run.outcome.files.written, run)
        previous = run if run.outcome.ending is Ending.FINISHED else previous
    return None


def earlier_run(facts: Facts) -> str | None:
    """A trial must not take up what a run from before the study left behind."""
    runs = [run for run in facts.ours if not (run.plan.from_checkpoint or facts.problem.reference.window)]
    fix = "Move that out of the trainer's way, or send its output to {out}. Then start again with another --out."
    for run in runs:
        if line := run.outcome.files.skipped:
            return f"{run.name} went on from an earlier run's checkpoint, as its log says: '{line}'. {fix}"
        if path := run.outcome.files.leftover:
            return f"{run.name} read {path}, a checkpoint from before the study, and may be scored on it. {fix}"
    scored = [run.outcome for run in runs if run.outcome.metric not in (None, 0, 1, 100)]
    for a, b in combinations(scored, 2):
        if a.metric != b.metric or a.curve.loss == b.curve.loss:
            continue
        # Scores on a small test set can tie, so weights count only for a job that saves none of its own.
        saves_nothing = len(b.curve.metric) == 1 and not any(map(is_checkpoint, (*b.saved, *b.files.written)))
        for path in b.files.older:
            if path not in b.files.written and (RESULT.search(path) or saves_nothing):
                return (
                    f"Two trials trained differently and have the very same score, {a.metric:.6g}, which may come from "
                    f"{path}, a file from before the study. {fix}"
                )
    return None


def checkpoint_read_back(facts: Facts) -> str | None:
    """A checkpoint outside the trials' folders that the trainer also reads. Trials side by side could swap it."""
    shared = (t.outcome.files.shared[0] for t in facts.history if t.outcome and t.outcome.fault is Fault.SHARED_FILE)
    read = (path for run in facts.runs for path in run.outcome.files.read if is_checkpoint(path))
    return next(chain(shared, read), None)


def _skips_a_stage(run: TrainedRun, writer: TrainedRun) -> bool:
    ours, theirs = (each.outcome.stages * bool(each.outcome.curve.loss) for each in (run, writer))
    return run.outcome.ending is Ending.FINISHED and ours < theirs


def _starts_trained(run: TrainedRun, first: TrainedRun) -> bool:
    """Its first loss is nearer to the first trial's last than to that one's first, or it trained nothing."""
    if first.loss_range is None or not run.outcome.curve.loss:
        return first.loss_range is not None and run.outcome.ending is Ending.FINISHED
    start, end = first.loss_range
    # After a whole epoch a better recipe can be that far ahead, so the first trial must have reported early.
    reports_early = len(first.outcome.curve.loss) >= 20 or _starts_late(run, first)
    return reports_early and 0 < end < 0.7 * start and run.outcome.curve.loss[0][1] < (start + end) / 2


def _skips_training(run: TrainedRun, first: TrainedRun) -> bool:
    """Its opening losses are all as low as the first trial's last, and it has no greater fall still to come.

    One low loss is not enough: an easy batch or a higher LR gives that too.
    """
    if not (first.loss_range and _starts_trained(run, first)):
        return False
    if not run.loss_range or _starts_late(run, first):
        return True
    fresh, ours = ([value for _, value in each.outcome.curve.loss[:3]] for each in (first, run))
    start, end = min(fresh), first.loss_range[1]
    falls_further = 2 * run.loss_range[1] * start < end * max(ours)
    return max(ours) < end + 0.1 * (start - end) and not falls_further


def _starts_late(run: TrainedRun, first: TrainedRun) -> bool:
    return run.outcome.curve.loss[0][0] > first.outcome.curve.loss[1][0] + first.outcome.curve.last_step / 10


def _continues(run: TrainedRun, previous: TrainedRun, first: TrainedRun) -> bool:
    """By the curves alone, for a checkpoint that lies where no write is seen."""
    if not (run.loss_range and previous.loss_range and first.loss_range and _starts_trained(run, first)):
        return False
    (start, end), before, fresh = run.loss_range, previous.loss_range[1], first.loss_range[0]
    if _starts_late(run, first):
        return True
    # A loss that is only printed on another scale would fall by the same factor again.
    falls_less = end > 0 and start > 0 and math.log(start / end) < math.log(fresh / first.loss_range[1]) / 2
    return run.outcome.ending is Ending.FINISHED and falls_less and abs(start - before) < 0.1 * (fresh - before)
