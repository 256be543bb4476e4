"""Which runs confirm a recipe, and whether those so far amount to "recovered".

The mean shortfall of three or more full runs on fresh seeds, plus a one-sided t margin, must lie within the tolerance.
Only the steps that are run can show a collapse, so fewer runs need other evidence, and very little noise. The user's
unchanged config has its baseline. A cure has the probe, if that saw the fault and then saw it gone for a whole run.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from itertools import combinations
from statistics import fmean

from autotune.core.curve import are_identical
from autotune.core.problem import Problem
from autotune.core.recipe import Recipe
from autotune.core.reference import Reference
from autotune.search.observations import NEAR, Grade, Observations
from autotune.search.space import ARITHMETIC, SearchSpace

CONFIDENCE = 0.9
_AFTER_EARLY_LOOKS = 0.95  # The chances to pass on fewer runs have used up the rest.
_CONFIDENCE_TO_RULE_OUT = 0.95
FEWEST_RUNS = 3
FRESH_SEEDS = 4  # full and short together
SHORTEST, _LONGEST = 0.25, 0.5  # of a full run
_PAST_THE_FAULT = 1.5
_FEWEST_LOSSES = 3
# The rest are in tolerances.
LIMIT = 1 + 1e-9  # 78.3 - 78.0 is not exactly 0.3 in binary.
_USUAL_DEVIATION = 1 / 3  # between seeds
_NOISY = 0.5  # Three seeds are too few to estimate a larger deviation.
_FAR = 3.0  # No luck with seeds explains such a miss.
_HOPELESS = 1.5  # At this mean shortfall the remaining runs are not worth their cost.


class Confirmation(Enum):
    OPEN = auto()  # another seed is needed
    CONFIRMED = auto()
    REFUTED = auto()
    UNDECIDED = auto()  # met on average, but no more seeds are allowed


def _deviation(*samples: Collection[float]) -> float:
    """The standard deviation within the samples, pooled."""
    squares = sum((value - fmean(sample)) ** 2 for sample in samples for value in sample)
    return math.sqrt(squares / max(1, sum(len(sample) - 1 for sample in samples)))


def spread(reference: Reference, *shortfalls: Sequence[float]) -> float:
    """The deviation between the reference's seeds in tolerances, pooled with that of any shortfalls."""
    return _deviation([value / reference.tolerance for value in reference.values], *shortfalls)


def _t_quantile(degrees: int, confidence: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(max(1, degrees), confidence))


def _error(reference: Reference, deviation: float, runs: int) -> float:
    """The standard error of a mean shortfall over `runs` with this deviation. One reference value is taken as exact."""
    return math.sqrt(deviation**2 / runs + spread(reference) ** 2 / len(reference.values))


def margin(reference: Reference, deviation: float, runs: int, confidence: float = CONFIDENCE) -> float:
    return _t_quantile(runs + len(reference.values) - 2, confidence) * _error(reference, deviation, runs)


def room(reference: Reference, runs: int) -> float:
    """The largest mean shortfall that `runs` can be expected to confirm."""
    return max(_USUAL_DEVIATION, 1 - margin(reference, _USUAL_DEVIATION, runs))


def bound(reference: Reference, shortfalls: Sequence[float], confidence: float) -> float:
    """The most by which the recipe plausibly falls short, in tolerances."""
    return fmean(shortfalls) + margin(reference, _deviation(shortfalls), len(shortfalls), confidence)


def _has_room(reference: Reference, shortfalls: Sequence[float]) -> bool:
    """Whether a few runs meet the reference with room to spare.

    A few seeds may agree by chance. So the fewer the runs, the closer they must agree, and the margin is never small.
    """
    runs, seeds, deviation = len(shortfalls), len(reference.values), spread(reference, shortfalls)
    error = max(deviation, _USUAL_DEVIATION) * math.sqrt(1 / runs + 1 / seeds)
    worst = fmean(shortfalls) + _t_quantile(runs + seeds - 2, CONFIDENCE) * error
    return deviation <= _NOISY * runs / FEWEST_RUNS and max(worst, *shortfalls) <= LIMIT


def decide(
    reference: Reference, shortfalls: Sequence[float], fewest: int, most: int, confidence: float
) -> Confirmation:
    """`shortfalls` are the confirming runs', in tolerances, infinite for a run that diverged."""
    if not shortfalls:
        return Confirmation.OPEN
    has_outlier = max(shortfalls) > max(NEAR, 1 + 2 * spread(reference))
    if has_outlier or fmean(shortfalls) > (LIMIT if len(shortfalls) >= fewest else _HOPELESS):
        return Confirmation.REFUTED
    if len(shortfalls) >= max(fewest, FEWEST_RUNS) and bound(reference, shortfalls, confidence) <= LIMIT:
        return Confirmation.CONFIRMED
    return Confirmation.OPEN if len(shortfalls) < most else Confirmation.UNDECIDED


def not_ruled_out(reference: Reference, shortfalls: Mapping[Recipe, Sequence[float]]) -> list[Recipe]:
    """The recipes that may yet be within the tolerance, given the shortfalls of their full runs.

    The deviation between seeds is pooled over those that came near, so repeats of one recipe also settle the others.
    """
    near = {recipe: runs for recipe, runs in shortfalls.items() if fmean(runs) <= _FAR * max(1, spread(reference))}
    if not (degrees := sum(len(runs) - 1 for runs in near.values())):
        return list(near)
    deviation, t = _deviation(*near.values()), _t_quantile(degrees, _CONFIDENCE_TO_RULE_OUT)
    return [r for r, runs in near.items() if fmean(runs) - t * _error(reference, deviation, len(runs)) <= LIMIT]


def needs_full_runs(problem: Problem) -> str:
    """Why nothing can stand in for full runs on fresh seeds, whatever the trials show. Empty if something may."""
    if problem.confirm_runs is not None:
        return f"confirm.runs is {problem.confirm_runs}"
    if problem.same_seed or problem.reference.window:
        return "the runs repeat one seed, or cover only a window"
    return "one reference value does not show how much seeds differ" * (len(problem.reference.values) < 2)


def _is_unstable(reference: Reference, space: SearchSpace, runs: Observations, recipe: Recipe) -> bool:
    """Three seeds usually pass a recipe that collapses on one in six, so any warning sign calls for more."""
    own, related = runs.of(recipe), runs.same_hyperparameters(recipe)
    passed = {run.recipe for run in related if run.grade is Grade.PASSED}
    erratic = (run.recipe for run in related if run.recipe in passed and run.failed and run.shortfall > NEAR)
    # An LR at which the control broke is at the edge of stability, whatever else has changed since.
    edges = (run.recipe for run in runs.all if run.grade is Grade.BROKE and space.is_control(run.recipe))
    # A few lucky seeds can pass a recipe whose runs scatter up to the tolerance, unless noise is known to be small.
    scores = [run.shortfall for run in own if math.isfinite(run.shortfall)]
    deviation = spread(reference, scores) if len(scores) > 1 else 0
    is_noisy = deviation > (_NOISY if len(reference.values) > 1 else 0) and fmean(scores) + 2 * deviation > 1
    return (
        is_noisy
        or runs.overflows_mostly(recipe)
        or any(run.grade is Grade.BROKE for run in own)
        or any(space.size(other).slowdown >= space.size(recipe).slowdown for other in erratic)
        or any(0 < other.number(space.lr) <= recipe.number(space.lr) for other in edges)
    )


class ConfirmingRuns:
    """The confirming runs that one recipe has had, what they show, and what is still to be run."""

    def __init__(self, problem: Problem, space: SearchSpace, runs: Observations, recipe: Recipe) -> None:
        self._reference, self._runs, confirming = problem.reference, runs, runs.confirming(recipe)
        self.full = [run for run in confirming if run.grade is not Grade.SURVIVED]  # or short, if it broke
        self.is_unstable = _is_unstable(problem.reference, space, runs, recipe)
        self.fewest = most = problem.full_confirming_runs  # with no other evidence
        if most >= FEWEST_RUNS:
            extra = 2 * self.is_unstable + any(run.grade is Grade.MISSED for run in self.full)
            self.fewest, most = max(most, FEWEST_RUNS + extra), most + FEWEST_RUNS
        self.most = most

        # The user's own config was not chosen from among others, so its first run is a fair sample too.
        is_own, shortfalls = recipe == space.start, [run.shortfall for run in self.full]
        baseline = [r.shortfall for r in runs.of(recipe) if r.is_full_run and not r.confirms][:1] if is_own else []
        related = (*runs.of(space.start), *runs.same_hyperparameters(recipe))
        broke = (runs.onset(run, recipe) or 0 for run in related if run.grade is Grade.BROKE)
        self.fault_step = 0 if is_own else max([1, *broke, *(probe.step for probe in space.faults)])
        self.until = math.ceil(max(_PAST_THE_FAULT * self.fault_step, SHORTEST * (runs.length or 0)))
        self.short = [run for run in confirming if run not in self.full and run.step >= self.fault_step]

        self.obstacle = needs_full_runs(problem) or self._missing_evidence(space, recipe)
        self.confidence = CONFIDENCE if self.obstacle else _AFTER_EARLY_LOOKS
        self.result = decide(problem.reference, shortfalls, self.fewest, most, self.confidence)
        self.full_left, self.short_left = max(1, self.fewest - len(self.full)), 0  # if they all go well
        if self.result is Confirmation.OPEN and not self.obstacle:
            self._look_early(baseline + shortfalls, is_own=is_own)
        is_pending = any(plan.recipe == recipe for plan in runs.unfinished.values())
        if is_pending and self.result is not Confirmation.REFUTED:
            self.result = Confirmation.OPEN
        if self.result is not Confirmation.OPEN:
            self.full_left = self.short_left = 0

    def _missing_evidence(self, space: SearchSpace, recipe: Recipe) -> str:
        """Why the baseline, or short seeds, cannot stand in for a full run. Empty if they may."""
        if recipe == space.start:
            return "the probe finds a fault" * bool(space.faults)
        fresh, length = [run.outcome for run in (*self.full, *self.short)], self._runs.length
        if not (space.faults and space.is_probed(recipe)) or recipe.changes_from(space.start).keys() - ARITHMETIC:
            return "no probe has seen this recipe remove the cause"
        if any(run.probe and (run.probe.has_fault or run.probe.fix) for run in fresh):
            return "the probe still finds a fault"
        if not all(run.probe and not run.probe.failure and 2 * run.probe.step >= run.curve.last_step for run in fresh):
            return "the probe did not watch the whole run"
        if not length or self.until > _LONGEST * length:
            return "the fault showed late" if length else "the length of a run is not known"
        is_alike = any(are_identical(a.curve, b.curve) for a, b in combinations(fresh, 2))
        has_no_loss = any(len(run.curve.loss) < _FEWEST_LOSSES for run in fresh)
        return "the logged loss does not tell one seed from another" * (is_alike or has_no_loss)

    def _look_early(self, fair: list[float], *, is_own: bool) -> None:
        """Plans fewer runs if these shortfalls leave room for that, and confirms once they have all been run."""
        counts = [FEWEST_RUNS] if is_own else range(1, FEWEST_RUNS)
        hoped = (fair + [fmean(fair or [0]) / 2] * (count - len(fair)) for count in counts if count >= len(fair))
        enough = next((len(runs) for runs in hoped if _has_room(self._reference, runs)), None)
        if self.is_unstable or enough is None:
            unsteady = "the recipe shows signs of instability" * self.is_unstable
            self.obstacle = unsteady or "the result, or the spread between seeds, is close to the tolerance"
            return
        self.full_left = enough - len(fair)
        self.short_left = 0 if is_own else max(0, FRESH_SEEDS - enough - len(self.short))
        if not (self.full_left or self.short_left):
            self.result = Confirmation.CONFIRMED
