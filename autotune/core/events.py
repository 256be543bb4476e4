"""What a training run tells us, whether by log line, by the kit or from a tracker's file.

`step` counts from the start of the run, across epochs. In a log without steps it counts another `Unit`.
Nothing changes an event. Those that come with every line are not frozen only because that slows a log's reading.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

Unit = Literal["step", "epoch", "record"]


@dataclass(slots=True)
class Loss:
    step: int
    value: float
    time: float | None = None  # seconds on any one clock, where the line has a time
    grad_norm: float | None = None  # This and the learning rate are from the same line.
    lr: float | None = None
    shows_progress: bool = True  # A GAN's loss or a policy's may rise or stand still while the model learns.


@dataclass(frozen=True, slots=True)
class MissingLoss:
    """A training report without its loss, on a step that was not skipped. Megatron leaves out a NaN."""

    step: int


@dataclass(frozen=True, slots=True)
class Reward:
    """The reward of reinforcement learning. It comes before the loss of the same line."""

    step: int
    value: float


class Standing(IntEnum):
    """How surely a printed score is the wanted evaluation's. A lead of one is a guess, and a lead of two settles it."""

    TRAINING = -2
    RUNNING_MEAN = 0  # or one class's score
    BESIDE_THE_LOSS = 2
    UNMARKED = 3
    EVALUATION = 4  # a word such as `val` marks it
    NAMED = 5  # it has exactly the wanted name
    NAMED_EVALUATION = 6


@dataclass(frozen=True, slots=True)
class Origin:
    """Where in a log a score was printed."""

    metric: str  # the metric that it could be, which may differ from its printed name
    statement: tuple[str, int] = ("", 0)  # the line's words, and how often this evaluation had printed them before
    evaluation: int = 0  # counted from 1
    line: str = ""
    at: int = 0  # the score's place in the line
    standing: Standing = Standing.TRAINING
    is_average: bool = False  # It scores an average of the weights, which is the model that such a job ships.
    is_final: bool = False

    @property
    def rank(self) -> int:
        return self.standing + 10 * self.is_average


@dataclass(frozen=True, slots=True)
class Metric:
    step: int
    name: str
    value: float
    time: float | None = None
    origin: Origin | None = field(default=None, compare=False, repr=False)

    def may_be(self, metric: str) -> bool:
        return metric == self.name or (self.origin is not None and metric == self.origin.metric)


@dataclass(slots=True)
class Overflows:
    """Overflows since the previous report."""

    step: int
    count: int


@dataclass(slots=True)
class LossScale:
    step: int
    value: float


@dataclass(frozen=True, slots=True)
class UpdateError:
    """What the probe measured where it found a fault, as shares of what fp32 would have given."""

    step: int
    gradient_error: float = 0.0
    lost_updates: float = 0.0


@dataclass(frozen=True, slots=True)
class Length:
    """The log says how many steps a full run has. 0 takes back what turned out to be the length of an epoch."""

    steps: int


@dataclass(frozen=True, slots=True)
class Epoch:
    """The log says which epoch this is, counted from 1, and perhaps how many a full run has."""

    step: int
    number: int
    epochs: int | None


@dataclass(frozen=True, slots=True)
class Restart:
    """The job started again, or resumed from an earlier checkpoint, at this step."""

    step: int
    after_range_test: bool = False  # What came before only tried out learning rates.


Topic = Literal["bf16", "fp16", "crash", "nan", "nan-gradient", "no-gradient", "ranks-take-turns", "unread-loss"]


@dataclass(frozen=True, slots=True)
class Notice:
    """A line that is no part of the curve, but that a diagnosis should take into account."""

    step: int
    topic: Topic
    line: str


@dataclass(frozen=True, slots=True)
class GaveUp:
    """The trainer says that it is ending because of its arithmetic."""

    step: int
    kind: str  # of the finding that this amounts to
    line: str


Measurement = Loss | Metric | Overflows | LossScale  # what a curve holds
Event = Measurement | MissingLoss | Reward | UpdateError | Length | Epoch | Restart | GaveUp | Notice


@dataclass(frozen=True)
class LogPatterns:
    """The user's regular expressions, each with one group and applied line by line."""

    step: str | None = None
    loss: str | None = None
    metric: str | None = None
    overflows: str | None = None
    loss_scale: str | None = None
