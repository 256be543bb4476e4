"""Signs that the arithmetic itself has failed: NaN, a 0 that stands for it, an explosion, a collapsed loss scale.

One bad report proves little, since a loss scaler skips such a step and training goes on. Each rule waits for a streak.
"""

from __future__ import annotations

import math

from autotune.values import findings
from autotune.values.findings import Finding


class _Streak:
    """Consecutive steps that share a symptom. Several ranks that report one step count once."""

    def __init__(self) -> None:
        self.count = self.first = self.last = 0

    def extend(self, step: int) -> None:
        if not self.count:
            self.count, self.first, self.last = 1, step, step
        elif step > self.last:
            self.count, self.last = self.count + 1, step

    @property
    def span(self) -> int:
        return self.last - self.first


class Scaler:
    """Follows the overflows and the loss scale, in the few stacks that print them."""

    _FLOOR = 1.0
    _HOPELESS = 2.0**-6  # some scalers have no floor, and gradients that overflow even here are in the millions

    def __init__(self) -> None:
        self._scale = math.nan
        self._highest = 0.0
        self._reports_since_cut = math.inf
        self._reports_since_overflow = 0
        self._skipping = _Streak()
        self._at_floor = _Streak()
        self._updated = False
        self._counts = False  # whether overflows are counted, and not just flagged on the printed step
        self._step = 0
        self._total = 0

    @property
    def is_backing_off(self) -> bool:
        """Whether the scale is still on its way down, in which case bad steps are expected, and skipped."""
        return self._reports_since_cut <= 2 and self._scale > self._FLOOR

    @property
    def always_overflows(self) -> bool:
        """Since the start, and for longer than any scale needs to settle."""
        return not self._updated and self._skipping.span >= 100

    def note_loss(self) -> None:
        self._reports_since_cut += 1
        self._reports_since_overflow += 1
        if self._reports_since_overflow == 3:  # many stacks say nothing of a clean step
            self._note_update()

    def scale(self, step: int, value: float) -> Finding | None:
        if value < self._scale:
            self._reports_since_cut = 0
        elif value > self._scale:
            self._note_update()
        self._scale, self._highest = value, max(self._highest, value)
        if value <= self._FLOOR < self._highest and self._skipping.count and step == self._skipping.last:
            self._at_floor.extend(step)
        if 0 < value <= self._HOPELESS < self._highest:
            evidence = f"The loss scale fell from {self._highest:g} to {value:.3g}, and steps still overflow."
            return Finding(findings.SCALE_COLLAPSE, step, evidence)
        return None

    def overflows(self, step: int, count: int) -> Finding | None:
        elapsed, self._step = step - self._step, max(step, self._step)
        self._total += count
        self._counts |= count > 1
        if count < (elapsed if self._counts else min(elapsed, 1)):
            self._note_update()
        if count < max(1, elapsed if self._counts else 1):
            return None
        self._reports_since_overflow = 0
        self._skipping.extend(step)
        if not self._scale <= self._FLOOR < self._highest:
            return None
        self._at_floor.extend(step)
        # A run that has made updates can skip dozens of steps at the floor and still reach the reference.
        if self._at_floor.count < 3 or (self._updated and not self._is_long_stall(every_step=count >= elapsed > 0)):
            return None
        evidence = (
            f"The loss scale fell from {self._highest:g} to {self._scale:g} and every step reported since step "
            f"{self._skipping.first} has overflowed, so no update is being applied."
        )
        return Finding(findings.SCALE_COLLAPSE, step, evidence)

    def _is_long_stall(self, *, every_step: bool) -> bool:
        return self._at_floor.span >= 50 and (every_step or self._at_floor.count >= 10)

    def _note_update(self) -> None:
        self._updated = True
        self._skipping.count = self._at_floor.count = 0

    def remark(self, step: int) -> Finding | None:
        """More overflows than a scale needs to settle. No reason to stop: saturating chips train through them."""
        if self._total <= 32 or self._total < step / 10:
            return None
        return Finding(findings.OVERFLOWS, step, f"{self._total} overflows were reported in {step} steps.")


class BadLosses:
    """Losses that are no measurement: NaN, infinity and exactly 0."""

    def __init__(self) -> None:
        self._non_finite, self._zeros = _Streak(), _Streak()
        self._bad = math.nan
        self._good: float | None = None
        self._first = self._typical = 0.0

    @property
    def is_suspect(self) -> bool:
        return bool(self._non_finite.count or self._zeros.count)

    def note_good(self, step: int, value: float) -> None:
        if step > self._non_finite.last:
            self._non_finite.count = 0
        self._zeros.count = 0
        if self._good is None:
            self._first = self._typical = abs(value)
        self._good = value
        self._typical += (abs(value) - self._typical) / 2

    def non_finite(self, step: int, value: float, *, is_last: bool) -> Finding | None:
        streak, self._bad = self._non_finite, value
        streak.extend(step)
        # Neighbouring steps can be skipped together, above all the first few; steps far apart hardly are.
        needed = 2 if streak.span >= 10 else 6 if self._good is None else 3
        return self.remark() if streak.count >= needed or (is_last and streak.count > 1) else None

    def remark(self) -> Finding | None:
        """The latest loss is not finite, whether or not the run might still recover."""
        streak = self._non_finite
        if not streak.count:
            return None
        when = f"from step {streak.first} to step {streak.last}" if streak.span else f"at step {streak.last}"
        before = "and was never finite" if self._good is None else f"after {self._good:.4g}"
        return Finding(findings.NON_FINITE, streak.last, f"The loss is {self._bad} {when}, {before}.")

    def zero(self, step: int) -> Finding | None:
        streak = self._zeros
        streak.extend(step)
        if self._good is None:
            # Halving a scale of 2^32 takes up to 32 skipped steps, each of which may print 0.
            hides_nan, before = streak.count >= 5 and streak.span > 32, "from the start"
        else:
            # A loss that had all but vanished is only being rounded.
            hides_nan = streak.count >= (3 if streak.span >= 10 else 4) and self._typical > self._first / 100
            before = f"straight after {self._good:.4g}"
        if not hides_nan:
            return None
        evidence = (
            f"The loss is exactly 0 in {streak.count} reports since step {streak.first}, {before}, "
            "which is how some trainers and chips show NaN."
        )
        return Finding(findings.ZERO_LOSS, step, evidence)


class Explosion:
    """A finite loss an order of magnitude above anything that the untrained model gave."""

    _EARLY_REPORTS = 5
    _CEILINGS = (87.3365, 65504.0)  # -ln of the least normal fp32, where Caffe clips a NaN; the largest fp16

    def __init__(self) -> None:
        self._reports = 0
        self._factor = 10
        self._early = self._previous = self._peak = 0.0
        self._streak = _Streak()
        self._pinned = 0

    def feed(self, step: int, value: float) -> Finding | None:
        streak = self._streak
        self._reports += 1
        previous, self._previous = self._previous, value
        # A log may begin after the explosion, or so high that the ceiling is less than ten times its start.
        self._pinned = self._pinned + 1 if value in self._CEILINGS else 0
        if self._pinned >= self._EARLY_REPORTS and value <= self._factor * self._early:
            evidence = f"The loss has been {value:g}, the most that its arithmetic gives, for {self._pinned} reports."
            return Finding(findings.EXPLOSION, step, evidence)
        if 2 < self._reports <= 4 * self._EARLY_REPORTS and 0 < 3 * value < previous:
            self._factor = 100  # single batches of a well-trained model vary tenfold
        if value <= self._factor * self._early or self._reports == 1:
            streak.count = 0
            if self._reports <= self._EARLY_REPORTS or value < 0:
                self._early = max(self._early, abs(value))
            return None
        if streak.count and value < self._peak / 2:  # a spike on its way down
            streak.count = 0
        self._peak = max(self._peak, value) if streak.count else value
        streak.extend(step)
        is_vast = value >= 100 * self._early and streak.span >= 100
        if not is_vast and streak.count < (3 if streak.span >= 10 else 5):
            return None
        evidence = (
            f"The loss has exploded to {value:.4g}, from {self._early:.4g} at most in the first reports, "
            f"and has not come down since step {streak.first}."
        )
        return Finding(findings.EXPLOSION, step, evidence)
