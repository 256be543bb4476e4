"""Signs in the shape of a finite loss: it rose and stayed up, or it never fell.

Every threshold is a multiple of the run's own noise, fall or level, so that the loss's units do not matter.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from itertools import pairwise
from statistics import median

from autotune.divergence.length import LONG_PHASE, patience
from autotune.divergence.trace import Trace, drift, jitter, lower_quartile
from autotune.values import findings
from autotune.values.findings import Finding

_CLEAR = 4  # standard deviations of noise
_USUAL_CLASS_COUNTS = (2, 3, 4, 5, 10, 100, 200, 1000)


def rise(trace: Trace, steps: int | None) -> Finding | None:
    """The larger a rise, the sooner it is called. One that is already falling again is a bump or a restart."""
    count = len(trace.levels)
    if count < 8 or trace.levels[-1] <= min(trace.levels[:-3]):
        return None
    short, long = max(4, count // 10), max(6, count // 3)
    if steps:
        short = max(short, _blocks_within(trace, min(steps / 8, 500)))
        long = max(long, _blocks_within(trace, patience(steps, 0.2)))
    elif trace.steps[-1] - trace.steps[-long] < LONG_PHASE:
        long = max(long, 12 if count >= 28 else 20)
    # At a high learning rate a loss can jump to its untrained level, sit there for a while, and still recover.
    if not all(a < b for a, b in pairwise(trace.levels[-short - 1 :])):
        short = max(short, 8)
    if count >= short + 4 and (found := _rise_over(trace, short, sharp=True)):
        return found
    return _rise_over(trace, long, sharp=False) if count >= long + 3 else None


def _blocks_within(trace: Trace, steps: float) -> int:
    return len(trace.steps) - bisect_right(trace.steps, trace.steps[-1] - steps)


def _rise_over(trace: Trace, blocks: int, *, sharp: bool) -> Finding | None:
    before, recent = trace.levels[:-blocks], trace.levels[-blocks:]
    floor = min(lower_quartile(recent), recent[-1])
    if floor <= lower_quartile(before):
        return None
    best = min(sorted(before[i : i + 3])[1] for i in range(len(before) - 2))
    gain, fall = floor - best, max(trace.first, *before[:3]) - best
    change, error = drift(recent[(blocks - 1) // 4 :])  # the window may open just before a jump, which is no climb
    noise = _noise_before_rise(before)
    if gain <= _CLEAR * noise or change < -error:
        return None
    has_fallen = len(before) >= 6 and fall > max(gain / 10, _CLEAR * noise)
    size = fall / 3 if best <= 0 and has_fallen else abs(best)  # a ratio means nothing to a loss that crosses 0
    climbing = change > 3 * error
    if sharp:
        undone = gain >= (0.5 if climbing else 0.9) * fall
        risen = undone and gain >= size and recent[-1] - best >= 2 * size
    else:
        # A restart of the learning rate gives back part of the fall at once, but does not go on climbing.
        undone = gain >= (0.15 if climbing else 1 / 3) * fall
        may_be_warming_up = not has_fallen and trace.width < 4
        risen = undone and gain >= (size if may_be_warming_up else size / 4)
    if not risen:
        return None
    evidence = (
        f"The loss rose from {best:.4g} to {median(recent[-3:]):.4g} and has stayed up "
        f"from step {trace.steps[-blocks]} to step {trace.steps[-1]}."
    )
    return Finding(findings.LOSS_RISE, trace.steps[-1], evidence)


def _noise_before_rise(before: list[float]) -> float:
    # The first fall bends sharply, and the rise may have begun before the window: neither is noise.
    lowest = before.index(min(before))
    calm = before[: max(lowest + 1, len(before) * 2 // 3, 6)]
    return jitter(calm[len(calm) // 5 :])


def flat(trace: Trace) -> Finding | None:
    """A loss that has not fallen since the run began. A plateau after a fall is no such thing."""
    if len(trace.levels) < 6 or not trace.from_the_start:
        return None
    count, step = len(trace.levels), trace.steps[-1]
    settled = trace.levels[count // 4 :]
    level = median(settled)
    change, error = drift(settled)
    # Too noisy to tell is not flat, and nor is a fall that is small but certain.
    if abs(change) + 2 * error > 0.02 * abs(level) or change < -2 * error:
        return None
    classes = next((n for n in _USUAL_CLASS_COUNTS if abs(level / math.log(n) - 1) < 0.01), None)
    if classes:
        evidence = (
            f"The loss is still {level:.4g} at step {step}, which is ln({classes}): a guess among {classes} classes."
        )
        return Finding(findings.CHANCE_LOSS, step, evidence)
    if abs(trace.first - level) > 3 * jitter(settled) * math.sqrt(trace.width):
        return None
    evidence = f"The loss has not fallen: {trace.first:.4g} at step {trace.first_step}, {level:.4g} at step {step}."
    return Finding(findings.FLAT_LOSS, step, evidence)
