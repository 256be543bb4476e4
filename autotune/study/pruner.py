"""The stopping rule of `autotune run`, for any Optuna study."""

from __future__ import annotations

import math
import sys
from typing import Literal

from optuna.pruners import BasePruner
from optuna.study import Study, StudyDirection
from optuna.trial import FrozenTrial

from autotune.core.events import Loss, Metric
from autotune.divergence import Detector

_MOST_TRIALS = 256  # followed at once; one that was forgotten is simply read again from its start


class DivergencePruner(BasePruner):
    """Prunes a trial whose reported value turns non-finite, explodes, or worsens and stays worse.

    A trial is judged by its own curve alone, so the first is pruned as readily as the hundredth, and so is a good
    start that goes bad. Noise, a spike, a warm-up bump and a plateau are left alone.

    Args:
        steps: The last step of a full trial. With it, the pruner can tell a flat curve from a slow start.
        direction: Which way the reported values improve, if not the study's way, as when a study
            that maximises accuracy reports the training loss.
        skipped_steps: Set it if single steps are reported under a loss scaler: an isolated NaN is then forgiven.
    """

    def __init__(
        self,
        *,
        steps: int | None = None,
        direction: Literal["minimize", "maximize"] | None = None,
        skipped_steps: bool = False,
    ) -> None:
        if steps is not None and steps < 1:
            raise ValueError(f"steps must be 1 or more, not {steps}.")
        if direction not in (None, "minimize", "maximize"):
            raise ValueError(f"direction must be 'minimize' or 'maximize', not {direction!r}.")
        self._steps, self._direction, self._skipped_steps = steps, direction, skipped_steps
        self._states: dict[object, _TrialState] = {}

    def prune(self, study: Study, trial: FrozenTrial) -> bool:
        return self.reason(study, trial) is not None

    def reason(self, study: Study, trial: FrozenTrial) -> str | None:
        """One sentence on why the trial should be, or was, pruned; None if it should not."""
        values = trial.intermediate_values
        key = (study.study_name, trial.number, trial.datetime_start)
        state = self._states.pop(key, None)
        fresh = sorted(step for step in values if state is None or step > state.step)
        if state is None or state.count + len(fresh) != len(values):  # or steps were reported out of order
            maximizing = (
                self._direction == "maximize" if self._direction else study.direction == StudyDirection.MAXIMIZE
            )
            state, fresh = _TrialState(self._steps, maximizing, self._skipped_steps), sorted(values)
        for step in fresh:
            state.feed(step, values[step])
        for stale in list(self._states)[:-_MOST_TRIALS]:
            self._states.pop(stale, None)
        self._states[key] = state
        return state.reason


class _TrialState:
    """What one trial has reported so far, so that each value is judged once."""

    def __init__(self, steps: int | None, maximizing: bool, skipped_steps: bool) -> None:
        self._detector = Detector(steps=steps)
        self._maximizing, self._skipped_steps = maximizing, skipped_steps
        self._has_moved = False  # from 0, which gives no scale to judge by
        self.step, self.count = -1, 0
        self.reason: str | None = None

    def feed(self, step: int, value: float) -> None:
        self.step, self.count = step, self.count + 1
        self.reason = self.reason or self._judge(step, value)

    def _judge(self, step: int, value: float) -> str | None:
        if not math.isfinite(value) and not self._skipped_steps:
            return f"The reported value is {value} at step {step}."
        self._has_moved |= value != 0
        if not self._has_moved:
            return None
        # An error rate or a score of exactly 0 is a measurement, which a trainer's loss of 0 is not.
        loss = (-value if self._maximizing else value) or sys.float_info.min
        if found := self._detector.feed(Loss(step, loss)):
            return f"Reading the negated value as a loss: {found.evidence}" if self._maximizing else found.evidence
        found = self._detector.feed(Metric(step, "The score", value)) if self._maximizing else None
        return found.evidence if found else None
