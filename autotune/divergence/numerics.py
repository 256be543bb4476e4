"""Signs that the arithmetic itself has failed: NaN, a 0 or a gap that stands for it, an explosion, and overflows."""

from __future__ import annotations

import math

from autotune.core import findings
from autotune.core.events import UpdateError
from autotune.core.findings import Finding
from autotune.divergence.stats import VANISHED

_SETTLING_STEPS = 32  # the most that a dynamic scale skips at the start, halving from 2^32
_APART = 10  # steps: neighbouring steps can be skipped together, but reports this far apart hardly are
_STANDS_FOR_NAN: dict[float | None, str] = {
    None: "is missing, as some trainers leave out a NaN,",
    0: "is exactly 0 beside a gradient norm that is not finite, which stands for NaN,",
}


class Streak:
    """Consecutive steps that share a symptom. Several ranks that report one step count once.

    One bad report proves little, since a loss scaler skips such a step, so each numerical rule waits for a streak.
    """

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

    @property
    def when(self) -> str:
        return f"from step {self.first} to step {self.last}" if self.span else f"at step {self.last}"


class InvalidLosses:
    """Losses that are no measurement: NaN, infinity, none at all, and exactly 0."""

    def __init__(self, *, began_late: bool) -> None:
        self.starts_at_zero = False  # by design, as a policy's loss does
        self.began_late = began_late
        self._non_finite, self._zeros = Streak(), Streak()
        self._kind = self._shown = ""
        self._good: float | None = None
        self._first = self._typical = 0.0
        self._norm = math.nan

    @property
    def is_suspect(self) -> bool:
        return bool(self._non_finite.count or self._zeros.count)

    def note_good(self, step: int, value: float) -> None:
        if step > self._non_finite.last:
            self._non_finite.count = 0
        if self._good is None:
            self._first = self._typical = abs(value)
            # One that leaves 0 by its last printed digit was only being rounded, and no skipped step hid it.
            self.starts_at_zero |= self._zeros.count > 0 and abs(value) < 0.01 and value == float(f"{value:.1g}")
        self._zeros.count = 0
        self._good = value
        self._typical += (abs(value) - self._typical) / 2

    def non_finite(self, step: int, value: float | None, *, is_last: bool) -> Finding | None:
        """`value` is None where the report has no loss, and 0 where only the gradient norm beside it shows the NaN."""
        streak = self._non_finite
        streak.extend(step)
        self._kind = findings.ZERO_LOSS if value == 0 else findings.NON_FINITE
        self._shown = _STANDS_FOR_NAN.get(value) or f"is {value}"
        is_starting = self._good is None and not self.began_late  # The first few steps are the likeliest to be skipped.
        needed = 2 if streak.span >= _APART else 6 if is_starting else 3
        return self.remark() if streak.count >= needed or (is_last and streak.count > 1) else None

    def remark(self) -> Finding | None:
        """Reports a latest loss that is not finite, whether or not the run might still recover."""
        streak = self._non_finite
        if not streak.count:
            return None
        before = self._before("after", "and was never finite")
        return Finding(self._kind, streak.last, f"The loss {self._shown} {streak.when}, {before}.")

    def _before(self, after: str, from_the_start: str) -> str:
        if self._good is not None:
            return f"{after} {self._good:.4g}"
        return "where the log begins, so the onset is unknown" if self.began_late else from_the_start

    def zero(self, step: int, grad_norm: float | None) -> Finding | None:
        if self._good is None and grad_norm:
            # A trainer that skips every step repeats its last norm.
            self.starts_at_zero |= grad_norm != self._norm and not math.isnan(self._norm)
            self._norm = grad_norm
        if self.starts_at_zero:
            self._zeros.count = self._non_finite.count = 0
            return None
        streak = self._zeros
        streak.extend(step)
        if self._good is None:
            hides_nan = streak.count >= 5 and streak.span > _SETTLING_STEPS
        else:
            hides_nan = streak.count >= (3 if streak.span >= _APART else 4) and self._typical > VANISHED * self._first
        if not hides_nan:
            return None
        before = self._before("straight after", "from the start")
        evidence = f"The loss is exactly 0 in {streak.count} reports since step {streak.first}, {before}"
        return Finding(findings.ZERO_LOSS, step, f"{evidence}, which is how some trainers and chips show NaN.")


class InvalidGradients:
    """A gradient norm that is not finite beside a loss that is: the updates are being skipped, or are garbage."""

    _STOP_AFTER = 10  # reports: a scale that is not printed has been cut a thousandfold by then

    def __init__(self) -> None:
        self._streak = Streak()
        self._norm = self._loss = math.nan

    def feed(self, step: int, loss: float, norm: float) -> Finding | None:
        streak = self._streak
        if math.isfinite(norm):
            streak.count = 0
            return None
        self._norm, self._loss = norm, self._loss if streak.count else loss
        streak.extend(step)
        has_lasted = streak.count >= self._STOP_AFTER or streak.span > _SETTLING_STEPS
        # A saturating chip can train through its overflows.
        return self.remark() if has_lasted and streak.count >= 5 and loss >= self._loss - abs(self._loss) / 20 else None

    def remark(self, fewest: int = 3) -> Finding | None:
        """A dynamic scale tries a higher value now and then, so one report counts only at the end of a log."""
        streak = self._streak
        if streak.count < fewest:
            return None
        reports = f"{streak.count} reports in a row" if streak.count > 1 else "the last report"
        evidence = f"The gradient norm is {self._norm} in {reports}, {streak.when}."
        return Finding(findings.NON_FINITE_GRADIENT, streak.last, evidence)


class Explosion:
    """A finite loss an order of magnitude above anything that the untrained model gave."""

    _EARLY_REPORTS = 5
    _CEILINGS = (87.3365, 65504.0)  # -ln of the least normal fp32, where Caffe clips a NaN; the largest fp16

    def __init__(self) -> None:
        self._reports = 0
        self._factor = 10
        self._early = self._previous = self._peak = 0.0
        self._streak = Streak()
        self._pinned = 0

    def feed(self, step: int, value: float, *, is_warming_up: bool) -> Finding | None:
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
        if value <= self._factor * self._early or self._reports == 1 or is_warming_up:
            streak.count = 0
            if self._reports <= self._EARLY_REPORTS or value < 0 or is_warming_up:
                self._early = max(self._early, abs(value))
            return None
        if streak.count and value < self._peak / 2:  # A spike is on its way down.
            streak.count = 0
        self._peak = max(self._peak, value) if streak.count else value
        streak.extend(step)
        is_vast = value >= 100 * self._early and streak.span >= 100
        if not is_vast and streak.count < (3 if streak.span >= _APART else 5):
            return None
        evidence = (
            f"The loss has exploded to {value:.4g}, from {self._early:.4g} at most in the first reports, "
            f"and has not come down since step {streak.first}."
        )
        return Finding(findings.EXPLOSION, step, evidence)


class UpdateMonitor:
    """Follows what the process shows of its updates: overflows, the loss scale, and the probe's errors."""

    _FAULTY_STEPS, _FAULTY_UPDATE = 0.1, 0.5  # shares of the recent steps, and of an update
    _FLOOR = 1.0
    _LOW = 16.0
    _HOPELESS = 2.0**-6  # some scalers have no floor, and gradients that overflow even here are in the millions

    def __init__(self) -> None:
        self._scale = math.nan
        self._highest = 0.0
        self._cut_at, self._overflowed_at = -math.inf, 0  # counted in reports
        self._skipping, self._at_floor = Streak(), Streak()
        self._updated = self._is_dynamic = False
        self._counts = False  # whether overflows are counted, and not just flagged on the printed step
        self._step = self._total = self._reports = 0
        self._marks = [(0, 0), (0, 0)]  # steps with their totals; the recent steps are those since the first mark
        self.error = UpdateError(0)  # the latest

    @property
    def is_backing_off(self) -> bool:
        """Whether the scale is still on its way down, in which case bad steps are expected, and skipped."""
        return self._reports <= self._cut_at + 2 and self._scale > self._FLOOR

    @property
    def always_overflows(self) -> bool:
        """Whether every step has overflowed since the start, for longer than any scale needs to settle."""
        return not self._updated and self._skipping.span >= 100

    def fault(self, step: int) -> str | None:
        """Says what is wrong with the latest updates. Runs train through much, so this only explains why one trails."""
        (since, before), latest = self._marks[0], self.error
        if (recent := self._total - max(before, _SETTLING_STEPS)) > max(2, self._FAULTY_STEPS * (step - since)):
            return f"At least {recent} of the steps since step {since} overflowed."
        if latest.gradient_error >= self._FAULTY_UPDATE:
            return f"Its gradient was {latest.gradient_error:.0%} off that of fp32 at step {latest.step}."
        if latest.lost_updates >= self._FAULTY_UPDATE:
            return f"Rounding lost {latest.lost_updates:.0%} of the update at step {latest.step}."
        return None

    def note_loss(self) -> None:
        self._reports += 1
        if self._reports == self._overflowed_at + 3:  # Many stacks say nothing of a clean step.
            self._note_update()

    def scale(self, step: int, value: float) -> Finding | None:
        is_cut, is_raised = value < self._scale, value > self._scale
        self._is_dynamic |= is_cut or is_raised
        if is_cut:
            self._cut_at = self._reports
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
        if self._step >= 1.2 * self._marks[1][0]:
            self._marks = [self._marks[1], (self._step, self._total)]
        elapsed, self._step = step - self._step, max(step, self._step)
        self._total += count
        self._counts |= count > 1
        if count < (elapsed if self._counts else min(elapsed, 1)):
            self._note_update()
        if count < max(1, elapsed if self._counts else 1):
            return None
        self._overflowed_at = self._reports
        self._skipping.extend(step)
        if not self._scale <= self._FLOOR < self._highest:
            return None
        self._at_floor.extend(step)
        # A run that has made updates can skip dozens of steps at the floor and still reach the reference.
        is_long_stall = self._at_floor.span >= 50 and (count >= elapsed > 0 or self._at_floor.count >= 10)
        if self._at_floor.count < 3 or (self._updated and not is_long_stall):
            return None
        evidence = (
            f"The loss scale fell from {self._highest:g} to {self._scale:g} and every step reported since step "
            f"{self._skipping.first} has overflowed, so no update is being applied."
        )
        return Finding(findings.SCALE_COLLAPSE, step, evidence)

    def _note_update(self) -> None:
        self._updated = True
        self._skipping.count = self._at_floor.count = 0

    def fall(self) -> Finding | None:
        """Reports a log that ends while the scale is being cut below where scales settle. A short log needs less."""
        lowest = self._LOW if self._reports > 2 else 64 * self._LOW
        if self._reports > self._cut_at + 2 or not 0 < self._scale <= min(lowest, self._highest / 16):
            return None
        evidence = f"The loss scale fell from {self._highest:g} to {self._scale:g}, and each cut skipped an update."
        return Finding(findings.SCALE_COLLAPSE, self._step, evidence)

    def remark(self, first: int, step: int) -> Finding | None:
        """Reports more overflows than a scale needs to settle. A saturating chip can train through them."""
        total, steps = self._total, step - first
        if total > _SETTLING_STEPS and total >= steps / 10:
            return Finding(findings.OVERFLOWS, step, f"{total} overflows were reported in {steps} steps.")
        # Some trainers flag only the steps that they print. A dynamic scale, though, overflows now and then by design.
        if not self._counts and not self._is_dynamic and self._reports >= total >= max(10, self._reports / 2):
            return Finding(findings.OVERFLOWS, step, f"{total} of the {self._reports} printed steps overflowed.")
        return None
