"""One bad report proves little, since a loss scaler skips such a step. So each numerical rule waits for a streak."""

from __future__ import annotations


class Streak:
    """Consecutive steps that share a symptom. Several ranks that report one step count once."""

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
