"""Under `take: curve` the loss itself is scored, and a miss can be seen long before the end."""

from __future__ import annotations

from autotune.core.curve import CurveRecorder
from autotune.core.events import Loss
from autotune.core.findings import BEHIND_REFERENCE, Finding
from autotune.core.reference import Reference
from autotune.divergence.loss_difference import loss_error
from autotune.divergence.window import window_error

_CHECKS = 50  # in a full run, or in a window


class CurveError:
    """Stops once the error so far would exceed the tolerance even if the rest matched exactly."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._recorder = CurveRecorder()
        self._next_check = float(reference.window[0] if reference.window else 0)

    def feed(self, step: int, value: float, steps: int | None) -> Finding | None:
        self._recorder.feed(Loss(step, value))
        reference, window, theirs = self._reference, self._reference.window, self._reference.curves[0]
        # The score stretches one run over the other, and a mismatch of lengths is no fault of the recipe.
        is_stretched = steps and theirs.steps and steps != theirs.steps
        if step < self._next_check or (step >= window[1] if window else is_stretched):
            return None
        first, last = window or (0, min(theirs.last_step, steps or theirs.last_step))
        self._next_check = step + (max(last, step) - first) / _CHECKS
        ours = self._recorder.curve()
        if window:
            error = window_error(ours.loss, reference) or 0.0
        else:
            error = difference.mean if (difference := loss_error(ours, theirs)) else 0.0
        since = max(ours.loss[0][0], first if window or not theirs.loss else theirs.loss[0][0])
        if last <= first or error * min(1.0, (step - since) / (last - first)) <= 1.25 * reference.tolerance:
            return None
        evidence = (
            f"The loss differs from the reference's by {error:.2%} on average from step {since} to step {step}, "
            f"too much for the {'window' if window else 'whole run'} to stay within {reference.tolerance:.2%}."
        )
        return Finding(BEHIND_REFERENCE, step, evidence)
