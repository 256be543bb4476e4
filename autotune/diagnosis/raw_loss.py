"""The loss as it was printed. A long run's curve holds means, and a mean beside one batch's loss reads as an error."""

from __future__ import annotations

import dataclasses
from array import array
from bisect import bisect_left

from autotune.core.curve import MOST_POINTS, Curve
from autotune.core.events import Event, Loss, Restart

MOST_STEPS = 1_000_000
_ENOUGH_SHARED = 20


class RawLoss:
    def __init__(self) -> None:
        self.steps, self.values = array("d"), array("d")

    def feed(self, event: Event) -> None:
        steps = self.steps
        if isinstance(event, Loss) and len(steps) < MOST_STEPS and (not steps or event.step > steps[-1]):
            steps.append(event.step)
            self.values.append(event.value)
        elif isinstance(event, Restart):
            kept = bisect_left(steps, event.step)
            del steps[kept:], self.values[kept:]


def at_shared_steps(ours: Curve, our_loss: RawLoss, theirs: Curve, their_loss: RawLoss) -> tuple[Curve, Curve]:
    """Both curves with the printed values at steps that both logged, where that is better than their means."""
    is_stretched = ours.steps and theirs.steps and ours.steps != theirs.steps
    if is_stretched or max(len(our_loss.steps), len(their_loss.steps)) <= MOST_POINTS:
        return ours, theirs
    import numpy

    steps, *places = numpy.intersect1d(our_loss.steps, their_loss.steps, assume_unique=True, return_indices=True)
    if len(steps) < _ENOUGH_SHARED:
        return ours, theirs
    stride = len(steps) // MOST_POINTS + 1
    one, other = (
        dataclasses.replace(curve, loss=tuple((int(loss.steps[i]), loss.values[i]) for i in indices[::stride]))
        for curve, loss, indices in zip((ours, theirs), (our_loss, their_loss), places, strict=True)
    )
    return one, other
