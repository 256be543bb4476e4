"""Tell a broken set-up or a mistaken pattern from a bad recipe, before the budget is spent on it.

The retry policy is a function of the history alone, so a resumed study goes on with the same count.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from autotune.core.errors import BadInputError, BrokenSetupError
from autotune.core.layout import RunFolder
from autotune.core.trial import NEEDED_PATTERNS, TRAINED, Ending, Fault, History, Outcome, Plan, Trial
from autotune.logs import ONLY_THE_LATEST
from autotune.target import Target

MOST_ATTEMPTS = 5  # at one recipe and seed, when the machines fail
_FAILURES_AT_FIRST = 3  # in a row, while nothing has ever trained
_FAILURES_LATER = 5
_MACHINE_FAULTS = (Fault.BUSY, Fault.HARDWARE, Fault.LOST, Fault.DISK_FULL)


def _attempts(plan: Plan, trials: History) -> list[Outcome]:
    return [t.outcome for t in trials if t.outcome and (t.plan.recipe, t.plan.seed) == (plan.recipe, plan.seed)]


def attributed(plan: Plan, outcome: Outcome, earlier: History) -> Outcome:
    """A failure that may be the machine's or the recipe's is retried once. The second time it is the recipe's."""
    has_finished = any(
        t.outcome.ending is Ending.FINISHED for t in earlier if t.outcome and t.plan.recipe == plan.recipe
    )
    if outcome.fault is Fault.HANG or (outcome.ending is Ending.INVALID and has_finished and not plan.from_checkpoint):
        is_repeat = any(attempt.fault is outcome.fault for attempt in _attempts(plan, earlier))
        return replace(outcome, ending=Ending.INVALID if is_repeat else Ending.INFRASTRUCTURE)
    return outcome


def failures_of_the_setup(trials: History, *, at_the_end: bool = False) -> History:
    """Returns the latest trials if they all failed and their recipes cannot explain it, and else none."""
    counted = [(t, t.outcome) for t in trials if t.outcome and t.outcome.ending in (*TRAINED, Ending.INVALID)]
    trained = [trial.plan.recipe for trial, outcome in counted if outcome.ending in TRAINED]
    if at_the_end and not trained:
        return tuple(trial for trial, _ in counted)
    latest = list(itertools.takewhile(lambda pair: pair[1].fault in (Fault.CRASH, Fault.HANG), reversed(counted)))
    streak = tuple(trial for trial, _ in reversed(latest))
    if at_the_end and any(trial.plan.recipe in trained and not outcome.cost.steps for trial, outcome in latest):
        return streak  # what once trained no longer starts, and nothing has trained since
    failures = len({(trial.plan.recipe, trial.plan.seed) for trial in streak})  # the search repeats each crash once
    if failures < (_FAILURES_LATER if trained else _FAILURES_AT_FIRST):
        return ()
    if not trained:
        return streak if all(trial.outcome for trial in trials) or failures >= _FAILURES_LATER else ()
    shared = set.intersection(*(set(trial.plan.recipe.items()) for trial in streak))
    return streak if any(shared <= set(recipe.items()) for recipe in trained) else ()


def require_working_machines(trial: Trial, trials: History, target: Target, folder: RunFolder) -> None:
    outcome = trial.outcome
    if outcome is None or outcome.ending is not Ending.INFRASTRUCTURE:
        return
    if outcome.attach and outcome.attach.error:
        raise BadInputError(f"{target.path}: {outcome.attach.error}")
    if outcome.fault is Fault.SETUP:
        raise broken("the training command cannot run", trial, folder)
    if outcome.fault is Fault.EVALUATION:
        raise BrokenSetupError(
            f"{outcome.detail}\n{_end_of_log(trial, folder)}\n"
            "Mend trial.evaluate and run the same command: checkpoints in {out} are evaluated without retraining."
        )
    failures = sum(attempt.fault in _MACHINE_FAULTS for attempt in _attempts(trial.plan, trials))
    if outcome.fault in _MACHINE_FAULTS and failures % MOST_ATTEMPTS == 0:  # a resume after a repair gets as many again
        raise broken(f"one trial failed {MOST_ATTEMPTS} times for reasons other than its recipe", trial, folder)


def require_readable_log(trial: Trial, trials: History, target: Target, folder: RunFolder) -> None:
    if trial.outcome is None or trial.outcome.ending is not Ending.FINISHED:
        return
    finished = _finished(trials)
    if missing := [key for key in NEEDED_PATTERNS if all(key in outcome.unmatched for outcome in finished)]:
        fault = "; ".join(f"trial.log.{key} '{getattr(target.patterns, key)}' never matched" for key in missing)
        fault += f". {ONLY_THE_LATEST}" if "metric" in missing else ""
    elif all(outcome.is_unread for outcome in finished):
        key = "loss" if target.reference.take == "curve" else "metric"
        fault = f"reference.metric: the trial gave no {target.reference.metric}; set trial.log.{key}"
    else:
        return
    raise BadInputError(
        f"{target.path}: {fault}.\n{_end_of_log(trial, folder)}\n"
        "Mend the target file and run the same command: this trial is kept, and its log is read again."
    )


def unused_patterns(trials: History, target: Target) -> list[str]:
    finished = _finished(trials)
    unused = set.intersection(*(set(outcome.unmatched) for outcome in finished)) if finished else set()
    return [
        f"trial.log.{key} '{getattr(target.patterns, key)}' never matched in a full run"
        for key in sorted(unused.difference(NEEDED_PATTERNS))
    ]


def _finished(trials: History) -> list[Outcome]:
    return [t.outcome for t in trials if t.outcome and t.outcome.ending is Ending.FINISHED]


def broken(what: str, trial: Trial, folder: RunFolder) -> BrokenSetupError:
    detail = trial.outcome.detail if trial.outcome else ""
    return BrokenSetupError(
        f"{what}: {detail}\n{_end_of_log(trial, folder)}\n{folder.trial(trial.number).command} reruns it by hand. "
        "Once it works, run the same command again: these failures cost none of the budget's trials."
    )


def _end_of_log(trial: Trial, folder: RunFolder) -> str:
    files, tail = folder.trial(trial.number).path, trial.outcome.log_tail if trial.outcome else ""
    if not tail.strip():
        return f"Its files are in {files}."
    return "\n".join([f"The end of its log, in {files}:", *(f"  | {line}" for line in tail.splitlines())])
