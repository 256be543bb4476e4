"""A trial's run as one source tells it, in that source's own steps: its log, or the kit inside its process."""

from __future__ import annotations

import dataclasses
import math

from autotune import divergence
from autotune.core.curve import Curve, Points
from autotune.core.events import Event, Length, Loss, LossScale, Metric, Overflows, Restart
from autotune.core.findings import Finding
from autotune.core.spec import TrialSpec
from autotune.core.trial import Ending


class Account:
    def __init__(self, spec: TrialSpec, earlier: Curve | None, *, stop_if_behind: bool) -> None:
        """`earlier` is the curve of the interrupted attempt that this one goes on from."""
        self._spec, self._earlier = spec, earlier
        self.judge = divergence.RunJudge(spec.reference, steps=spec.steps, stop_if_behind=stop_if_behind)
        self.ending: Ending | None = None  # once the trial should end, if this account is the one that counts
        self.counts_steps = False  # False while `step` only numbers the records
        self.stated_steps: int | None = None
        self.first_losses: Points = ()  # two at most
        self.first_step: int | None = None
        self.step = self.steps_repeated = 0  # The step goes on counting after the ending, as those were paid for.
        self.last_loss: Loss | None = None
        self.metric: float | None = None
        self.new_losses: list[tuple[int, float]] = []  # until the caller takes them
        self._at_ending: tuple[Curve, tuple[Finding, ...]] | None = None
        self._unjoined: list[Metric] | None = (
            None if earlier is None else []
        )  # metrics that wait until the first loss shows where it resumed

    @property
    def result(self) -> tuple[Curve, tuple[Finding, ...]]:
        return self._at_ending or (self.judge.curve, self.judge.findings)

    @property
    def steps(self) -> int | None:
        """A full run's length, in the units of `step`. Where the source and the user differ, the shorter one counts."""
        return min(filter(None, [self.stated_steps, self.counts_steps and self._spec.steps]), default=None)

    def take(self, event: Event) -> None:
        if self._unjoined is not None and isinstance(event, Metric):
            self._unjoined.append(event)
            return
        if self._unjoined is not None and isinstance(event, Loss | Overflows | LossScale):
            self._join(event.step)
        if isinstance(event, Length):
            self.stated_steps = event.steps
        elif isinstance(event, Restart) and event.after_range_test:
            self.step = 0
        elif isinstance(event, Loss | Metric):
            self.step = max(self.step, event.step)
            self.first_step = event.step if self.first_step is None else self.first_step
        self._record(event)
        if self.ending:
            return
        if isinstance(event, Loss):
            self.last_loss = event
            self.new_losses.append((event.step, event.value))
        elif isinstance(event, Metric) and event.may_be(self._spec.reference.metric):
            self.metric = event.value
        self.end(self._ending_at(event))

    def end(self, ending: Ending | None) -> None:
        if ending and not self.ending:
            self.ending, self._at_ending = ending, self.result

    def close(self) -> None:
        if self._earlier and (metrics := self._unjoined) is not None:  # The checkpoint was its last, or unreadable.
            self._join(self._earlier.last_step + 1)
            for metric in metrics:
                self.take(dataclasses.replace(metric, step=self.step))

    def _join(self, step: int) -> None:
        """Takes in the earlier attempt's curve, up to the step from which this one reports."""
        assert self._earlier is not None
        self._unjoined = None
        for event in divergence.events_of(self._earlier, self._spec.reference.metric):
            if event.step < step:
                self._record(event)
                self.step = event.step
        self.steps_repeated = max(0, self._earlier.last_step - self.step)

    def _record(self, event: Event) -> None:
        self.judge.feed(event)
        if isinstance(event, Loss) and len(self.first_losses) < 2 and event.step not in dict(self.first_losses):
            self.first_losses += ((event.step, event.value),)

    def _ending_at(self, event: Event) -> Ending | None:
        until, window = self._spec.plan.until, self._spec.reference.window
        if self.judge.stop:
            return Ending.DIVERGED
        if window and isinstance(event, Loss) and event.step >= window[1]:
            return Ending.FINISHED
        if until is not None and isinstance(event, Loss) and until <= event.step < (self.steps or math.inf):
            return Ending.CUT_SHORT
        return None
