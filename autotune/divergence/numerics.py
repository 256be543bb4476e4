"""Signs that the arithmetic itself has failed: NaN, a 0 or a gap that stands for it, and an explosion."""

from __future__ import annotations

import math

from autotune.core import findings
from autotune.core.findings import Finding
from autotune.divergence.loss_scale import SETTLING_STEPS
from autotune.divergence.stats import VANISHED, Streak

_APART = 10  # steps: neighbouring steps can be skipped together, but reports this far apart hardly are
_STANDS_FOR_NAN: dict[float | None, str] = {
    None: "is missing, as some trainers leave out a NaN,",
    0: "is exactly 0 beside a gradient norm that is not finite, which stands for NaN,",
}


class InvalidLosses:
    """Losses that are no measurement: NaN, infinity, none at all, and exactly 0."""

    def __init__(self) -> None:
        self.starts_at_zero = False  # by design, as a policy's loss does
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

    def non_finite(self, step: int, value: float | None, *, began_late: bool, is_last: bool) -> Finding | None:
        """`value` is None where the report has no loss, and 0 where only the gradient norm beside it shows the NaN."""
        streak = self._non_finite
        streak.extend(step)
        self._kind = findings.ZERO_LOSS if value == 0 else findings.NON_FINITE
        self._shown = _STANDS_FOR_NAN.get(value) or f"is {value}"
        is_starting = self._good is None and not began_late  # the first few steps are the likeliest to be skipped
        needed = 2 if streak.span >= _APART else 6 if is_starting else 3
        return self.remark(began_late=began_late) if streak.count >= needed or (is_last and streak.count > 1) else None

    def remark(self, *, began_late: bool) -> Finding | None:
        """The latest loss is not finite, whether or not the run might still recover."""
        streak = self._non_finite
        if not streak.count:
            return None
        before = self._before("after", "and was never finite", began_late=began_late)
        return Finding(self._kind, streak.last, f"The loss {self._shown} {streak.when}, {before}.")

    def _before(self, after: str, from_the_start: str, *, began_late: bool) -> str:
        if self._good is not None:
            return f"{after} {self._good:.4g}"
        return "where the log begins, so the onset is unknown" if began_late else from_the_start

    def zero(self, step: int, grad_norm: float | None, *, began_late: bool) -> Finding | None:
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
            hides_nan = streak.count >= 5 and streak.span > SETTLING_STEPS
        else:
            hides_nan = streak.count >= (3 if streak.span >= _APART else 4) and self._typical > VANISHED * self._first
        if not hides_nan:
            return None
        evidence = (
            f"The loss is exactly 0 in {streak.count} reports since step {streak.first}, "
            f"{self._before('straight after', 'from the start', began_late=began_late)}, "
            "which is how some trainers and chips show NaN."
        )
        return Finding(findings.ZERO_LOSS, step, evidence)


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
        has_lasted = streak.count >= self._STOP_AFTER or streak.span > SETTLING_STEPS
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
        if streak.count and value < self._peak / 2:  # a spike on its way down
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
