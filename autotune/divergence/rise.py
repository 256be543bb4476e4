"""A finite loss that rose and stayed up. The larger a rise, the sooner it is called.

Every threshold is a multiple of the run's own noise, fall or level, so that the loss's units do not matter.
"""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from autotune.core.findings import LOSS_RISE, Finding
from autotune.divergence.length import LONG_PHASE, patience
from autotune.divergence.smoothed_loss import SmoothedLoss
from autotune.divergence.stats import CLEAR, jitter, lower_quartile, mean, shift


@dataclass(frozen=True)
class _Size:
    undone: float  # share of the fall that is given back. Half will do while it climbs on, which a restart never does
    gain: float  # as a multiple of the best loss


_SHARP = _Size(undone=0.9, gain=1.5)  # about back to untrained
_SLOW = _Size(undone=1 / 3, gain=0.25)  # more than a restart of the learning rate gives back for long
_FEWEST = 4  # blocks, in a rise and before it: a quartile needs as many


def rise(loss: SmoothedLoss, steps: int | None) -> Finding | None:
    count = len(loss.levels)
    if count < 2 * _FEWEST or loss.levels[-1] <= min(loss.levels[:-3]):
        return None
    short, long = max(_FEWEST, count // 10), max(6, count // 3)
    if steps:
        short = max(short, _blocks_within(loss, min(steps / 8, LONG_PHASE / 4)))
        long = max(long, _blocks_within(loss, patience(steps, 0.2)))
    elif loss.steps[-1] - loss.steps[-long] < LONG_PHASE:
        long = max(long, 12 if count >= 28 else 20)  # these few steps may be one phase of a very long run
    # At a high learning rate a loss can jump to its untrained level, sit there for a while, and still recover.
    if not all(a < b for a, b in pairwise(loss.levels[-short - 1 :])):
        short = max(short, 2 * _FEWEST)
    return _rise_over(loss, short, _SHARP) or _rise_over(loss, long, _SLOW)


def _blocks_within(loss: SmoothedLoss, steps: float) -> int:
    return len(loss.steps) - bisect_right(loss.steps, loss.steps[-1] - steps)


def _rise_over(loss: SmoothedLoss, blocks: int, size: _Size) -> Finding | None:
    before, recent = loss.levels[:-blocks], loss.levels[-blocks:]
    floor = min(lower_quartile(recent), recent[-1])
    if len(before) < _FEWEST or floor <= lower_quartile(before):
        return None
    best = min(sorted(before[i : i + 3])[1] for i in range(len(before) - 2))
    gain, fall = floor - best, max(loss.first, *before[:3]) - best
    change, error = shift(recent[(blocks - 1) // 4 :])  # the window may open just before a jump, which is no climb
    noise = _noise_before_rise(before)
    if gain <= CLEAR * noise or change < -error:  # one that is already falling again is a bump or a restart
        return None
    has_fallen = len(before) >= 6 and fall > max(gain / 10, CLEAR * noise)
    unit = fall / 3 if best <= 0 and has_fallen else abs(best)  # a ratio means nothing to a loss that crosses 0
    undone = size.undone / 2 if change > 3 * error else size.undone
    may_be_warming_up = not has_fallen and loss.width < 4  # in which case it must at least double
    if gain < undone * fall or gain < max(size.gain, 1 if may_be_warming_up else 0) * unit:
        return None
    evidence = (
        f"The loss rose from {best:.4g} to {median(recent[-3:]):.4g}, and averaged {mean(recent):.4g} "
        f"between step {loss.steps[-blocks - 1]} and step {loss.steps[-1]}."
    )
    return Finding(LOSS_RISE, loss.steps[-1], evidence)


def _noise_before_rise(before: list[float]) -> float:
    # The first fall bends sharply, and the rise may have begun before the window: neither is noise.
    lowest = before.index(min(before))
    calm = before[: max(lowest + 1, len(before) * 2 // 3, 6)]
    return jitter(calm[len(calm) // 5 :])
