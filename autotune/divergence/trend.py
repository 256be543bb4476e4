"""Signs in the shape of a finite loss: it rose and stayed up, or it never fell.

Every threshold is a multiple of the run's own noise, fall or level, so that the loss's units do not matter.
"""

from __future__ import annotations

import math
from statistics import median

from autotune.divergence.length import patience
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
    if steps is None:
        slow_enough = long * trace.width >= 20 or trace.steps[-1] - trace.steps[-long - 1] >= patience(None, 0)
        long = long if slow_enough else math.ceil(20 / trace.width)
    else:
        since = trace.steps[-1] - patience(steps, 0.15)
        long = max(long, sum(step > since for step in trace.steps))
        since = trace.steps[-1] - min(steps / 50, 200)
        short = max(short, sum(step > since for step in trace.steps))
    if count >= short + 6 and (found := _rise_over(trace, short, sharp=True)):
        return found
    return _rise_over(trace, long, sharp=False) if count >= long + 3 else None


def _rise_over(trace: Trace, blocks: int, *, sharp: bool) -> Finding | None:
    before, recent = trace.levels[:-blocks], trace.levels[-blocks:]
    floor = min(lower_quartile(recent), recent[-1])
    if floor <= lower_quartile(before):
        return None
    best = min(sorted(before[i : i + 3])[1] for i in range(len(before) - 2))
    gain, fall = floor - best, max(trace.first, *before[:3]) - best
    change, error = drift(recent)
    if gain <= _CLEAR * _noise_before_rise(before) or change < -error:
        return None
    size = best if best > 0 else max(fall, -best / 10)  # a ratio means nothing to a loss that crosses 0
    climbing = change > 3 * error
    if sharp:
        undone = gain >= (0.5 if climbing else 0.9) * fall
        risen = undone and gain >= size and recent[-1] - best >= 2 * size
    else:
        # A restart of the learning rate gives back part of the fall at once, but does not go on climbing.
        undone = gain >= (0.15 if climbing else 0.5) * fall
        risen = undone and gain >= size / 4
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


def flat(trace: Trace, steps: int | None) -> Finding | None:
    """A loss that has not fallen since the run began. A plateau after a fall is no such thing."""
    count, step = len(trace.levels), trace.steps[-1]
    if count < 6 or not trace.from_the_start or step < patience(steps, 0.25) * (1 if steps else 2.5):
        return None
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
    evidence = f"The loss has not fallen: it was {trace.first:.4g} at step {trace.first_step} and is {level:.4g} at step {step}."
    return Finding(findings.FLAT_LOSS, step, evidence)
