"""The order of the stages, the budget's say in it, and the next move that follows.

The schedule lists the trials that are worth running, the most useful first, and includes those that already run.
One worker takes the first entry. More workers go down the list, as if the entries above had failed.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from autotune.core.decisions import Explore, Move, Run, Wait
from autotune.core.problem import Problem
from autotune.core.recipe import Recipe
from autotune.core.trial import History, Plan, Purpose
from autotune.search.confirmation import FEWEST_RUNS, Confirmation
from autotune.search.observations import Observations
from autotune.search.plans import other_seeds, trial
from autotune.search.stages.find import baseline, find, make_room
from autotune.search.stages.shrink import shrink
from autotune.search.state import State, Status
from autotune.search.verdict import verdict

Entry = Plan | Explore

_UNDECIDED_RECIPES = 2  # after this many, the noise is at fault and no other recipe will do better


def running_as(runs: Observations, entry: Entry) -> int | None:
    """The number of the running trial that answers this entry's question."""
    if isinstance(entry, Explore):
        return None
    for other in runs.running:
        confirms = Purpose.CONFIRM in (entry.purpose, other.plan.purpose)
        if other.plan is entry or (other.plan.recipe == entry.recipe and not confirms):
            return other.number
    return None


def _admitted(state: State, entries: Iterable[Entry], reserve: int) -> Iterator[Entry]:
    """The gate that every proposal passes: its recipe may run, and the budget holds it and `reserve` full runs."""
    # A guess beside a running trial may be wasted, so it must leave room for the search to go on without it.
    spare = 2 * reserve * (bool(state.runs.running) and state.problem.sampler == "guided")
    for entry in entries:
        plan = entry.plan if isinstance(entry, Explore) else entry
        may_run = plan.purpose is Purpose.CONFIRM or state.may_run(plan.recipe)
        if running_as(state.runs, entry) is not None or (may_run and state.budget.affords(plan, then=reserve + spare)):
            yield entry


def incumbent(state: State) -> Recipe | None:
    """The recipe to shrink and confirm: the smallest, unless the budget has to fall back on a surer one."""
    recipes = [recipe for recipe in state.candidates if state.confirmation(recipe) is not Confirmation.UNDECIDED]
    for recipe in recipes:
        started = sum(plan.recipe == recipe for plan in state.runs.running_for(Purpose.CONFIRM))
        seen = state.confirming(recipe)
        needed = max(1, state.problem.full_confirming_runs - len(seen.full) - len(seen.short)) - started
        if seen.result is Confirmation.CONFIRMED or needed <= 0 or state.budget.affords(then=needed):
            return recipe
    return next(iter(recipes), None)


def _is_too_noisy(state: State) -> bool:
    confirmations = [state.confirmation(recipe) for recipe in state.candidates]
    fewer = state.problem.full_confirming_runs < FEWEST_RUNS
    return confirmations.count(Confirmation.UNDECIDED) >= (1 if fewer else _UNDECIDED_RECIPES)


def _may_overturn(state: State, recipe: Recipe) -> list[Plan]:
    """Runs under way that may replace the recipe, or that bear on it while only short runs have chosen it."""
    space, plans = state.space, [trial.plan for trial in state.runs.running]
    slowdown = space.size(recipe).slowdown
    smaller = [p for p in plans if p.purpose is Purpose.REMEDY and space.size(p.recipe).slowdown < slowdown]
    if state.status(recipe) is not Status.SURVIVED:
        return smaller
    purposes = [Purpose.REMEDY] * (space.hyperparameters(recipe) != state.start)
    purposes += [Purpose.CONTROL] * any(slowdown)
    return smaller + [plan for plan in plans if plan.purpose in purposes and not plan.until]


def _confirm(state: State, recipe: Recipe) -> Iterator[Plan]:
    """Runs of the frozen recipe, on seeds that played no part in choosing it."""
    problem, seen = state.problem, state.confirming(recipe)
    if not problem.can_confirm or seen.result is not Confirmation.OPEN:
        return
    begun = [plan for plan in state.runs.running_for(Purpose.CONFIRM) if plan.recipe == recipe]
    # Once a full run has passed, a slow start proves nothing, so no later full run is stopped for one.
    is_unproven = state.status(recipe) is not Status.PASSED and not begun
    unfinished = [plan for plan in state.runs.unfinished.values() if plan.recipe == recipe and plan not in begun]
    begun += [replace(plan, why="a confirming run again, on a seed that has no clear result") for plan in unfinished]
    yield from begun
    full_begun = sum(plan.until is None for plan in begun)
    full, short = max(0, seen.full_left - full_begun), max(0, seen.short_left - len(begun) + full_begun)
    if seen.obstacle or full + short > state.budget.trials:  # A budget of few trials is better spent on full runs.
        # Once the result is close, spare workers take all the seeds that it may need.
        full, short = (seen.fewest if len(seen.full) < seen.fewest else seen.most) - len(seen.full) - full_begun, 0
    fresh, probe = other_seeds(problem, {trial.plan.seed for trial in state.history}), state.space.is_probed(recipe)
    for place, until in enumerate([None] * full + [seen.until] * short):
        why = f"a {'short ' * bool(until)}confirming run, on {'your own seed' if problem.same_seed else 'a fresh seed'}"
        why += f": {seen.obstacle}" if seen.obstacle and (seen.full or begun or place) else ""
        seed, may_stop = None if problem.same_seed else next(fresh), bool(until) or (is_unproven and not place)
        yield Plan(recipe, seed, Purpose.CONFIRM, why, until, probe=probe, stop_if_behind=may_stop)


def _improve_and_confirm(state: State, recipe: Recipe, reserve: int) -> Iterator[Entry]:
    pending = _may_overturn(state, recipe)
    yield from pending
    is_searching = any(plan.purpose is Purpose.REMEDY for plan in pending)
    is_confirmed = state.confirmation(recipe) is Confirmation.CONFIRMED
    is_unproven = state.status(recipe) is Status.SURVIVED
    smaller = chain(baseline(state), () if is_confirmed else make_room(state), shrink(state, recipe))
    # A recipe that has only survived may yet fail its first full run, which must leave enough to confirm another.
    for entry in _admitted(state, smaller, reserve + is_unproven):
        is_searching = True
        yield entry
    if is_searching:
        return
    seen = state.confirming(recipe)
    is_doubtful = is_unproven and seen.is_unstable and not state.runs.unfinished
    if is_doubtful and (state.runs.is_running(recipe) or state.budget.affords(then=seen.fewest + 1)):
        why = "a full run on your own seed, where the fault is known to show: the recipe may be unstable"
        yield replace(trial(state, recipe, Purpose.SHRINK, why), seed=None)
    elif confirming := list(_confirm(state, recipe)):
        yield from _admitted(state, confirming, 0)
    elif is_unproven:
        full_run = trial(state, recipe, Purpose.SHRINK, "a full run, since a short one cannot pass a recipe")
        yield from _admitted(state, [full_run], 0)


def schedule(state: State) -> Iterator[Entry]:
    """The trials that are worth running. There are none when it is time for the verdict."""
    if _is_too_noisy(state):
        return
    if state.problem.awaits_start:  # no change can be named until the first run has shown the script's own values
        yield from _admitted(state, baseline(state), 0)
        return
    reserve = state.problem.full_confirming_runs if state.problem.can_confirm else 0
    if (recipe := incumbent(state)) is not None:
        yield from _improve_and_confirm(state, recipe, reserve)
    elif state.candidates:
        yield from _admitted(state, chain(make_room(state), find(state)), reserve)
    else:  # with nothing to confirm, the reserve may as well go on looking
        yield from _admitted(state, baseline(state), 0)
        yield from _admitted(state, find(state), reserve if state.runs.running else 0)


def next_move(problem: Problem, history: History) -> Move:
    state = State(problem, history)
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
    state = State(problem, history)
    wanted = {running_as(state.runs, entry) for entry in schedule(state)}
    return tuple(trial.number for trial in state.runs.running if trial.number not in wanted)


def leader(problem: Problem, history: History) -> Recipe | None:
    """The smallest recipe that has passed a full run."""
    return State(problem, history).leader
