"""The non-inferiority rule that decides whether confirming runs amount to "recovered".

The mean shortfall, plus a one-sided t margin, must lie within the tolerance. The margin counts the
uncertainty of both means: that of the confirming runs, and that of the reference's own seeds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum, auto
from statistics import fmean

from autotune.search.readings import NEAR
from autotune.values.reference import Reference

CONFIDENCE = 0.9
FEWEST_RUNS = 3
LIMIT = 1 + 1e-9  # one tolerance; 78.3 - 78.0 is not exactly 0.3 in binary
_USUAL_DEVIATION = 1 / 3  # tolerances; used only to plan, never to confirm
_HOPELESS = 1.5  # tolerances, on average, at which the remaining runs are not worth their cost


class Ruling(Enum):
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


def margin(reference: Reference, deviation: float, runs: int) -> float:
    """In tolerances, for `runs` confirming runs with this standard deviation."""
    from scipy.special import stdtrit

    seeds = len(reference.values)
    error = math.sqrt(deviation**2 / runs + spread(reference) ** 2 / seeds)
    return float(stdtrit(max(1, runs + seeds - 2), CONFIDENCE)) * error


def room(reference: Reference, runs: int) -> float:
    """The largest mean shortfall that `runs` can be expected to confirm."""
    return max(_USUAL_DEVIATION, 1 - margin(reference, _USUAL_DEVIATION, runs))


def has_stalled(reference: Reference, misses: Sequence[float], most: int) -> bool:
    """Whether the confirming runs so far, none of them a clear failure, are unlikely to be enough even at `most`."""
    if len(misses) < 2 or max(misses) > NEAR:
        return False
    if len(misses) >= FEWEST_RUNS:
        return fmean(misses) + margin(reference, deviation_of(misses), most) > LIMIT
    return fmean(misses) - max(deviation_of(misses), _USUAL_DEVIATION) / 3 > room(reference, most)


def bound(reference: Reference, misses: Sequence[float]) -> float:
    """The most by which the recipe plausibly falls short, in tolerances."""
    return fmean(misses) + margin(reference, deviation_of(misses), len(misses))


def rule(reference: Reference, misses: Sequence[float], fewest: int, most: int) -> Ruling:
    """`misses` are the confirming runs' shortfalls in tolerances, infinite for a run that diverged."""
    if not misses:
        return Ruling.OPEN
    if max(misses) > max(NEAR, 1 + 2 * spread(reference)) or fmean(misses) > (
        LIMIT if len(misses) >= fewest else _HOPELESS
    ):
        return Ruling.REFUTED
    if len(misses) >= max(fewest, FEWEST_RUNS) and bound(reference, misses) <= LIMIT:
        return Ruling.CONFIRMED
    return Ruling.OPEN if len(misses) < most else Ruling.UNDECIDED
