"""Attach's events, held back while the log may still give the loss.

A reference's curve is of the loss that the script prints, at the steps that it prints. The loss that attach sees may
have other terms, and its steps are updates, so only a log that has no loss leaves the curve to it.
"""

from __future__ import annotations

from collections import deque

from autotune.core.events import Event, Length, LossScale, Overflows
from autotune.core.reference import Reference

_MOST_KEPT = 30_000
_SPARE_STEPS = 20


class HeldEvents:
    def __init__(self, reference: Reference) -> None:
        self._events: deque[Event] = deque(maxlen=_MOST_KEPT)
        self._step = self._late_looks = 0
        self._log_is_due = 2 * max(curve.loss[0][0] for curve in reference.curves if curve.loss) + _SPARE_STEPS

    def is_log_overdue(self) -> bool:
        """Asked at each look. The first to find it late still has the log's latest lines to come."""
        self._late_looks += self._step > self._log_is_due
        return self._late_looks > 1

    def add(self, event: Event) -> None:
        self._events.append(event)
        self._step = self._step if isinstance(event, Length) else event.step

    def release(self) -> list[Event]:
        return list(self._events)

    def scaling_until(self, step: int) -> list[Event]:
        """The overflows and the scale, as one report at this step of the log."""
        due = []
        while self._events and (isinstance(first := self._events[0], Length) or first.step <= step):
            due.append(self._events.popleft())
        counts = [event.count for event in due if isinstance(event, Overflows)]
        scales = [LossScale(step, event.value) for event in due if isinstance(event, LossScale)]
        return [*([Overflows(step, sum(counts))] if counts else []), *scales[-1:]]
