"""The non-inferiority rule that decides whether confirming runs amount to "recovered".

The mean shortfall, plus a one-sided t margin, must lie within the tolerance. The margin counts the
uncertainty of both means: that of the confirming runs, and that of the reference's own seeds.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from statistics import fmean

from autotune.core.recipe import Recipe
from autotune.core.reference import Reference
from autotune.search.observations import NEAR

CONFIDENCE = 0.9
FEWEST_RUNS = 3
LIMIT = 1 + 1e-9  # one tolerance; 78.3 - 78.0 is not exactly 0.3 in binary
_USUAL_DEVIATION = 1 / 3  # tolerances; used only to plan, never to confirm
_NOISY = 0.5  # tolerances of standard deviation, above which three seeds are too few to estimate it
_FAR = 3.0  # tolerances, or standard deviations if larger: no luck with seeds explains such a miss
_CONFIDENCE_TO_RULE_OUT = 0.95
_HOPELESS = 1.5  # tolerances, on average, at which the remaining runs are not worth their cost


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
    """With its degrees of freedom."""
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


def margin(reference: Reference, deviation: float, runs: int) -> float:
    return _t_quantile(runs + len(reference.values) - 2, CONFIDENCE) * _error(reference, deviation, runs)


def room(reference: Reference, runs: int) -> float:
    """The largest mean shortfall that `runs` can be expected to confirm."""
    return max(_USUAL_DEVIATION, 1 - margin(reference, _USUAL_DEVIATION, runs))


def has_stalled(reference: Reference, shortfalls: Sequence[float], most: int) -> bool:
    """Whether the confirming runs so far, none of them a clear failure, are unlikely to be enough even at `most`."""
    if len(shortfalls) < 2 or max(shortfalls) > NEAR:
        return False
    if len(shortfalls) >= FEWEST_RUNS:
        return fmean(shortfalls) + margin(reference, deviation_of(shortfalls), most) > LIMIT
    return fmean(shortfalls) - max(deviation_of(shortfalls), _USUAL_DEVIATION) / 3 > room(reference, most)


def bound(reference: Reference, shortfalls: Sequence[float]) -> float:
    """The most by which the recipe plausibly falls short, in tolerances."""
    return fmean(shortfalls) + margin(reference, deviation_of(shortfalls), len(shortfalls))


def decide(reference: Reference, shortfalls: Sequence[float], fewest: int, most: int) -> Confirmation:
    """`shortfalls` are the confirming runs', in tolerances, infinite for a run that diverged."""
    if not shortfalls:
        return Confirmation.OPEN
    has_outlier = max(shortfalls) > max(NEAR, 1 + 2 * spread(reference))
    if has_outlier or fmean(shortfalls) > (LIMIT if len(shortfalls) >= fewest else _HOPELESS):
        return Confirmation.REFUTED
    if len(shortfalls) >= max(fewest, FEWEST_RUNS) and bound(reference, shortfalls) <= LIMIT:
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
