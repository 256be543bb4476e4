"""What a job does, in terms that are the same for every repo, and what counts as the same in two jobs.

`None` always means that the configs do not say enough.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from autotune.core.findings import GLOBAL_BATCH
from autotune.core.recipe import show_value
from autotune.stacks import ResolvedArgs
from autotune.stacks.knobs import Dynamic, Policy

SHARE = "of the run"  # a unit, like epochs, steps and samples
_ROUNDING = 0.01  # A scaled LR or a converted warm-up is written to two or three digits.
_KINDS = {"O0": "fp32", "O1": "fp16", "O2": "fp16", "O3": "pure fp16", "auto": "fp16"}  # of MindSpore's levels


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
class Decay:
    """The LR schedule that follows the warm-up."""

    shape: str  # constant, linear, cosine, step, exponential, or the repo's own word
    ends: Span | None = None  # where the decay reaches its floor
    floor: float | None = None
    drops: tuple[Span, ...] = ()  # of a step schedule
    factor: float | None = None  # of each drop; the power of a polynomial

    @staticmethod
    def of_steps(drops: Sequence[float], length: Span | None, unit: str, factor: float | None) -> Decay:
        """A step schedule, without the drops that come at or after the end of the run."""
        reached = tuple(Span(drop, unit) for drop in drops if length is None or drop < length.amount)
        return Decay("step", drops=reached, factor=factor) if reached and factor != 1 else Decay("constant")

    @staticmethod
    def every(period: float | None, length: Span | None) -> list[float]:
        """The places of a drop that repeats. The first thousand are enough to tell two schedules apart."""
        return [period * n for n in range(1, 1001)] if period and length and period > 0 else []

    def __str__(self) -> str:
        parts = (
            self.factor is not None and f"by {self.factor:g}",
            self.drops and f"at {', '.join(map(str, self.drops[:4]))}{', ...' if self.drops[4:] else ''}",
            self.floor is not None and f"to {self.floor:g}",
            self.ends and ("at the end" if self.ends == WHOLE_RUN else f"at {self.ends}"),
        )
        return " ".join([self.shape, *(part for part in parts if isinstance(part, str))])


@dataclass
class TrainingSetup:
    batch: Quantity | None = None  # samples in one update, over all devices
    lr: Quantity | None = None  # the peak that the optimizer is given
    schedule: Decay | None = None
    length: Span | None = None
    warmup: Span | None = None
    weight_decay: Quantity | None = None
    optimizer: object = None  # as the config names it
    ema: float | None = None  # the decay, or 0 if it is off
    precision: str | None = None  # MindSpore's level, or else fp32, fp16, pure fp16 or bf16
    scale: Policy | None = None
    drops_overflow: bool | None = None


def quantity(args: ResolvedArgs, name: str, times: Mapping[str, float] | None = None) -> Quantity | None:
    value = args.number(name)
    return None if value is None else scaled(Quantity(value, f"{name} {value:.12g}"), times or {})


def scaled(amount: Quantity | None, times: Mapping[str, float]) -> Quantity | None:
    """The amount multiplied by these factors, each of which its formula names by a label."""
    terms = "".join(f" × {factor:.12g} {label}" for label, factor in times.items() if factor != 1)
    return amount and Quantity(amount.value * math.prod(times.values()), amount.formula + terms)


def span(amount: float | None, unit: str | None = None) -> Span | None:
    """With no unit, an amount below 1 is a share of the run and any other is a count of steps."""
    return None if amount is None else Span(amount, unit or (SHARE if 0 < amount < 1 else "steps"))


class Aspect(NamedTuple):
    kind: str
    label: str
    field: str  # of `TrainingSetup`
    same: Callable[[Any, Any, TrainingSetup, TrainingSetup], bool | None]  # given both values, then both set-ups
    show: Callable[[Any], str] = str


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=_ROUNDING)


def _same_share(a: Span, b: Span, reference: TrainingSetup, port: TrainingSetup) -> bool | None:
    shares = []
    for part, job in ((a, reference), (b, port)):
        whole = Span(1, part.unit) if part.unit == SHARE or part.amount == 0 else job.length
        if not (whole and whole.amount and whole.unit == part.unit):
            return None
        shares.append(part.amount / whole.amount)
    return _close(*shares)


def _same_span(a: Span, b: Span, reference: TrainingSetup, port: TrainingSetup) -> bool | None:
    """Epochs and steps are compared as shares of their runs, since no config gives the data's size."""
    is_comparable = a.unit == b.unit or 0 in (a.amount, b.amount)
    return _close(a.amount, b.amount) if is_comparable else _same_share(a, b, reference, port)


def _same_schedule(a: Decay, b: Decay, reference: TrainingSetup, port: TrainingSetup) -> bool | None:
    def apart(first: Span, second: Span) -> bool:
        """A schedule that is only stretched over another length is reported as that length."""
        return _same_span(first, second, reference, port) is False and not _same_share(first, second, reference, port)

    peak = max((job.lr.value for job in (reference, port) if job.lr), default=0)
    differences = (
        a.shape != b.shape,
        a.ends and b.ends and apart(a.ends, b.ends),
        a.floor is not None and b.floor is not None and abs(a.floor - b.floor) > _ROUNDING * peak,
        a.factor is not None and b.factor is not None and not math.isclose(a.factor, b.factor, rel_tol=1e-4),
        a.drops and b.drops and (len(a.drops) != len(b.drops) or any(map(apart, a.drops, b.drops))),
    )
    return not any(differences)


def _optimizer_family(name: object) -> str:
    """MindSpore's Momentum is PyTorch's SGD, and a fused kernel is the same optimizer."""
    text = str(name).lower().replace("_", "").removeprefix("fused")
    return "adamw" if "adamw" in text and "nadam" not in text else "sgd" if text in ("momentum", "nesterov") else text


def _same_optimizer(a: object, b: object, reference: TrainingSetup, port: TrainingSetup) -> bool | None:
    families = {_optimizer_family(a), _optimizer_family(b)}
    decays = any(job.weight_decay is None or job.weight_decay.value for job in (reference, port))
    return len(families) == 1 or (families == {"adam", "adamw"} and not decays)


def _same_overflow(a: bool, b: bool, reference: TrainingSetup, port: TrainingSetup) -> bool | None:
    never_overflows = all(job.precision in ("fp32", "O0") for job in (reference, port))
    follows_from_scale = isinstance(reference.scale, Dynamic) != isinstance(port.scale, Dynamic)
    return a == b or never_overflows or follows_from_scale


def _same_precision(a: str, b: str, *_: TrainingSetup) -> bool | None:
    return a == b if a in _KINDS and b in _KINDS else _KINDS.get(a, a) == _KINDS.get(b, b)


ASPECTS = (
    Aspect(GLOBAL_BATCH, "global batch", "batch", lambda a, b, *_: a.value == b.value),
    Aspect("lr", "effective LR", "lr", lambda a, b, *_: _close(a.value, b.value)),
    Aspect("schedule", "LR schedule", "schedule", _same_schedule),
    Aspect("length", "length of training", "length", lambda a, b, *_: a == b if a.unit == b.unit else None),
    Aspect("warmup", "warm-up", "warmup", _same_span),
    Aspect("weight-decay", "weight decay", "weight_decay", lambda a, b, *_: _close(a.value, b.value)),
    Aspect("optimizer", "optimizer", "optimizer", _same_optimizer),
    Aspect("ema", "EMA", "ema", lambda a, b, *_: _close(1 - a, 1 - b), lambda d: f"on, with decay {d}" if d else "off"),
    Aspect("amp-level", "amp level", "precision", _same_precision),
    # Two dynamic scales are the same, since each soon forgets its start.
    Aspect("loss-scale", "loss scale", "scale", lambda a, b, *_: str(a) == str(b)),
    Aspect("drop-overflow", "dropping of overflowed steps", "drops_overflow", _same_overflow, show_value),
)
