"""Tell a broken set-up or a mistaken pattern from a bad recipe, before the budget is spent on it."""

from __future__ import annotations

import itertools
from collections import Counter
from dataclasses import replace

from autotune.target import Target
from autotune.values.errors import BadInputError, BrokenSetupError
from autotune.values.layout import RunFolder
from autotune.values.recipe import Recipe
from autotune.values.trial import TRAINED, Ending, Fault, History, Outcome, Plan, Trial

MOST_ATTEMPTS = 5  # at one recipe and seed, when the machines fail
_CRASHES_AT_FIRST = 3  # in a row, while nothing has ever trained
_CRASHES_LATER = 5
_VITAL_PATTERNS = ("metric", "loss", "step")  # the others may rightly never match


class Health:
    def __init__(self, target: Target, folder: RunFolder) -> None:
        self._target, self._folder = target, folder
        self._failures: Counter[tuple[Recipe, int | None]] = Counter()

    def sorted_outcome(self, plan: Plan, outcome: Outcome, trials: History) -> Outcome:
        """A recipe that has run to the end before is not invalid, whatever went wrong this time."""
        if outcome.ending is Ending.INVALID and not plan.from_checkpoint:
            earlier = (t.outcome for t in trials if t.plan.recipe == plan.recipe and t.outcome)
            if any(before.ending is Ending.FINISHED for before in earlier):
                return replace(outcome, ending=Ending.INFRASTRUCTURE)
        return outcome

    def require_working_machines(self, trial: Trial, outcome: Outcome) -> None:
        if outcome.ending is not Ending.INFRASTRUCTURE:
            return
        attempt = (trial.plan.recipe, trial.plan.seed)
        self._failures[attempt] += 1
        if outcome.fault is Fault.SETUP:
            raise self.broken("the training command cannot run", trial)
        if outcome.fault is Fault.EVALUATION:
            raise BrokenSetupError(
                f"{outcome.detail}\n{self._end_of_log(trial)}\n"
                "Mend trial.evaluate and run the same command: checkpoints in {out} are evaluated without retraining."
            )
        if self._failures[attempt] >= MOST_ATTEMPTS:
            raise self.broken(f"one trial failed {MOST_ATTEMPTS} times for reasons other than its recipe", trial)

    def require_readable_log(self, trial: Trial, outcome: Outcome, trials: History) -> None:
        others = [t.outcome for t in trials if t.outcome and t.outcome.ending is Ending.FINISHED]
        if outcome.ending is not Ending.FINISHED:
            return
        missing = [key for key in _VITAL_PATTERNS if all(key in other.unmatched for other in others)]
        if missing:
            patterns = self._target.patterns
            fault = "; ".join(f"trial.log.{key} '{getattr(patterns, key)}' never matched" for key in missing)
        elif all(other.is_unread for other in others):
            fault = f"reference.metric: the trial gave no {self._target.reference.metric}; set trial.log.metric"
        else:
            return
        raise BadInputError(
            f"{self._target.path}: {fault}.\n{self._end_of_log(trial)}\n"
            "Mend the target file and run the same command: this trial is kept, and its log is read again."
        )

    def idle_patterns(self, trials: History) -> list[str]:
        full_runs = [t.outcome for t in trials if t.outcome and t.outcome.ending is Ending.FINISHED]
        idle = set.intersection(*(set(outcome.unmatched) for outcome in full_runs)) if full_runs else set()
        return [
            f"trial.log.{key} '{getattr(self._target.patterns, key)}' never matched in a full run"
            for key in sorted(idle.difference(_VITAL_PATTERNS))
        ]

    def broken(self, what: str, trial: Trial) -> BrokenSetupError:
        detail = trial.outcome.detail if trial.outcome else ""
        return BrokenSetupError(
            f"{what}: {detail}\n{self._end_of_log(trial)}\n"
            f"{self._folder.trial(trial.number).command} reruns it by hand. "
            "Once it works, run the same command again: these failures cost none of the budget's trials."
        )

    def _end_of_log(self, trial: Trial) -> str:
        files, tail = self._folder.trial(trial.number).path, trial.outcome.log_tail if trial.outcome else ""
        if not tail.strip():
            return f"Its files are in {files}."
        return "\n".join([f"The end of its log, in {files}:", *(f"  | {line}" for line in tail.splitlines())])


def blameless_crashes(trials: History, *, at_the_end: bool = False) -> History:
    """The latest trials, if they all failed and their recipes cannot explain it."""
    told = [(t, t.outcome) for t in trials if t.outcome and t.outcome.ending in (*TRAINED, Ending.INVALID)]
    trained = [trial.plan.recipe for trial, outcome in told if outcome.ending in TRAINED]
    if at_the_end and not trained:
        return tuple(trial for trial, _ in told)
    latest = itertools.takewhile(lambda pair: pair[1].fault is Fault.CRASH, reversed(told))
    streak = tuple(trial for trial, _ in latest)[::-1]
    if len(streak) < (_CRASHES_LATER if trained else _CRASHES_AT_FIRST):
        return ()
    if not trained:
        return streak if all(trial.outcome for trial in trials) or len(streak) >= _CRASHES_LATER else ()
    shared = set.intersection(*(set(trial.plan.recipe.items()) for trial in streak))
    return streak if any(shared <= set(recipe.items()) for recipe in trained) else ()
