"""What a job does, in terms that are the same for every repo. `None` always means that its config does not say."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from autotune.stacks.knobs import Policy
from autotune.stacks.resolved_args import ResolvedArgs

SHARE = "of the run"  # a unit, like epochs, steps and samples


class Quantity(NamedTuple):
    value: float
    formula: str  # how the repo arrives at it

    def __str__(self) -> str:
        return f"{self.value:.8g} ({self.formula})"


class Span(NamedTuple):
    amount: float
    unit: str

    def __str__(self) -> str:
        return f"{self.amount:.12g} {self.unit}"


WHOLE_RUN = Span(1, SHARE)


@dataclass(frozen=True)
class Schedule:
    """What follows the warm-up."""

    shape: str  # constant, linear, cosine, step, exponential, or the repo's own word
    ends: Span | None = None  # where the decay reaches its floor
    floor: float | None = None
    drops: tuple[Span, ...] = ()  # of a step schedule
    factor: float | None = None  # of each drop; the power of a polynomial

    @staticmethod
    def of_steps(drops: Sequence[float], length: float | None, unit: str, factor: float | None) -> Schedule:
        """A drop at or after the end never happens."""
        reached = tuple(Span(drop, unit) for drop in drops if length is None or drop < length)
        return Schedule("step", drops=reached, factor=factor) if reached and factor != 1 else Schedule("constant")

    @staticmethod
    def repeated(period: float | None, length: float | None, first: float = 0) -> list[float]:
        """The places of a drop that repeats. The first thousand are enough to tell two schedules apart."""
        return [first + period * n for n in range(1, 1001)] if period and length and period > 0 else []

    def __str__(self) -> str:
        parts = (
            self.factor is not None and f"by {self.factor:g}",
            self.drops and f"at {', '.join(map(str, self.drops[:4]))}{', ...' if self.drops[4:] else ''}",
            self.floor is not None and f"to {self.floor:g}",
            self.ends and ("at the end" if self.ends == WHOLE_RUN else f"at {self.ends}"),
        )
        return " ".join([self.shape, *(part for part in parts if isinstance(part, str))])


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
    precision: str | None = None  # MindSpore's level, or else fp32, fp16, pure fp16 or bf16
    scale: Policy | None = None
    drops_overflow: bool | None = None


def quantity(args: ResolvedArgs, name: str, times: Mapping[str, float] | None = None) -> Quantity | None:
    """A setting, multiplied by labelled factors."""
    if (value := args.number(name)) is None:
        return None
    factors = {label: factor for label, factor in (times or {}).items() if factor != 1}
    terms = [f"{name} {value:.12g}", *(f"{factor:.12g} {label}" for label, factor in factors.items())]
    return Quantity(value * math.prod(factors.values()), " × ".join(terms))


def span(amount: float | None, unit: str | None = None) -> Span | None:
    """With no unit, an amount below 1 is a share of the run and any other is a count of steps."""
    return None if amount is None else Span(amount, unit or (SHARE if 0 < amount < 1 else "steps"))
