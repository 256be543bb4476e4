"""Signs in a finite loss by itself: it rose and stayed up, it never fell, or it sits where a guessing model's would.

Every threshold is a multiple of the run's own noise, fall or level, so that the loss's units do not matter.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from itertools import pairwise
from statistics import median

from autotune.core.events import Loss
from autotune.core.findings import CHANCE_LOSS, FLAT_LOSS, LOSS_RISE, Finding
from autotune.divergence.stats import (
    CLEAR,
    LONG_PHASE,
    SLOW_START,
    begins_late,
    jitter,
    lower_quartile,
    mean,
    patience,
    shift,
)

_MOST_BLOCKS = 64
_FEWEST = 4  # blocks, in a rise and before it: a quartile needs as many
_JUMP = 3  # times the highest loss so far: a warm-up moves the learning rate, and so the loss, by small steps
_CEILING = 100  # times the first loss
_FALLEN = 0.8  # of the first loss: a run that had begun to learn has no such excuse
_USUAL_CLASS_COUNTS = (2, 3, 4, 5, 10, 100, 200, 1000)
_MOST_CLASSES = 1_000_000  # above any vocabulary
_NEAR = 0.01  # of ln(classes): a dead network still learns its biases, and batches differ
_STILL = 0.001  # of the loss
_EXACT = 0.0003  # of ln(classes): as near as four printed digits come


class SmoothedLoss:
    """Means of equally many reports. Neighbours merge as the run grows, so a rule sees any run at one resolution."""

    def __init__(self) -> None:
        self.steps: list[int] = []  # the last of each block
        self.levels: list[float] = []
        self.width = 1
        self.first_step, self.first = 0, math.nan
        self.from_the_start = False  # and not from a checkpoint, or the middle of a log
        self._sum, self._count = 0.0, 0

    def add(self, step: int, value: float) -> bool:
        """Adds a report, and says whether it completed a block."""
        if not self.levels:
            self.first_step, self.first = step, value
        elif len(self.levels) == 1:
            self.from_the_start = not begins_late(self.first_step, step)
        self._sum += value / self.width
        self._count += 1
        if self._count < self.width:
            return False
        self.steps.append(step)
        self.levels.append(self._sum)
        self._sum, self._count = 0.0, 0
        if len(self.levels) == _MOST_BLOCKS:
            self.steps = self.steps[1::2]
            self.levels = [a / 2 + b / 2 for a, b in zip(self.levels[::2], self.levels[1::2], strict=True)]
            self.width *= 2
        return True


class WarmUp:
    """A loss that climbs from its first report may only be following the warm-up, as some detectors' losses do."""

    def __init__(self) -> None:
        self.until = -1  # the last step at which a climb was excused
        self._first = self._highest = self._lr = math.nan
        self._lr_rose_at = -1
        self.is_ruled_out = False

    def feed(self, loss: Loss, steps: int | None) -> bool:
        """Whether a warm-up excuses this loss."""
        if math.isnan(self._first):
            self._first = self._highest = loss.value
        if not _FALLEN * self._first <= loss.value <= min(_JUMP * self._highest, _CEILING * self._first):
            self.is_ruled_out = True
            return False
        self._highest = max(self._highest, loss.value)
        if loss.lr is not None:
            self._lr_rose_at = loss.step if loss.lr > self._lr else self._lr_rose_at
            self._lr = loss.lr
        # Some schedules raise the rate only once in an epoch.
        if loss.step <= 2 * self._lr_rose_at or (steps and loss.step <= patience(steps, SLOW_START)):
            self.until = loss.step
        return self.until == loss.step


def rise(loss: SmoothedLoss, steps: int | None, warm_up_end: int) -> Finding | None:
    """Finds a loss that rose and stayed up. The larger a rise, the sooner it is called."""
    # Once the loss has halved from the peak of its warm-up, its low start is irrelevant.
    climb = loss.levels[: bisect_right(loss.steps, warm_up_end)]
    peak = climb.index(max(climb)) if climb else 0
    peak = peak if min(loss.levels[peak:]) <= loss.levels[peak] / 2 else 0
    levels, at, first = loss.levels[peak:], loss.steps[peak:], loss.levels[peak] if peak else loss.first
    count = len(levels)
    if count < 2 * _FEWEST or levels[-1] <= min(levels[:-3]):
        return None
    short, long = max(_FEWEST, count // 10), max(6, count // 3)
    if steps:
        short = max(short, count - bisect_right(at, at[-1] - min(steps / 8, LONG_PHASE / 4)))
        long = max(long, count - bisect_right(at, at[-1] - patience(steps, 0.2)))
    elif at[-1] - at[-long] < LONG_PHASE:
        long = max(long, 12 if count >= 28 else 20)  # These few steps may be one phase of a very long run.
    # At a high learning rate a loss can jump to its untrained level, sit there for a while, and still recover.
    if not all(a < b for a, b in pairwise(levels[-short - 1 :])):
        short = max(short, 2 * _FEWEST)
    # A sharp rise is about back to untrained. A slow one is more than a restart of the learning rate gives for long.
    for blocks, undone, ratio in ((short, 0.9, 1.5), (long, 1 / 3, 0.25)):
        before, recent = levels[:-blocks], levels[-blocks:]
        if (
            len(before) >= _FEWEST
            and (best := _risen_from(before, recent, first, loss.width, undone, ratio)) is not None
        ):
            evidence = (
                f"The loss rose from {best:.4g} to {median(recent[-3:]):.4g}, and averaged {mean(recent):.4g} "
                f"between step {at[-blocks - 1]} and step {at[-1]}."
            )
            return Finding(LOSS_RISE, at[-1], evidence)
    return None


def _risen_from(
    before: list[float], recent: list[float], first: float, width: int, undone: float, ratio: float
) -> float | None:
    """The best level, if the loss has since given back the share `undone` of its fall and risen by `ratio` of it."""
    floor = min(lower_quartile(recent), recent[-1])
    if floor <= lower_quartile(before):
        return None
    best = min(sorted(before[i : i + 3])[1] for i in range(len(before) - 2))
    gain, fall = floor - best, max(first, *before[:3]) - best
    change, error = shift(
        recent[(len(recent) - 1) // 4 :]
    )  # The window may open just before a jump, which is no climb.
    # The first fall bends sharply, and the rise may have begun before the window: neither is noise.
    calm = before[: max(before.index(min(before)) + 1, len(before) * 2 // 3, 6)]
    noise = jitter(calm[len(calm) // 5 :])
    if gain <= CLEAR * noise or change < -error:  # A loss that is already falling again had a bump or a restart.
        return None
    has_fallen = len(before) >= 6 and fall > max(gain / 10, CLEAR * noise)
    unit = fall / 3 if best <= 0 and has_fallen else abs(best)  # A ratio means nothing to a loss that crosses 0.
    undone /= 2 if change > 3 * error else 1  # Half will do while it climbs on, which a restart never does.
    may_be_warming_up = not has_fallen and width < 4  # If so, it must at least double.
    return None if gain < undone * fall or gain < max(ratio, 1 if may_be_warming_up else 0) * unit else best


def flat(loss: SmoothedLoss) -> Finding | None:
    """A loss that has not fallen since the run began. A plateau after a fall, however brief, is no such thing."""
    if len(loss.levels) < 6 or not loss.from_the_start:
        return None
    count, step = len(loss.levels), loss.steps[-1]
    settled = loss.levels[count // 4 :]
    level, noise = median(settled), jitter(settled)
    change, error = shift(settled)
    # Too noisy to tell is not flat, and nor is a fall that is small but certain.
    if abs(change) + 2 * error > 0.02 * abs(level) or change < -2 * error:
        return None
    if classes := _classes([level], _NEAR):
        return _guessing(f"is still {level:.4g}", step, classes)
    early = loss.levels[: max(count // 8, 1)]
    has_moved = abs(loss.first - level) > min(3 * noise * math.sqrt(loss.width), abs(level) / 20)
    if has_moved or mean(early) - level > 3 * noise / math.sqrt(len(early)):
        return None
    evidence = f"The loss has not fallen: {loss.first:.4g} at step {loss.first_step}, {level:.4g} at step {step}."
    return Finding(FLAT_LOSS, step, evidence)


def may_be_a_plateau(loss: SmoothedLoss) -> bool:
    """Whether it is flat, but neither at chance nor so still that the weights can hardly be changing."""
    found, levels = flat(loss), loss.levels
    return bool(found and found.kind == FLAT_LOSS) and not math.isclose(min(levels), max(levels), rel_tol=_STILL)


def back_at_chance(loss: SmoothedLoss) -> Finding | None:
    """After an explosion a dead network gives every class the same score, and its loss sits at ln(classes)."""
    count = len(loss.levels)
    recent = loss.levels[-max(5, count // 8) :]
    level, peak = recent[-1], max(loss.levels)
    has_exploded = peak >= 2 * level
    if count < 5 or level <= 0 or (loss.from_the_start and not has_exploded):
        return None
    # A healthy loss passes through such values too, but not exactly and for long, or from a start that was no worse.
    classes = _classes(loss.levels[-max(5, count // 3) :], _EXACT)
    if has_exploded and loss.first <= 1.1 * level:
        nearest = max(2, round(math.exp(min(level, math.log(_MOST_CLASSES)))))
        classes = classes or _classes(recent, _NEAR) or _classes(recent, _EXACT, (nearest,))
    if not classes:
        return None
    state = f"reached {peak:.4g} and now sits at" if has_exploded else "sits at"
    return _guessing(f"{state} {level:.4g}", loss.steps[-1], classes)


def _classes(levels: list[float], within: float, counts: tuple[int, ...] = _USUAL_CLASS_COUNTS) -> int | None:
    """The number of classes, among these counts, whose logarithm all the levels are near."""
    return next((n for n in counts if all(abs(level / math.log(n) - 1) < within for level in levels)), None)


def _guessing(state: str, step: int, classes: int) -> Finding:
    evidence = f"The loss {state} at step {step}, which is ln({classes}): a guess among {classes} classes."
    return Finding(CHANCE_LOSS, step, evidence)
