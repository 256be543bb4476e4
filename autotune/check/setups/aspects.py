"""What is compared in two jobs, and what counts as the same in each."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from autotune.check.setups import SHARE, Schedule, Span, TrainingSetup
from autotune.core.findings import GLOBAL_BATCH
from autotune.core.recipe import show_value
from autotune.stacks.knobs import Dynamic

ROUNDING = 0.01  # A scaled LR or a converted warm-up is written to two or three digits.

_KINDS = {"O0": "fp32", "O1": "fp16", "O2": "fp16", "O3": "pure fp16", "auto": "fp16"}  # MindSpore's levels

Answer = bool | None  # None means that the configs do not say enough to tell.


class Aspect(NamedTuple):
    kind: str
    label: str
    field: str  # of `TrainingSetup`
    same: Callable[[Any, Any, TrainingSetup, TrainingSetup], Answer]  # reference, port, and their set-ups
    show: Callable[[Any], str] = str


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=ROUNDING)


def _share(part: Span, job: TrainingSetup) -> float | None:
    if part.unit == SHARE or part.amount == 0:
        return part.amount
    whole = job.length
    return part.amount / whole.amount if whole and whole.amount and whole.unit == part.unit else None


def _same_span(a: Span, b: Span, reference: TrainingSetup, port: TrainingSetup) -> Answer:
    """Epochs and steps meet as shares of their runs, since no config gives the data's size."""
    if a.unit == b.unit or 0 in (a.amount, b.amount):
        return _close(a.amount, b.amount)
    first, second = _share(a, reference), _share(b, port)
    return None if first is None or second is None else _close(first, second)


def _same_schedule(a: Schedule, b: Schedule, reference: TrainingSetup, port: TrainingSetup) -> Answer:
    def apart(first: Span, second: Span) -> bool:
        """A schedule that is only stretched over another length is reported as that length."""
        shares = _share(first, reference), _share(second, port)
        stretched = shares[0] is not None and shares[1] is not None and _close(shares[0], shares[1])
        return _same_span(first, second, reference, port) is False and not stretched

    peak = max((job.lr.value for job in (reference, port) if job.lr), default=0)
    differences = (
        a.shape != b.shape,
        a.ends and b.ends and apart(a.ends, b.ends),
        a.floor is not None and b.floor is not None and abs(a.floor - b.floor) > ROUNDING * peak,
        a.factor is not None and b.factor is not None and not math.isclose(a.factor, b.factor, rel_tol=1e-4),
        a.drops and b.drops and (len(a.drops) != len(b.drops) or any(map(apart, a.drops, b.drops))),
    )
    return not any(differences)


def _optimizer_family(name: object) -> str:
    """MindSpore's Momentum is PyTorch's SGD, and a fused kernel is the same optimizer."""
    text = str(name).lower().replace("_", "").removeprefix("fused")
    return "adamw" if "adamw" in text and "nadam" not in text else "sgd" if text in ("momentum", "nesterov") else text


def _same_optimizer(a: object, b: object, reference: TrainingSetup, port: TrainingSetup) -> Answer:
    families = {_optimizer_family(a), _optimizer_family(b)}
    decays = any(job.weight_decay is None or job.weight_decay.value for job in (reference, port))
    return len(families) == 1 or (families == {"adam", "adamw"} and not decays)


def _same_overflow(a: bool, b: bool, reference: TrainingSetup, port: TrainingSetup) -> Answer:
    never_overflows = all(job.precision in ("fp32", "O0") for job in (reference, port))
    follows_from_scale = isinstance(reference.scale, Dynamic) != isinstance(port.scale, Dynamic)
    return a == b or never_overflows or follows_from_scale


def _same_precision(a: str, b: str, *_: TrainingSetup) -> Answer:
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
