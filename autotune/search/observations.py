"""Each trial, graded by today's tolerance, and the trials arranged by recipe."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import pairwise
from statistics import fmean

from autotune.core.curve import Curve, Points
from autotune.core.findings import PRECISION_ERROR
from autotune.core.problem import Problem
from autotune.core.recipe import AMP_LEVEL, DYNAMIC, LOSS_SCALE, Recipe
from autotune.core.reference import Reference
from autotune.core.trial import Ending, Fault, History, Outcome, Plan, Purpose, Trial
from autotune.search.cost import full_length
from autotune.search.space import SearchSpace

NEAR = 2.0  # tolerances: a miss beyond this is not bad luck
SETTLING = 24  # steps: MindSpore starts a dynamic scale at 2**24, and halves it once a step
_MOST_STEPS = 0.5
_MAY_BE_CHANCE = (Fault.CRASH, Fault.OUT_OF_MEMORY, Fault.HANG)
_LOWEST_SOUND_SCALE = 32  # a dynamic scale usually settles in the thousands
_FAR_BELOW = 64  # times the scale that a like run held
_STANDARD_ERRORS = 4
_SHARE_OF_THE_FALL = 0.1  # Less than this may be another seed's luck.


def _window(points: Points, since: float, step: int) -> list[float]:
    first, last = (bisect_right(points, at, key=lambda point: point[0]) for at in (since, step))
    return [value for _, value in points[first:last]]


class PassingCurve:
    """The loss of a run that passed. A short run has no score, so it is held against this."""

    def __init__(self, passed: Curve) -> None:
        self._loss = passed.loss
        self._ceilings: dict[tuple[float, int], float] = {}

    def _ceiling(self, since: float, step: int) -> float:
        loss = self._loss
        now, around = _window(loss, since, step), _window(loss, step / 2, step * 3 // 2)
        if len(now) < 2 or not all(map(math.isfinite, around)):
            return math.inf
        noise = fmean(abs(b - a) for a, b in pairwise(around)) / math.sqrt(len(now))
        return fmean(now) + _STANDARD_ERRORS * noise + _SHARE_OF_THE_FALL * abs(loss[0][1] - loss[-1][1])

    def _is_above(self, curve: Curve, since: float, step: int, delay: int) -> bool:
        window = (since - delay, step - delay)
        if window not in self._ceilings:
            self._ceilings[window] = self._ceiling(*window)
        ceiling = self._ceilings[window]
        now = sorted(_window(curve.loss, since, step)) if math.isfinite(ceiling) else []
        return bool(now) and now[(len(now) - 1) // 2] > ceiling  # the median, so that one spike is not enough

    def is_ahead_of(self, curve: Curve, step: int, delay: int = 0) -> bool:
        """Whether the curve's loss is beyond doubt higher, in the last half or the last quarter before `step`.

        The curve may lag by `delay` steps.
        """
        return any(self._is_above(curve, step * share, step, delay) for share in (0.5, 0.75))

    def parts_from(self, curve: Curve, delay: int = 0) -> int | None:
        """The step from which the curve stays behind."""
        step, parted = curve.last_step, None
        while step and self.is_ahead_of(curve, step, delay):
            step, parted = step * 3 // 4, step
        return parted


class Grade(Enum):
    PASSED = auto()
    SURVIVED = auto()  # a short run that showed nothing wrong
    MISSED = auto()  # ran to the end, and fell short
    BEHIND = auto()  # ended early for being slower than a good run
    BROKE = auto()  # ended early on a symptom of its own
    INVALID = auto()


@dataclass(frozen=True, eq=False)
class Observation:
    number: int
    plan: Plan
    outcome: Outcome
    seed: int | None  # None is the user's own
    confirms: bool  # it is a confirming run, on a seed that may count
    grade: Grade
    shortfall: float = math.inf  # in tolerances
    scale_collapsed_at: int | None = None  # a step; something then overflows that no scale cures

    @property
    def recipe(self) -> Recipe:
        return self.plan.recipe

    @property
    def is_full_run(self) -> bool:
        return self.grade in (Grade.PASSED, Grade.MISSED)

    @property
    def failed(self) -> bool:
        return self.grade in (Grade.MISSED, Grade.BEHIND, Grade.BROKE)

    @property
    def was_stopped_by_probe(self) -> bool:
        return self.grade is Grade.BEHIND and PRECISION_ERROR in self.kinds

    @property
    def step(self) -> int:
        """The step at which the run ended."""
        outcome = self.outcome
        found = outcome.findings[0].step if outcome.ending is Ending.DIVERGED and outcome.findings else 0
        return max(1, found or outcome.curve.last_step or outcome.cost.steps)

    @property
    def delay(self) -> int:
        """The steps that a dynamic scale may have skipped while it came down from its start."""
        if self.recipe.get(LOSS_SCALE) != DYNAMIC:
            return 0
        overflows = self.outcome.curve.overflows
        return min(SETTLING, round(sum(count for _, count in overflows))) if overflows else SETTLING

    @property
    def overflow_share(self) -> float | None:
        """The share of steps that overflow in the run's second half, or None if overflows are not logged."""
        points = self.outcome.curve.overflows
        if len(points) < 2:
            return None
        cut = (len(points) - 1) // 2
        return min(1.0, sum(count for _, count in points[cut + 1 :]) / max(1, points[-1][0] - points[cut][0]))

    @property
    def dynamic_scales(self) -> Points:
        return self.outcome.curve.loss_scale if self.recipe.get(LOSS_SCALE) == DYNAMIC else ()

    @property
    def kinds(self) -> set[str]:
        return {finding.kind for finding in self.outcome.findings}

    @property
    def name(self) -> str:
        return f"trial {self.number}" if self.number >= 0 else "your own run"

    def describe(self, reference: Reference) -> str:
        """What happened, to follow a subject such as "it"."""
        if self.grade is Grade.INVALID:
            return f"could not run ({self.name})"
        if self.was_stopped_by_probe:
            return f"was ended at step {self.step} on the probe's reading ({self.name})"
        if self.grade is Grade.SURVIVED:
            return f"showed nothing wrong up to step {self.step} ({self.name})"
        if self.grade is Grade.BEHIND:
            return f"had fallen behind by step {self.step} ({self.name})"
        if self.grade is Grade.BROKE:
            kind = self.outcome.findings[0].kind if self.outcome.findings else "diverged"
            return f"failed at step {self.step} ({kind}, {self.name})"
        if not math.isfinite(self.shortfall):
            return f"ended with no finite {reference.metric or 'score'} ({self.name})"
        short = f", {self.shortfall * reference.tolerance:.3g} short" if self.grade is Grade.MISSED else ""
        return f"reached {self.outcome.metric:.5g}{short} ({self.name})"


def _observe(trial: Trial, reference: Reference, own_seed: int | None) -> Observation | None:
    """Grades a trial, unless it says nothing of its recipe."""
    outcome, shortfall = trial.outcome, math.inf
    if outcome is None or outcome.ending in (Ending.CANCELLED, Ending.INFRASTRUCTURE):
        return None
    if outcome.ending is Ending.INVALID:
        grade = Grade.INVALID
    elif outcome.ending is Ending.DIVERGED:
        grade = Grade.BROKE if outcome.broke else Grade.BEHIND
    elif outcome.ending is Ending.CUT_SHORT or trial.plan.from_checkpoint:
        grade = Grade.SURVIVED
    else:
        grade = Grade.PASSED if reference.is_met_by(outcome.metric) else Grade.MISSED
        shortfall = reference.shortfall(outcome.metric) / reference.tolerance
    is_own = own_seed is not None and trial.plan.seed == own_seed
    seed, confirms = None if is_own else trial.plan.seed, trial.plan.purpose is Purpose.CONFIRM and not is_own
    return Observation(trial.number, trial.plan, outcome, seed, confirms, grade, shortfall)


def _first_crashes(history: History) -> dict[tuple[Recipe, int | None], Trial]:
    """The first crash of each recipe and seed. It may be due to the machine or a neighbour, so it does not count."""
    crashes = (t for t in reversed(history) if t.outcome and t.outcome.fault in _MAY_BE_CHANCE and t.number >= 0)
    return {(trial.plan.recipe, trial.plan.seed): trial for trial in crashes}


def _with_collapses(graded: list[Observation], space: SearchSpace) -> list[Observation]:
    """A dynamic scale has collapsed when it is nearly gone, or far below what other pins let it hold."""

    def kind(run: Observation) -> tuple[object, Recipe]:
        return run.recipe.get(AMP_LEVEL), space.hyperparameters(run.recipe)

    limits: dict[object, float] = defaultdict(lambda: _LOWEST_SOUND_SCALE)
    for run in graded:
        if run.dynamic_scales and not run.failed:
            limits[kind(run)] = max(limits[kind(run)], min(scale for _, scale in run.dynamic_scales) / _FAR_BELOW)
    steps = (next((step for step, scale in run.dynamic_scales if scale <= limits[kind(run)]), None) for run in graded)
    return [replace(run, scale_collapsed_at=step) if step else run for run, step in zip(graded, steps, strict=True)]


def _regraded(run: Observation, passing: PassingCurve) -> Observation:
    """A short run that no rule stopped has still failed if its scaler is losing, or it trails a run that passed."""
    if run.grade is not Grade.SURVIVED or run.plan.from_checkpoint or run.plan.purpose is Purpose.CONTROL:
        return run
    is_skipping = run.delay and run.step >= 2 * SETTLING and (run.overflow_share or 0) > _MOST_STEPS
    has_failed = is_skipping or run.scale_collapsed_at or passing.is_ahead_of(run.outcome.curve, run.step, run.delay)
    return replace(run, grade=Grade.BEHIND) if has_failed else run


class Observations:
    def __init__(self, problem: Problem, history: History, space: SearchSpace) -> None:
        self._space = space
        self.length = full_length(problem, history)
        self.running = [trial for trial in history if trial.outcome is None]
        cancelled = (t for t in history if t.outcome and t.outcome.fault is Fault.USER)
        self.cancelled_by_user = {t.plan.recipe: t.number for t in cancelled if t.plan.purpose is not Purpose.CONFIRM}

        # In a stored study that never ran the user's seed, that seed was still fresh when it confirmed a recipe.
        own_seed = problem.own_seed if any(trial.plan.seed is None for trial in history) else None
        crashes = _first_crashes(history)
        counted = (t for t in history if crashes.get((t.plan.recipe, t.plan.seed)) is not t)
        graded = [run for trial in counted if (run := _observe(trial, problem.reference, own_seed))]
        latest = {(run.recipe, run.plan.seed): run.number for run in graded}
        self.crashed_once = {key: trial for key, trial in crashes.items() if latest.get(key, -1) < trial.number}
        passed = (run for run in reversed(graded) if run.grade is Grade.PASSED and run.number >= 0)
        self._passing = {space.hyperparameters(run.recipe): PassingCurve(run.outcome.curve) for run in passed}
        graded = [_regraded(run, self._passing_curve(run.recipe)) for run in _with_collapses(graded, space)]

        # A confirming seed that was begun must be finished, or ending a run that looks bad would change the verdict.
        self.unfinished: dict[tuple[Recipe, int | None], Plan] = {
            (t.plan.recipe, t.plan.seed): t.plan
            for t in history
            if t.plan.purpose is Purpose.CONFIRM and t.plan.seed not in (None, own_seed)
            if latest.get((t.plan.recipe, t.plan.seed), -1) < t.number
            if not (t.outcome and t.outcome.ending is Ending.CANCELLED and t.outcome.fault is not Fault.USER)
        }
        # Nor can a short one be judged for trailing, so its seed is run in full.
        trailing = [run for run in graded if run.confirms and run.plan.until and run.grade is Grade.BEHIND]
        for run in (run for run in trailing if latest[run.recipe, run.seed] == run.number):
            self.unfinished.setdefault((run.recipe, run.seed), replace(run.plan, until=None, stop_if_behind=False))
        self.all = [run for run in graded if run not in trailing]
        self.by_recipe: dict[Recipe, list[Observation]] = defaultdict(list)
        self._by_hyperparameters: dict[Recipe, list[Observation]] = defaultdict(list)
        for run in self.all:
            self.by_recipe[run.recipe].append(run)
            self._by_hyperparameters[space.hyperparameters(run.recipe)].append(run)

        # A start from the checkpoint is no guide once a recipe has got through there that fails otherwise.
        through = {run.recipe for run in self.all if run.plan.from_checkpoint and not run.failed}
        self.checkpoint_misleads = space.start in through or any(r.failed and r.recipe in through for r in self.all)

    def of(self, recipe: Recipe) -> list[Observation]:
        return self.by_recipe.get(recipe, [])

    def same_hyperparameters(self, recipe: Recipe) -> list[Observation]:
        """The runs that differ from the recipe in precision and loss scaling alone."""
        return self._by_hyperparameters.get(self._space.hyperparameters(recipe), [])

    def has(self, recipe: Recipe, grade: Grade) -> bool:
        return any(run.grade is grade for run in self.of(recipe))

    def confirming(self, recipe: Recipe) -> list[Observation]:
        return [run for run in self.of(recipe) if run.confirms]

    def _passing_curve(self, recipe: Recipe) -> PassingCurve:
        """The loss of the first run that passed with the recipe's hyperparameters."""
        return self._passing.get(self._space.hyperparameters(recipe)) or PassingCurve(Curve())

    def onset(self, failure: Observation, recipe: Recipe) -> int | None:
        """The step by which a run of `recipe` would show this failure; None if only the final score showed it."""
        passing = self._passing_curve(failure.recipe)
        parted = None if failure.plan.from_checkpoint else passing.parts_from(failure.outcome.curve, failure.delay)
        stopped = None if failure.is_full_run else failure.step
        if failure.is_full_run and failure.shortfall == math.inf and failure.outcome.findings:
            stopped = failure.outcome.findings[0].step
        # A fixed scale would hide the collapse of a dynamic one.
        collapsed = failure.scale_collapsed_at if recipe.get(LOSS_SCALE) == DYNAMIC else None
        return min(filter(None, (parted, collapsed, stopped)), default=None)

    def overflows_mostly(self, recipe: Recipe) -> bool:
        return any((run.overflow_share or 0) > _MOST_STEPS for run in self.of(recipe) if not run.failed)

    def must_run_alone(self, plan: Plan) -> bool:
        return (plan.recipe, plan.seed) in self.crashed_once

    def running_for(self, purpose: Purpose) -> list[Plan]:
        return [trial.plan for trial in self.running if trial.plan.purpose is purpose]

    def is_running(self, recipe: Recipe) -> bool:
        return any(trial.plan.recipe == recipe for trial in self.running)
