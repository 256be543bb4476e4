"""What rounding does to a tensor that lasts from one update to the next: a weight, or an average of one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np

from autotune_kit._probe.blame import Half, Lineage
from autotune_kit._probe.sites import CallSite


@dataclass
class StateChange:
    """A sample of one lasting tensor's change in one update."""

    site: CallSite
    lineage: Lineage
    half: Half | None
    elements: int  # of the whole tensor
    before: Any
    made: Any  # the change that the job made
    wanted: Any  # and the one that its shadow made
    rate: float = 0.0  # for a moving average, the share of the way to its target that one update covers
    decay: float = 1.0  # the number by which it was multiplied in place
    growth: float = 1.0  # the peak learning rate over that of this update, so that a warm-up is no fault

    @property
    def spacing(self) -> Any:
        """The distance from each element to the next number of its type."""
        if not self.half:
            return np.spacing(np.abs(self.before))
        powers = np.ldexp(self.half.epsilon / 2, np.frexp(self.before)[1]) * (self.before != 0)
        return np.maximum(powers, self.half.smallest)

    def share_of(self, amounts: Any) -> float:
        """Returns the amounts' sum, scaled from the sample to the whole tensor."""
        return float(np.nansum(amounts, dtype=np.float64)) * self.elements / len(self.wanted)


def lost_share(changes: Sequence[StateChange], others: Sequence[StateChange] = ()) -> float:
    """The share of the wanted change that was too small to move its element.

    Stochastic rounding loses none, as a few elements move far. Nor does Kahan summation: one of `others` keeps it.
    """
    lost = 0.0
    for change in changes:
        if change.half and not any(_compensates(other, change) for other in others):
            is_small = np.abs(change.wanted) * change.growth < change.spacing / 2
            lost += change.share_of((np.abs(change.wanted) - change.made * np.sign(change.wanted))[is_small])
    return max(0.0, lost) / _wanted(changes)


def update_error(changes: Sequence[StateChange]) -> float:
    """How far the changes are from their shadows', beyond what the rounding of the tensors themselves explains."""
    apart = (each.share_of(np.maximum(np.abs(each.made - each.wanted) - 2 * each.spacing, 0)) for each in changes)
    return sum(apart) / _wanted(changes)


def _wanted(changes: Sequence[StateChange]) -> float:
    return sum(change.share_of(np.abs(change.wanted)) for change in changes) or 1.0


def _compensates(other: StateChange, change: StateChange) -> bool:
    if other is change or other.elements != change.elements:
        return False
    residual, kept = np.abs(change.made - change.wanted), np.abs(other.made - other.wanted)
    return bool(np.abs(residual - kept).sum() < residual.sum() / 4 and other.lineage.error > 10 * change.lineage.error)
