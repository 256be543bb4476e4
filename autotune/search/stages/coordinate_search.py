"""When precision is not the fault: move one knob at a time from the best recipe so far."""

from __future__ import annotations

import math
from collections.abc import Iterator
from statistics import fmean

from autotune.core.curve import are_identical
from autotune.core.recipe import WARMUP, Recipe, Value, number, show_value
from autotune.search.observations import NEAR, Grade, Observation, Observations
from autotune.search.plans import Idea
from autotune.search.space import SPEED
from autotune.search.stages.remedies import alternatives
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


class _Line:
    """The values of one numeric knob around a centre, with what is known at each."""

    def __init__(self, state: State, centre: Recipe, knob: str) -> None:
        values = (*state.space.values(knob), state.start.get(knob), centre.get(knob))
        self.values: dict[float, Value] = {x: value for value in values if (x := number(value)) is not None}
        recipes = {x: centre | {knob: value} for x, value in self.values.items()}
        self.open = sorted(x for x, recipe in recipes.items() if state.assessment.is_open(recipe))
        self.known = sorted(x for x in recipes if x not in self.open)
        self.at = number(centre.get(knob))
        self.penalty = penalty(state.runs, centre)
        worse = (
            is_better(self.penalty, penalty(state.runs, recipes[x])) for x in self.known if state.runs.of(recipes[x])
        )
        self.has_slope = any(worse)
        curves = [run.outcome.curve for x in self.known for run in state.runs.of(recipes[x])[:1]]
        self.shows_nothing = len(curves) > 1 and all(are_identical(curves[0], curve) for curve in curves[1:])

    def beside(self, up: bool) -> tuple[list[float], float | None]:
        """The open values between the centre and the next known one, nearest first; and that one."""
        at = self.at or 0.0
        bound = next((x for x in sorted(self.known, reverse=not up) if x != at and (x > at) == up), None)
        side = [x for x in self.open if (x > at) == up and (bound is None or (x < bound) == up)]
        return side if up else side[::-1], bound

    def widest_gap(self) -> list[float]:
        """The open ends, or else the middle of the longest run of open values."""
        points = sorted(self.values)
        if ends := [x for x in dict.fromkeys(points[-1:] + points[:1]) if x in self.open]:
            return ends
        gaps = ([x for x in self.open if a < x < b] for a, b in zip(self.known, self.known[1:], strict=False))
        widest = max(gaps, key=len, default=[])
        return widest[len(widest) // 2 :][:1]


def _nearest(points: list[float], target: float) -> float:
    return min(points, key=lambda x: abs(math.log(x / target)))


def _lr_beside(line: _Line, at: float, up: bool) -> float | None:
    side, bound = line.beside(up)
    if not (side := [x for x in side if x > 0]):
        return None
    if bound:
        is_fine_enough = max(bound / at, at / bound) < 1.2 * _LR_STEP and line.penalty > NEAR
        return None if is_fine_enough else _nearest(side, math.sqrt(at * bound) * (0.99 if up else 1.01))
    step = at * _LR_STEP if up else at / _LR_STEP
    if line.beside(not up) != ([], None) or line.penalty < _ALMOST:
        return _nearest(side, step)
    # The space lies wholly to one side, so halve it.
    middle = math.sqrt(step * side[-1])
    return _nearest(side, min(middle, at * _LR_LEAP_UP) if up else max(middle, at / _LR_LEAP_DOWN))


def _lr_moves(state: State, centre: Recipe) -> list[Idea]:
    line = _Line(state, centre, state.space.lr)
    if not line.at or line.at < 0:
        return list(_along(state, centre, state.space.lr))
    results, own = {run.grade for run in state.runs.of(centre)}, number(state.start.get(state.space.lr)) or line.at
    up_first = Grade.BROKE not in results and (line.at > own or (line.at == own and Grade.BEHIND in results))
    reasons = {True: "try a higher LR, in case it learns too slowly", False: "try a lower LR, in case it is unstable"}
    steps = ((_lr_beside(line, line.at, up), up) for up in (up_first, not up_first))
    return [(centre | {state.space.lr: line.values[x]}, reasons[up]) for x, up in steps if x]


def _blind_points(line: _Line, knob: str) -> int:
    """How many values to try with no slope: the ends and the middle, and two more if the knob has an effect."""
    if knob == WARMUP:
        return 2 if line.shows_nothing else 3
    is_inside = bool(line.values) and line.at not in (None, min(line.values), max(line.values))
    return 3 + is_inside if line.shows_nothing else 5


def _along(state: State, centre: Recipe, knob: str) -> Iterator[Idea]:
    """Tries each value that is no number. Numbers lie beside the centre if there is a slope, or else far apart."""
    line, values = _Line(state, centre, knob), [v for v in state.space.values(knob) if number(v) is None]
    if line.has_slope and line.at is not None:
        sides = sorted((line.beside(up)[0] for up in (True, False)), key=len, reverse=True)
        values += [line.values[side[(len(side) - 1) // 2]] for side in sides if side]
    elif len(line.known) < _blind_points(line, knob):
        values += [line.values[x] for x in line.widest_gap()]
    for value in values:
        yield centre | {knob: value}, f"see what {knob}={show_value(value)} does"


def schedule_moves(state: State, centre: Recipe) -> Iterator[Idea]:
    lrs, warmups = _lr_moves(state, centre), list(_along(state, centre, WARMUP))
    now = number(centre.get(WARMUP)) or 0
    longer = [(r, "a longer warm-up steadies the first steps") for r, _ in warmups if (number(r[WARMUP]) or 0) > now]
    # If lowering the LR helped, the trouble is instability, and a warm-up treats that without slowing the rest.
    is_unstable = (number(centre.get(state.space.lr)) or 0) < (number(state.start.get(state.space.lr)) or 0)
    yield from longer + lrs + warmups if is_unstable else lrs + longer + warmups


def moves(state: State, centre: Recipe) -> Iterator[Idea]:
    """The schedule first, unless it has had a few runs and shown no slope while other knobs wait."""
    schedule = list(schedule_moves(state, centre))
    others = [move for knob in state.space.unfamiliar for move in _along(state, centre, knob)]
    line = _Line(state, centre, state.space.lr)
    yield from others + schedule if len(line.known) > 1 and not line.has_slope else schedule + others


def all_at_once(state: State, centre: Recipe) -> Iterator[Idea]:
    """Knobs that did nothing singly may be needed together. Shrinking takes out those that are not."""
    start = state.start
    others = {knob: alternatives(state.space, start, knob) for knob in (WARMUP, *state.space.unfamiliar)}
    others[WARMUP].sort(key=lambda value: -(number(value) or 0))
    changes = {knob: values[0] for knob, values in others.items() if values and centre.get(knob) == start.get(knob)}
    if len(changes) > 1:
        yield centre | changes, f"{', '.join(changes)} changed together, since none helped alone"
