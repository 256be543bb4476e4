"""What the driver asks: the next move, and which running trials no longer matter."""

from __future__ import annotations

from dataclasses import replace

from autotune.core.decisions import Move, Run, Wait
from autotune.core.problem import Problem
from autotune.core.recipe import Recipe
from autotune.core.trial import History, Plan
from autotune.search.schedule import running_as, schedule
from autotune.search.state import state_of
from autotune.search.verdict import verdict


def next_move(problem: Problem, history: History) -> Move:
    state = state_of(problem, history)
    if any(state.runs.must_run_alone(trial.plan) for trial in state.runs.running):
        return Wait()
    unwanted = {trial.number for trial in state.runs.running}
    for entry in schedule(state):
        if (number := running_as(state.runs, entry)) is None:
            if not isinstance(entry, Plan):
                return entry
            if not state.runs.must_run_alone(entry):
                return Run(entry)
            return Wait() if state.runs.running else Run(replace(entry, why="again, and alone, since it crashed once"))
        unwanted.discard(number)
    return Wait(tuple(sorted(unwanted))) if state.runs.running else verdict(state)


def answered(problem: Problem, history: History) -> tuple[int, ...]:
    """The running trials whose question has been answered."""
    if all(trial.outcome for trial in history):
        return ()
    state = state_of(problem, history)
    wanted = {running_as(state.runs, entry) for entry in schedule(state)}
    return tuple(trial.number for trial in state.runs.running if trial.number not in wanted)


def leader(problem: Problem, history: History) -> Recipe | None:
    """The smallest recipe that has passed a full run."""
    return state_of(problem, history).ranking.leader
