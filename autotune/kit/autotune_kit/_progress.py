"""Reports a training's steps, and touches the device only at the reporting interval."""

from __future__ import annotations

import math
from typing import Any, Callable

from autotune_kit import _events
from autotune_kit._recipe import RecipeError
from autotune_kit._settings import is_probed_step


class Progress:
    def __init__(
        self, every: int, steps: int | None, scaler: Callable[[], tuple[Any, Any]], probe: Any, has_peers: bool
    ) -> None:
        """`scaler` gives the overflows so far and the loss scale, which may both be on the device."""
        if every < 1:
            raise RecipeError(f"report_every must be at least 1, not {every!r}")
        self.step = 0
        self.steps = steps
        self._every, self._scaler, self._probe = every, scaler, probe
        self._overflows = 0
        self._has_failed = False
        self._has_peers = has_peers  # which do not see this rank's loss, and would not join a probe of it

    def begin(self, batch: Any) -> None:
        if self._probe and is_probed_step(self.step + 1):
            self._probe.examine(self.step + 1, batch)

    def end(self, loss: Any, batch: Any, step: int | None = None) -> None:
        """`step` is for a caller that sees only some of the steps, and then has no `batch`."""
        previous, self.step = self.step, self.step + 1 if step is None else step
        if previous and previous // self._every == self.step // self._every and self.step != self.steps:
            return
        if not _events.listening():
            return
        loss = _events.number(loss)
        if self._probe and batch is not None and not (math.isfinite(loss) or self._has_failed or self._has_peers):
            self._has_failed = True
            self._probe.examine(self.step, batch)  # first, as this report may be what ends the trial
        overflows, scale = self._scaler()
        before, self._overflows = self._overflows, int(_events.number(overflows))
        _events.report(self.step, loss, overflows=self._overflows - before, loss_scale=scale, steps=self.steps)
