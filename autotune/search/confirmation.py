"""Which runs confirm a recipe, and whether those so far amount to "recovered".

The mean shortfall, plus a one-sided t margin for both means, must lie within the tolerance. Three full runs on fresh
seeds can always show that. Fewer will do if they leave room to spare, and if short runs on further seeds outlast the
step at which the fault showed: a wrong pass is usually a recipe that collapses on some seeds.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import combinations
from statistics import fmean

from autotune.core.curve import are_identical
from autotune.core.problem import Problem
from autotune.core.recipe import Recipe, number
from autotune.core.reference import Reference
from autotune.search.observations import NEAR, Grade, Observation, Observations
from autotune.search.space import SearchSpace

CONFIDENCE = 0.9
_AFTER_EARLY_LOOKS = 0.95  # The chances to pass on one run and on two have used up the rest.
FEWEST_RUNS = 3
LIMIT = 1 + 1e-9  # one tolerance; 78.3 - 78.0 is not exactly 0.3 in binary
_USUAL_DEVIATION = 1 / 3  # tolerances; used only to plan, never to confirm
_LEAST_DEVIATION = 0.25  # tolerances; a few seeds may agree by chance
_NOISY = 0.5  # tolerances of standard deviation, above which three seeds are too few to estimate it
_FAR = 3.0  # tolerances, or standard deviations if larger: no luck with seeds explains such a miss
_CONFIDENCE_TO_RULE_OUT = 0.95
_HOPELESS = 1.5  # tolerances, on average, at which the remaining runs are not worth their cost
FRESH_SEEDS = 4  # full and short together
SHORTEST, _LONGEST = 0.25, 0.5  # of a full run
_PAST_THE_FAULT = 1.5
_FEWEST_LOSSES = 3


class Confirmation(Enum):
    OPEN = auto()  # another seed is needed
    CONFIRMED = auto()
    REFUTED = auto()
    UNDECIDED = auto()  # met on average, but no more seeds are allowed


def deviation_of(values: Sequence[float]) -> float:
    mean = fmean(values)
    return math.sqrt(sum((value - mean) ** 2 for value in values) / max(1, len(values) - 1))


def spread(reference: Reference) -> float:
    """The standard deviation between the reference's seeds, in tolerances. One value is taken as exact."""
    return deviation_of(reference.values) / reference.tolerance


def _t_quantile(degrees: int, confidence: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(max(1, degrees), confidence))


def _pooled_deviation(samples: Collection[Sequence[float]]) -> tuple[float, int]:
    """The deviation within the samples, and its degrees of freedom."""
    degrees = sum(len(sample) - 1 for sample in samples)
    squares = sum(deviation_of(sample) ** 2 * (len(sample) - 1) for sample in samples)
    return math.sqrt(squares / max(1, degrees)), degrees


def is_noisy(reference: Reference, shortfalls: Sequence[float]) -> bool:
    """Whether a few lucky seeds could pass a recipe that misses.

    That needs runs that scatter up to the tolerance, and no sign from the reference's seeds that noise is small.
    """
    if len(shortfalls) < 2:
        return False
    deviation, _ = _pooled_deviation([shortfalls, [value / reference.tolerance for value in reference.values]])
    return fmean(shortfalls) + 2 * deviation > 1 and (deviation > _NOISY or len(reference.values) == 1)


def _error(reference: Reference, deviation: float, runs: int) -> float:
    """The standard error of a mean shortfall over `runs` with this standard deviation."""
    return math.sqrt(deviation**2 / runs + spread(reference) ** 2 / len(reference.values))


def margin(reference: Reference, deviation: float, runs: int, confidence: float = CONFIDENCE) -> float:
    return _t_quantile(runs + len(reference.values) - 2, confidence) * _error(reference, deviation, runs)


def room(reference: Reference, runs: int) -> float:
    """The largest mean shortfall that `runs` can be expected to confirm."""
    return max(_USUAL_DEVIATION, 1 - margin(reference, _USUAL_DEVIATION, runs))


def bound(reference: Reference, shortfalls: Sequence[float], confidence: float) -> float:
    """The most by which the recipe plausibly falls short, in tolerances."""
    return fmean(shortfalls) + margin(reference, deviation_of(shortfalls), len(shortfalls), confidence)


def has_room(reference: Reference, shortfalls: Sequence[float]) -> bool:
    """Whether one or two runs meet the reference with room to spare. The reference's seeds give the deviation."""
    deviation, _ = _pooled_deviation([shortfalls, [value / reference.tolerance for value in reference.values]])
    error = max(deviation, _LEAST_DEVIATION) * math.sqrt(1 / len(shortfalls) + 1 / len(reference.values))
    t = _t_quantile(len(shortfalls) + len(reference.values) - 2, CONFIDENCE)
    return max(shortfalls) <= LIMIT and fmean(shortfalls) + t * error <= LIMIT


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
    far = _FAR * max(1, spread(reference))
    near = {recipe: runs for recipe, runs in shortfalls.items() if fmean(runs) <= far}
    deviation, degrees = _pooled_deviation(near.values())
    if not degrees:
        return list(near)
    t = _t_quantile(degrees, _CONFIDENCE_TO_RULE_OUT)
    return [r for r, runs in near.items() if fmean(runs) - t * _error(reference, deviation, len(runs)) <= LIMIT]


@dataclass(frozen=True)
class ConfirmingRuns:
    full: list[Observation]  # with any short run that broke, since that is a result too
    short: list[Observation]  # those that showed nothing wrong
    doubtful: list[Observation]  # short runs that trailed, whose seeds have yet to be run in full
    fewest: int  # the full runs that it takes without short ones
    most: int
    is_unstable: bool
    result: Confirmation
    confidence: float  # that the bound on three or more full runs must have
    fault_step: int | None  # what short runs must outlast; 0 if no fault has shown, None if they cannot
    obstacle: str = ""  # why short runs cannot stand in for full ones
    until: int | None = None  # where a short run ends
    short_left: int = 0

    @property
    def full_left(self) -> int:
        """The full runs that are still needed, if they all go well."""
        if self.result is not Confirmation.OPEN:
            return 0
        return max(1, self.fewest - len(self.full)) if self.obstacle else len(self.doubtful) or int(not self.full)


def _is_unstable(problem: Problem, space: SearchSpace, runs: Observations, recipe: Recipe) -> bool:
    """Three seeds usually pass a recipe that collapses on one in six, so any warning sign calls for more."""
    own, related = runs.of(recipe), runs.same_hyperparameters(recipe)
    passed = {run.recipe for run in related if run.grade is Grade.PASSED}
    erratic = (run.recipe for run in related if run.recipe in passed and run.failed and run.shortfall > NEAR)
    # An LR at which the control broke is at the edge of stability, whatever else has changed since.
    edges = (run.recipe for run in runs.all if run.grade is Grade.BROKE and space.is_control(run.recipe))
    return (
        runs.overflows_mostly(recipe)
        or any(run.grade is Grade.BROKE for run in own)
        or any(space.size(other).slowdown >= space.size(recipe).slowdown for other in erratic)
        or any(0 < (number(other.get(space.lr)) or 0) <= (number(recipe.get(space.lr)) or 0) for other in edges)
        or is_noisy(problem.reference, [run.shortfall for run in own if math.isfinite(run.shortfall)])
    )


def _fault_step(space: SearchSpace, runs: Observations, recipe: Recipe, full: list[Observation]) -> int | None:
    """The latest step at which a failure that the recipe might repeat showed; None if only a final score did."""
    faults = [probe.step for probe in space.probes if probe.has_fault or probe.fix]
    # The probe dates a fault that the loss does not show, provided that it watched the full runs too.
    is_watched = all(run.outcome.probe and 2 * run.outcome.probe.step >= run.step for run in full)
    probed = max(1, *faults) if faults and is_watched else None
    steps = []
    for run in {*runs.of(space.start), *runs.same_hyperparameters(recipe)}:
        if run.failed and not (run.recipe == recipe and run.shortfall < NEAR):
            logged = None if run.was_stopped_by_probe else runs.onset(run, recipe)
            steps.append(logged if run.grade is Grade.BROKE else min(filter(None, (logged, probed)), default=None))
    return None if None in steps else max(filter(None, steps), default=0)


def needs_full_runs(problem: Problem) -> str:
    """Why short runs cannot stand in for full ones, whatever the trials show. Empty if they may."""
    if problem.confirm_runs is not None:
        return f"confirm.runs is {problem.confirm_runs}"
    if problem.same_seed or problem.reference.window:
        return "the runs repeat one seed, or cover only a window"
    if len(problem.reference.values) < 2:
        return "one reference value does not show how much seeds differ"
    return "" if has_room(problem.reference, [0.0, 0.0]) else "the reference's seeds differ by nearly the tolerance"


def _obstacle(problem: Problem, runs: Observations, recipe: Recipe, seen: ConfirmingRuns) -> str:
    fresh = [*seen.full, *seen.short]
    curves = [run.outcome.curve for run in fresh]
    # The user's own config was not chosen from among others, so its first run is a fair sample too.
    fair = [run for run in runs.of(recipe) if run.is_full_run] if recipe == problem.start else seen.full
    if seen.is_unstable:
        return "the recipe shows signs of instability"
    if seen.fault_step is None:
        return "the fault showed late, or only in the final score"
    if seen.full and not (fair and has_room(problem.reference, [run.shortfall for run in fair])):
        return "the result is close to the tolerance"
    if any(run.outcome.probe and (run.outcome.probe.has_fault or run.outcome.probe.fix) for run in fresh):
        return "the probe still finds a fault"
    is_alike = any(are_identical(a, b) for a, b in combinations(curves, 2))
    if is_alike or any(len(curve.loss) < _FEWEST_LOSSES for curve in curves) or (seen.full and not runs.length):
        return "the logged loss does not tell one seed from another"
    return ""


def confirming_runs(problem: Problem, space: SearchSpace, runs: Observations, recipe: Recipe) -> ConfirmingRuns:
    confirming, fewest = runs.confirming(recipe), problem.full_confirming_runs
    full, most = [run for run in confirming if run.grade is not Grade.SURVIVED], fewest
    cut = [run for run in confirming if all(other.seed != run.seed for other in full)]
    is_unstable = _is_unstable(problem, space, runs, recipe)
    if fewest >= FEWEST_RUNS:
        extra = 2 * is_unstable + any(run.grade is Grade.MISSED for run in full)
        fewest, most = max(fewest, FEWEST_RUNS + extra), fewest + FEWEST_RUNS
    step = None if (obstacle := needs_full_runs(problem)) else _fault_step(space, runs, recipe, full)
    is_early = step is not None and _PAST_THE_FAULT * step <= _LONGEST * (runs.length or math.inf)
    confidence = _AFTER_EARLY_LOOKS if is_early else CONFIDENCE
    result = decide(problem.reference, [run.shortfall for run in full], fewest, most, confidence)
    short = [run for run in cut if not run.trails and run.step >= (step or 0)]
    doubtful, step = [run for run in cut if run.trails], step if is_early else None
    seen = ConfirmingRuns(full, short, doubtful, fewest, most, is_unstable, result, confidence, step)
    if obstacle := obstacle or _obstacle(problem, runs, recipe, seen):
        seen = replace(seen, obstacle=obstacle)
    elif result is Confirmation.OPEN:
        until = math.ceil(max(_PAST_THE_FAULT * (step or 0), SHORTEST * runs.length)) if runs.length else None
        left = max(0, FRESH_SEEDS - max(1, len(full)) - len(short) - len(seen.doubtful))
        seen = replace(seen, until=until, short_left=left)
        seen = seen if left or not full else replace(seen, result=Confirmation.CONFIRMED)
    is_pending = seen.doubtful or any(plan.recipe == recipe for plan in runs.unfinished.values())
    return replace(seen, result=Confirmation.OPEN) if is_pending and result is not Confirmation.REFUTED else seen
