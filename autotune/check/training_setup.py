"""What a job does, in terms that are the same for every repo. `None` always means that its config does not say."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from autotune.core.recipe import show_value
from autotune.stacks.knobs import Policy
from autotune.stacks.resolved_args import ResolvedArgs

Unit = Literal["epochs", "steps", "samples", "of the run"]


@dataclass(frozen=True)
class Quantity:
    """A number, and how the repo arrives at it."""

    value: float
    formula: str


@dataclass(frozen=True)
class Span:
    amount: float
    unit: Unit

    def __str__(self) -> str:
        return f"{show_value(self.amount)} {self.unit}"


@dataclass(frozen=True)
class Schedule:
    """What follows the warm-up."""

    shape: str  # constant, linear, cosine, step, exponential, or the repo's own word
    ends: Span | None = None  # where the decay reaches its floor
    floor: float | None = None
    drops: tuple[Span, ...] | None = None  # of a step schedule
    factor: float | None = None  # of each drop; the power of a polynomial


@dataclass(frozen=True)
class Precision:
    kind: str  # "fp32", "mixed fp16", "pure fp16" or "bf16"
    level: str | None = None  # MindSpore's name for it; other frameworks use the same names for other things

    def __str__(self) -> str:
        return f"{self.kind} ({self.level})" if self.level else self.kind


_KINDS = {"O0": "fp32", "O1": "mixed fp16", "O2": "mixed fp16", "O3": "pure fp16", "auto": "mixed fp16"}
PRECISIONS = {level: Precision(kind, level) for level, kind in _KINDS.items()}
PRECISIONS |= {kind.removeprefix("mixed "): Precision(kind) for kind in (*_KINDS.values(), "bf16")}
WHOLE_RUN = Span(1, "of the run")


@dataclass(frozen=True)
class TrainingSetup:
    batch: Quantity | None = None  # samples in one update, over all devices
    lr: Quantity | None = None  # the peak that the optimizer is given
    schedule: Schedule | None = None
    length: Span | None = None
    warmup: Span | None = None
    weight_decay: Quantity | None = None
    optimizer: object = None  # as the config names it
    ema: float | None = None  # the decay; 0 is off
    precision: Precision | None = None
    scale: Policy | None = None
    drops_overflow: bool | None = None


def quantity(args: ResolvedArgs, name: str, times: Mapping[str, float] | None = None) -> Quantity | None:
    """A setting, multiplied by labelled factors."""
    value = args.number(name)
    if value is None:
        return None
    factors = {label: factor for label, factor in (times or {}).items() if factor != 1}
    terms = [f"{name} {show_value(value)}", *(f"{show_value(factor)} {label}" for label, factor in factors.items())]
    return Quantity(value * math.prod(factors.values()), " × ".join(terms))


def span(amount: float | None, unit: Unit) -> Span | None:
    return None if amount is None else Span(amount, unit)


def warmup_span(amount: float | None) -> Span | None:
    """Where a repo takes either: below 1 is a fraction, and the rest are steps."""
    return span(amount, "of the run" if amount and amount < 1 else "steps")


def steps_down(drops: tuple[float, ...], length: float | None, unit: Unit, factor: float | None) -> Schedule:
    """A drop at or after the end never happens."""
    reached = tuple(Span(drop, unit) for drop in drops if length is None or drop < length)
    return Schedule("step", drops=reached, factor=factor) if reached and factor != 1 else Schedule("constant")


def every(period: float | None, length: float | None, first: float = 0) -> tuple[float, ...]:
    """The places of a drop that repeats; the first thousand tell two schedules apart."""
    if not period or not length or period < 0:
        return ()
    return tuple(first + period * n for n in range(1, min(int(length / period), 1000) + 1))


def replicas(args: ResolvedArgs, switch: str | None) -> int:
    """The devices that share a batch. A reference has no command, and a launch script may turn the switch on."""
    runs_alone = switch and args.job.shows_flags and not args.is_on(switch)
    return 1 if runs_alone else args.devices
