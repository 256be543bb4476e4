"""The non-inferiority rule that decides whether confirming runs amount to "recovered".

The mean shortfall, plus a one-sided t margin, must lie within the tolerance. The margin pools the spread
of the confirming runs with the reference's own, and counts the uncertainty of both means.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum, auto
from statistics import fmean

from autotune.values.reference import Reference

CONFIDENCE = 0.9
FEWEST_RUNS = 3
LIMIT = 1 + 1e-9  # one tolerance; 78.3 - 78.0 is not exactly 0.3 in binary
_HOPELESS = 1.5  # tolerances, on average, at which the remaining runs are not worth their cost


class Ruling(Enum):
    OPEN = auto()  # another seed is needed
    CONFIRMED = auto()
    REFUTED = auto()
    UNDECIDED = auto()  # met on average, but no more seeds are allowed


def _squares(values: Sequence[float]) -> float:
    mean = fmean(values)
    return math.fsum((value - mean) ** 2 for value in values)


def spread(reference: Reference, misses: Sequence[float] = ()) -> float | None:
    """The standard deviation between seeds, in tolerances."""
    groups = [group for group in ([v / reference.tolerance for v in reference.values], misses) if group]
    freedom = sum(len(group) - 1 for group in groups)
    return math.sqrt(sum(map(_squares, groups)) / freedom) if freedom else None


def margin(reference: Reference, deviation: float, runs: int) -> float:
    """In tolerances. A reference of one value has no spread to count, and is taken as exact."""
    from scipy.special import stdtrit

    seeds = len(reference.values)
    error = deviation * math.sqrt(1 / runs + (1 / seeds if seeds > 1 else 0))
    return float(stdtrit(max(1, runs + seeds - 2), CONFIDENCE)) * error


def bound(reference: Reference, misses: Sequence[float]) -> float:
    """The most by which the recipe plausibly falls short, in tolerances."""
    deviation = spread(reference, misses)
    return fmean(misses) + (margin(reference, deviation, len(misses)) if deviation else 0.0)


def rule(reference: Reference, misses: Sequence[float], fewest: int, most: int) -> Ruling:
    """`misses` are the confirming runs' shortfalls in tolerances, infinite for a run that diverged."""
    if not misses:
        return Ruling.OPEN
    mean = fmean(misses)
    if mean > (LIMIT if len(misses) >= fewest else _HOPELESS):
        return Ruling.REFUTED
    if len(misses) >= max(fewest, FEWEST_RUNS) and bound(reference, misses) <= LIMIT:
        return Ruling.CONFIRMED
    return Ruling.OPEN if len(misses) < most else Ruling.UNDECIDED
