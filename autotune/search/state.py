"""What a stage is given: the history, read in three steps, each of which builds on the one before."""

from __future__ import annotations

from dataclasses import dataclass

from autotune.core.problem import Problem
from autotune.core.recipe import Recipe
from autotune.core.trial import History
from autotune.search.assessment import Assessment
from autotune.search.cost import RemainingBudget
from autotune.search.observations import Observations
from autotune.search.ranking import Ranking, rank
from autotune.search.space import SearchSpace


@dataclass(frozen=True)
class State:
    problem: Problem
    history: History
    start: Recipe  # the user's config
    space: SearchSpace
    budget: RemainingBudget
    runs: Observations
    assessment: Assessment
    ranking: Ranking


def state_of(problem: Problem, history: History) -> State:
    space, budget = SearchSpace(problem, history), RemainingBudget(problem, history)
    runs = Observations(problem, history, space)
    assessment = Assessment(problem, space, runs)
    return State(
        problem, history, problem.start, space, budget, runs, assessment, rank(problem, space, runs, assessment)
    )
