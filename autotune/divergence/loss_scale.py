"""Signs in what the process shows of its updates: overflows, the loss scale, and the errors that a probe measures."""

from __future__ import annotations

import math

from autotune.core import findings
from autotune.core.events import UpdateError
from autotune.core.findings import Finding
from autotune.divergence.stats import Streak

SETTLING_STEPS = 32  # the most that a dynamic scale skips at the start, halving from 2^32


class FaultyUpdates:
    """Tracks overflows and probed errors. Runs train through much of both, so they only explain why one trails."""

    _OVERFLOWS, _ERROR = 0.1, 0.5  # shares of the recent steps, and of an update

    def __init__(self) -> None:
        self._step, self._total = 0, -SETTLING_STEPS
        self._marks = [(0, 0), (0, 0)]  # steps with their totals; the recent steps are those since the first mark
        self.error = UpdateError(0)  # the latest

    def overflows(self, step: int, count: int) -> None:
        if self._step >= 1.2 * self._marks[1][0]:
            self._marks = [self._marks[1], (self._step, max(0, self._total))]
        self._step, self._total = max(step, self._step), self._total + count

    def sentence(self, step: int) -> str | None:
        (since, before), latest = self._marks[0], self.error
        if self._total - before > max(2, self._OVERFLOWS * (step - since)):
            return f"At least {self._total - before} of the steps since step {since} overflowed."
        if latest.gradient_error >= self._ERROR:
            return f"Its gradient was {latest.gradient_error:.0%} off that of fp32 at step {latest.step}."
        if latest.lost_updates >= self._ERROR:
            return f"Rounding lost {latest.lost_updates:.0%} of the update at step {latest.step}."
        return None


class ScaleMonitor:
    _FLOOR = 1.0
    _LOW = 16.0
    _HOPELESS = 2.0**-6  # some scalers have no floor, and gradients that overflow even here are in the millions

    def __init__(self) -> None:
        self._scale = math.nan
        self._highest = 0.0
        self._reports_since_cut = math.inf
        self._reports_since_overflow = 0
        self._skipping = Streak()
        self._at_floor = Streak()
        self._updated = False
        self._counts = False  # whether overflows are counted, and not just flagged on the printed step
        self._is_dynamic = False
        self._step = self._total = self._reports = 0

    @property
    def is_backing_off(self) -> bool:
        """Whether the scale is still on its way down, in which case bad steps are expected, and skipped."""
        return self._reports_since_cut <= 2 and self._scale > self._FLOOR

    @property
    def always_overflows(self) -> bool:
        """Since the start, and for longer than any scale needs to settle."""
        return not self._updated and self._skipping.span >= 100

    def note_loss(self) -> None:
        self._reports += 1
        self._reports_since_cut += 1
        self._reports_since_overflow += 1
        if self._reports_since_overflow == 3:  # many stacks say nothing of a clean step
            self._note_update()

    def scale(self, step: int, value: float) -> Finding | None:
        is_cut, is_raised = value < self._scale, value > self._scale
        self._is_dynamic |= is_cut or is_raised
        if is_cut:
            self._reports_since_cut = 0
        elif is_raised:
            self._note_update()
        self._scale, self._highest = value, max(self._highest, value)
        has_overflowed = self._skipping.count and step == self._skipping.last
        if value <= self._FLOOR < self._highest and has_overflowed:
            self._at_floor.extend(step)
        if 0 <= value <= self._HOPELESS and (has_overflowed or (is_cut and value)):
            fall = f"fell from {self._highest:g} to" if self._highest > self._HOPELESS else "is down to"
            evidence = f"The loss scale {fall} {value:.3g}, and steps still overflow."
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

    def fall(self) -> Finding | None:
        """The log ends while the scale is being cut, and lower than scales settle. A short log needs less."""
        lowest = self._LOW if self._reports > 2 else 64 * self._LOW
        if self._reports_since_cut > 2 or not 0 < self._scale <= min(lowest, self._highest / 16):
            return None
        evidence = f"The loss scale fell from {self._highest:g} to {self._scale:g}, and each cut skipped an update."
        return Finding(findings.SCALE_COLLAPSE, self._step, evidence)

    def remark(self, first: int, step: int) -> Finding | None:
        """More overflows than a scale needs to settle. No reason to stop: saturating chips train through them."""
        total, steps = self._total, step - first
        if total > SETTLING_STEPS and total >= steps / 10:
            return Finding(findings.OVERFLOWS, step, f"{total} overflows were reported in {steps} steps.")
        # Some trainers flag only the steps that they print. A dynamic scale, though, overflows now and then by design.
        if not self._counts and not self._is_dynamic and self._reports >= total >= max(10, self._reports / 2):
            return Finding(findings.OVERFLOWS, step, f"{total} of the {self._reports} printed steps overflowed.")
        return None
