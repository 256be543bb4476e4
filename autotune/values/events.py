"""What a training run tells us, whether by log line, by the kit or from a tracker's file.

`step` counts from the start of the run, across epochs. In a log without steps it is the record's number.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Loss:
    step: int
    value: float
    time: float | None = None  # seconds on any one clock, where the line has a time


@dataclass(frozen=True, slots=True)
class Metric:
    step: int
    name: str
    value: float
    time: float | None = None


@dataclass(frozen=True, slots=True)
class Overflows:
    """Overflows since the previous report."""

    step: int
    count: int


@dataclass(frozen=True, slots=True)
class LossScale:
    step: int
    value: float


@dataclass(frozen=True, slots=True)
class Length:
    """The log says how many steps a full run has."""

    steps: int


@dataclass(frozen=True, slots=True)
class Restart:
    """The job started again, or resumed from an earlier checkpoint, at this step."""

    step: int


@dataclass(frozen=True, slots=True)
class GaveUp:
    """The trainer says that it is ending because of its arithmetic."""

    step: int
    kind: str  # of the finding that this amounts to
    line: str


Event = Loss | Metric | Overflows | LossScale | Length | Restart | GaveUp


@dataclass(frozen=True)
class LogPatterns:
    """The user's regular expressions, each with one group and applied line by line."""

    step: str | None = None
    loss: str | None = None
    metric: str | None = None
    overflows: str | None = None
    loss_scale: str | None = None
