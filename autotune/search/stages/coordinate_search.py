"""When precision is not the fault: move one knob at a time from the best recipe so far."""

from __future__ import annotations

import math
from collections.abc import Iterator
from statistics import fmean

from autotune.core.recipe import WARMUP, Recipe, show_value
from autotune.search.observations import NEAR, Grade, Observation, Observations
from autotune.search.plans import Idea
from autotune.search.space import SPEED, nearest
from autotune.search.state import State

_LR_STEP = 3.0  # the usual spacing of an LR sweep
# Too high an LR fails early and cheaply, while too low a one takes a full run to show. So leaps upward are bolder.
_LR_LEAP_UP, _LR_LEAP_DOWN = 30.0, 10.0
_ALMOST, _STOPPED, _BROKEN = 1.3, 3.0, 1e4  # shortfalls, in tolerances


def _penalty_of(run: Observation, length: int | None) -> float:
    """The shortfall in tolerances, or a guess at it: the sooner a run was stopped, the worse."""
    if run.is_full_run:
        return min(run.shortfall, _BROKEN)
    earliness = max(1.0, (length or 10 * run.step) / run.step)
    return min(_STOPPED * earliness, _BROKEN) if run.grade is Grade.BEHIND else _BROKEN * (1 + math.log(earliness))


def penalty(runs: Observations, recipe: Recipe) -> float:
    judged = [run for run in runs.of(recipe) if run.is_full_run or run.failed]
    values = [_penalty_of(run, runs.length) for run in judged]
    # A guess may flatter. Running a recipe to its end must not put it behind those that have only the guess.
    return (min if any(run.grade is Grade.BEHIND for run in judged) else fmean)(values) if judged else math.inf


def is_better(new: float, old: float) -> bool:
    """Whether a penalty is lower by more than another seed would explain."""
    return new < min(old - 0.5, old * 0.85)


def best_like(state: State, root: Recipe) -> Recipe:
    """The best recipe as fast as `root`. A later one takes over only if it is clearly better."""
    best, least = root, penalty(state.runs, root)
    for recipe in state.runs.by_recipe:
        is_as_fast = all(recipe.get(knob) == root.get(knob) for knob in SPEED)
        if is_as_fast and is_better(value := penalty(state.runs, recipe), least) and state.space.offers(recipe):
            best, least = recipe, value
    return best


def _lrs_beside(state: State, centre: Recipe, *, up: bool) -> tuple[list[float], float | None]:
    """The open LRs on one side of the centre's, nearest first, up to the next that is known; and that one."""
    knob, at = state.space.lr, centre.number(state.space.lr)
    lrs = {*state.space.numbers(knob), state.start.number(knob)}
    side = sorted((lr for lr in lrs if 0 < lr != at and (lr > at) == up), reverse=not up)
    known = next((lr for lr in side if not state.is_open(centre | {knob: lr})), None)
    return side[: side.index(known)] if known else side, known


def _next_lr(state: State, centre: Recipe, *, up: bool) -> float | None:
    (side, known), at = _lrs_beside(state, centre, up=up), centre.number(state.space.lr)
    if not side:
        return None
    if known:
        is_fine_enough = max(known / at, at / known) < 1.2 * _LR_STEP and penalty(state.runs, centre) > NEAR
        return None if is_fine_enough else nearest(side, math.sqrt(at * known) * (0.99 if up else 1.01))
    step = at * _LR_STEP if up else at / _LR_STEP
    if any(_lrs_beside(state, centre, up=not up)) or penalty(state.runs, centre) < _ALMOST:
        return nearest(side, step)
    # The space lies wholly to one side, so halve it.
    middle = math.sqrt(step * side[-1])
    return nearest(side, min(middle, at * _LR_LEAP_UP) if up else max(middle, at / _LR_LEAP_DOWN))


def _lr_moves(state: State, centre: Recipe) -> list[Idea]:
    knob, at = state.space.lr, centre.number(state.space.lr)
    if at <= 0:
        return _along(state, centre, knob)
    own, has = state.start.number(knob) or at, state.runs.has
    up_first = not has(centre, Grade.BROKE) and (at > own or (at == own and has(centre, Grade.BEHIND)))
    reasons = {True: "try a higher LR, in case it learns too slowly", False: "try a lower LR, in case it is unstable"}
    steps = ((_next_lr(state, centre, up=up), up) for up in (up_first, not up_first))
    return [(centre | {knob: lr}, reasons[up]) for lr, up in steps if lr]


def _along(state: State, centre: Recipe, knob: str) -> list[Idea]:
    values = state.space.alternatives(centre, knob)
    return [(centre | {knob: value}, f"see what {knob}={show_value(value)} does") for value in values]


def schedule_moves(state: State, centre: Recipe) -> list[Idea]:
    lrs, warmups = _lr_moves(state, centre), _along(state, centre, WARMUP)
    why = "a longer warm-up steadies the first steps"
    longer = [(recipe, why) for recipe, _ in warmups if recipe.number(WARMUP) > centre.number(WARMUP)]
    # If lowering the LR helped, the trouble is instability, and a warm-up treats that without slowing the rest.
    is_unstable = centre.number(state.space.lr) < state.start.number(state.space.lr)
    return longer + lrs + warmups if is_unstable else lrs + longer + warmups


def moves(state: State, centre: Recipe) -> list[Idea]:
    """The schedule first, unless another LR has made no difference while other knobs wait."""
    others = [move for knob in state.space.unfamiliar for move in _along(state, centre, knob)]
    tried = [recipe for recipe in state.runs.by_recipe if list(recipe.changes_from(centre)) == [state.space.lr]]
    is_level = tried and not any(is_better(penalty(state.runs, centre), penalty(state.runs, r)) for r in tried)
    return others + schedule_moves(state, centre) if is_level else schedule_moves(state, centre) + others


def all_at_once(state: State, centre: Recipe) -> Iterator[Idea]:
    """Knobs that did nothing singly may be needed together. Shrinking takes out those that are not."""
    start = state.start
    others = {knob: state.space.alternatives(start, knob) for knob in (WARMUP, *state.space.unfamiliar)}
    changes = {knob: values[0] for knob, values in others.items() if values and centre.get(knob) == start.get(knob)}
    if len(changes) > 1:
        yield centre | changes, f"{', '.join(changes)} changed together, since none helped alone"
