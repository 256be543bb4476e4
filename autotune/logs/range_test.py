"""Leaves out a range test of the learning rate, which raises it until the loss explodes and then starts training."""

from __future__ import annotations

import re

from autotune.logs.records import Record
from autotune.logs.steps import number_in, place_of

_NAMED = re.compile(r"(?i)\b(?:lr|learning.rate)[ _-]?(?:find|range.test)|finding.{0,20}\b(?:lr|learning.rate)\b")
_LONGEST = 1000  # reports


class RangeTest:
    """Holds back a log's first losses while their rate grows by a constant factor, or their lines name such a test.

    A warm-up can grow like that too. It is let through, a little late, once training carries on from it.
    """

    def __init__(self) -> None:
        self.may_be_running = True
        self.was_found = False
        self._rates: list[float] = []
        self._latest: Record | None = None
        self._held: list[Record] = []

    @property
    def is_seen(self) -> bool:
        return self.was_found or bool(self._held)

    def filter(self, record: Record) -> list[Record]:
        """The records that are now known not to be a test's."""
        if "loss" not in record.values:
            return [*self.release(), record] if self._held and record.layout.scores else [record]
        latest, rates, rate = self._latest, self._rates, number_in(record.values.get("lr", "nan"))
        self._latest, is_named = record, bool(_NAMED.search(record.line[:200]))
        if latest and self._held and not is_named:
            is_other = record.layout.series != latest.layout.series or _NAMED.search(latest.line[:200])
            if is_other or place_of(record) < place_of(latest) or rate < rates[-1] / 3:
                self.was_found, self._held = True, []
                return [*self.release(), record]
        if not (latest and place_of(record) == place_of(latest) != (-1, -1)):  # Otherwise it is another rank's.
            rates.append(rate)
        if len(self._held) == _LONGEST or not (is_named or _grows_by_a_factor(rates)):
            return [*self.release(), record]
        if is_named or len(rates) > 2:
            self._held.append(record)
            return []
        return [record]

    def release(self) -> list[Record]:
        held, self._held, self.may_be_running = self._held, [], False
        return held


def _grows_by_a_factor(rates: list[float]) -> bool:
    """Whether the rates so far lie nearer to a geometric series than to a straight line."""
    if len(rates) < 2 or not 0 < rates[-2] < rates[-1]:
        return len(rates) < 2 and rates[0] > 0
    half = (len(rates) - 1) // 2
    first, middle, last = rates[-1 - 2 * half], rates[-1 - half], rates[-1]
    return not half or abs(last - middle * middle / first) < abs(last - 2 * middle + first)
