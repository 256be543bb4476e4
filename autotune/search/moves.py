"""The next move: the user's config, then a sampler until a recipe passes, then confirmation."""

from __future__ import annotations

from autotune.search.cost import Purse
from autotune.values.moves import Change, Explore, Move, Run, Verdict, Wait
from autotune.values.problem import Problem
from autotune.values.recipe import Recipe, show_changes
from autotune.values.trial import Ending, History, Plan, Purpose


def leader(problem: Problem, history: History) -> Recipe | None:
    ended = [(t.plan.recipe, t.outcome) for t in history if t.outcome and t.outcome.ending is not Ending.INFRASTRUCTURE]
    failed = {recipe for recipe, outcome in ended if not problem.reference.is_met_by(outcome.metric)}
    passed = [recipe for recipe, _ in ended if recipe not in failed]
    return min(passed, key=lambda recipe: len(recipe.changes_from(problem.start)), default=None)


def next_move(problem: Problem, history: History) -> Move:
    if any(t.outcome is None for t in history):
        return Wait()
    real = [t for t in history if t.outcome and t.outcome.ending is not Ending.INFRASTRUCTURE]
    start, held, room = problem.start, leader(problem, history), Purse(problem, history).affords(then=1)
    seed = problem.seed if problem.has_seed_knob else None
    if held is None:
        if not room:
            return Verdict("not-recovered", start, "No recipe met the reference within the budget.")
        if not real:
            return Run(Plan(start, seed, Purpose.BASELINE, "your config, as it is"))
        return Explore(Plan(start, seed, Purpose.EXPLORE, "the sampler's choice"), problem.space)
    runs = tuple(t.number for t in real if t.plan.recipe == held and t.plan.purpose is Purpose.CONFIRM)
    if len(runs) < problem.confirm_runs and room and seed is not None:
        return Run(Plan(held, seed + len(history), Purpose.CONFIRM, "a fresh seed"))
    changes = tuple(Change(k, start.get(k), v, "part of a passing recipe") for k, v in held.changes_from(start).items())
    if len(runs) >= max(3, problem.confirm_runs):
        return Verdict("recovered", held, "Confirmed on fresh seeds.", changes, runs)
    return Verdict("inconclusive", held, "Met, but not confirmed.", changes, runs)


def answered(problem: Problem, history: History) -> tuple[int, ...]:
    return ()


def known(problem: Problem, history: History) -> tuple[str, ...]:
    held = leader(problem, history)
    return (f"Passed: {show_changes(held, problem.start)}",) if held else ()


def outline(problem: Problem, history: History) -> tuple[str, ...]:
    return (f"It costs at least {1 + problem.confirm_runs} full runs.",)


def warnings(problem: Problem, history: History) -> tuple[str, ...]:
    return () if problem.has_seed_knob else ("There is no seed knob, so no recipe can be confirmed.",)
