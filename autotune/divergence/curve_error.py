"""Under `take: curve` the loss itself is scored, and a miss can be seen long before the end."""

from __future__ import annotations

from autotune.core.curve import CurveRecorder
from autotune.core.events import Length, Loss
from autotune.core.findings import BEHIND_REFERENCE, Finding
from autotune.core.reference import Reference
from autotune.divergence.loss_difference import loss_error

_CHECKS = 50  # in a full run


class CurveError:
    """Stops once the error so far would exceed the tolerance even if the rest of the run matched exactly."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._recorder = CurveRecorder()
        self._next_check = 0.0

    def feed(self, step: int, value: float, steps: int | None) -> Finding | None:
        self._recorder.feed(Loss(step, value))
        if step < self._next_check:
            return None
        theirs, tolerance = self._reference.curves[0], self._reference.tolerance
        if steps and theirs.steps and steps != theirs.steps:
            return None  # the score stretches one over the other, and a mismatch of lengths is no fault of the recipe
        end = min(theirs.last_step, steps or theirs.last_step)
        self._next_check = step + max(end, step) / _CHECKS
        if steps:
            self._recorder.feed(Length(steps))
        ours = self._recorder.curve()
        error = loss_error(ours, theirs)
        if error is None or end <= 0:
            return None
        done = min(1.0, (step - max(ours.loss[0][0], theirs.loss[0][0])) / end)
        if error.mean * done <= 1.25 * tolerance:
            return None
        evidence = (
            f"The loss differs from the reference's by {error.mean:.2%} on average up to step {step}, "
            f"too much for the whole run to stay within {tolerance:.2%}."
        )
        return Finding(BEHIND_REFERENCE, step, evidence)
