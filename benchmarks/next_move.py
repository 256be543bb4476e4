"""The CPU time to choose one trial, as a study grows.

python -m benchmarks.next_move
"""

from __future__ import annotations

import random
import time
from dataclasses import replace

from autotune import search
from autotune.core.curve import MOST_POINTS, Curve
from autotune.core.decisions import Explore
from autotune.core.problem import Budget, Problem
from autotune.core.recipe import Recipe
from autotune.core.reference import Reference
from autotune.core.space import Choices, Range, Subset
from autotune.core.trial import Cost, Ending, History, Outcome, Plan, Purpose, Trial
from autotune.study.sampling import sample

OPS = Subset(tuple(f"op{i}" for i in range(640)))
START = Recipe({"amp_level": "O2", "fp32_ops": (), "lr": 1e-3, "decay": 0.1})
SCHEDULE = {"lr": Range(1e-6, 1, log=True), "decay": Range(0, 1)}
PROBLEM = Problem(Reference("score", "max", (1.0,), 0.01), START, SCHEDULE, Budget(1000), steps=MOST_POINTS)


def _trial(number: int, recipe: Recipe, purpose: Purpose, score: float, dice: random.Random) -> Trial:
    curve = Curve(loss=tuple((step, 1 / step + dice.random() / 100) for step in range(1, MOST_POINTS + 1)))
    outcome = Outcome(Ending.FINISHED, score, cost=Cost(MOST_POINTS, 1, 1), curve=curve)
    return Trial(number, Plan(recipe, 0, purpose, ""), outcome)


def _sampling(count: int, dice: random.Random) -> tuple[Problem, History]:
    recipes = [START, *(START | {"lr": 10 ** dice.uniform(-6, 0), "decay": dice.random()} for _ in range(count - 1))]
    history = tuple(_trial(i, recipe, Purpose.EXPLORE, dice.random() / 2, dice) for i, recipe in enumerate(recipes))
    return replace(PROBLEM, sampler="tpe"), history


def _op_lists(count: int, dice: random.Random) -> tuple[Problem, History]:
    lists = ([op for op in OPS.subset_of if dice.random() < 0.7] for _ in range(count - 2))
    recipes = [START, START | {"amp_level": "O0"}, *(START | {"fp32_ops": ops} for ops in lists)]
    passes = [r["amp_level"] == "O0" or {"op1", "op2"} <= set(r["fp32_ops"]) for r in recipes]
    history = tuple(_trial(i, recipe, Purpose.SHRINK, passes[i], dice) for i, recipe in enumerate(recipes))
    return replace(PROBLEM, space={"amp_level": Choices(("O0", "O2")), "fp32_ops": OPS}), history


def _seconds(problem: Problem, history: History) -> float:
    began = time.process_time()
    move = search.next_move(problem, history)
    if isinstance(move, Explore):
        sample(move, problem, history)
    return time.process_time() - began


def main() -> None:
    print("| Study | 50 trials | 500 trials |\n| --- | --- | --- |")
    for name, make in (("TPE on two ranges", _sampling), ("Lists of 640 candidates", _op_lists)):
        studies = [make(count, random.Random(0)) for count in (50, 500)]
        _seconds(*studies[0])  # imports
        print(f"| {name} | {' | '.join(f'{_seconds(*study):.2f} s' for study in studies)} |")


if __name__ == "__main__":
    main()
