"""What the driver asks: the next move, and which running trials no longer matter."""

from __future__ import annotations

from autotune.search.agenda import agenda, running_as
from autotune.search.evidence import Evidence
from autotune.search.verdict import verdict
from autotune.values.moves import Move, Run, Wait
from autotune.values.problem import Problem
from autotune.values.recipe import Recipe
from autotune.values.trial import History, Plan


def next_move(problem: Problem, history: History) -> Move:
    evidence = Evidence(problem, history)
    unwanted = {trial.number for trial in evidence.running}
    for entry in agenda(evidence):
        if (number := running_as(evidence, entry)) is None:
            return Run(entry) if isinstance(entry, Plan) else entry
        unwanted.discard(number)
    return Wait(tuple(sorted(unwanted))) if evidence.running else verdict(evidence)


def answered(problem: Problem, history: History) -> tuple[int, ...]:
    """The running trials whose question has been answered."""
    if all(trial.outcome for trial in history):
        return ()
    evidence = Evidence(problem, history)
    wanted = {running_as(evidence, entry) for entry in agenda(evidence)}
    return tuple(trial.number for trial in evidence.running if trial.number not in wanted)


def leader(problem: Problem, history: History) -> Recipe | None:
    """The smallest recipe that has passed a full run."""
    return Evidence(problem, history).leader
