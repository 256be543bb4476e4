"""An optimizer's rule and its schedule, each apart from the model and from the other.

The rule is tried on weights of 1, with fixed gradients and a fixed rate. So a fault in a layer cannot show here, nor
can a warm-up hide one, and momentum, which the first update does not use, is seen too.
"""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from functools import partial
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from autotune_kit._compare.arrays import sample
from autotune_kit._compare.framework import Framework, instances_of
from autotune_kit._compare.model import Group
from autotune_kit._events import number

TRIAL_RATE = 0.25
TRIAL_GRADIENTS = (0.01, -0.01, 0.04, 0.004)
STEPS = sorted({*range(64), *(round(64 * 1.03**power) for power in range(330))})  # to a million
SCHEDULER_STEPS = 50_000
SCHEDULER_SECONDS = 3

# Each under PyTorch's name, with MindSpore's.
_SETTINGS = {
    "eps": "epsilon",
    "nesterov": "use_nesterov",
    "alpha": "decay",
    **{name: name for name in ("weight_decay", "momentum", "dampening", "beta1", "beta2", "amsgrad", "loss_scale")},
}


def settings_in(read: Callable[[str], Any]) -> dict[str, Any]:
    values = {name: read(other) if read(name) is None else read(name) for name, other in _SETTINGS.items()}
    values.update(zip(("beta1", "beta2"), read("betas") or ()))
    found: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, bool):
            found[name] = value
        elif isinstance(value, (int, float)) or tuple(getattr(value, "shape", (0,))) in ((), (1,)):
            found[name] = float(f"{number(value):.6g}")  # as it was typed, before fp32
    return found


class Optimizer(ABC):
    weights: list[list[Any]]  # by group
    settings: list[dict[str, Any]]
    loss_scale = 1.0  # by which it divides the gradients
    length: int | None = None
    is_scheduled = False  # by an object that can be read ahead

    def __init__(self, framework: Framework, optimizer: Any) -> None:
        self.name = type(optimizer).__name__
        self.seen: list[list[float]] = []  # each group's rate, at each update
        self._framework, self._optimizer = framework, optimizer

    @abstractmethod
    def gradient(self, weight: Any) -> Any:
        """The one that it was given at the first update, or None."""

    @abstractmethod
    def rates(self) -> list[float]: ...

    @abstractmethod
    def apply(self, gradient_for: Callable[[Any], Any], rate: float) -> None: ...

    @abstractmethod
    def rates_ahead(self, steps: Sequence[int], accumulation: int) -> Iterable[list[float]]:
        """For as many of these steps as its schedule can tell."""

    def note_update(self) -> None:
        self.seen.append(self.rates())

    def awaits_first_epoch(self, accumulation: int) -> bool:
        """Its scheduler has not been stepped, but may be when the epoch ends."""
        return False

    def trial_moves(self) -> dict[int, list[float]]:
        """By a weight's id, how far each trial update moves it, in units of the rate."""
        framework, weights = self._framework, [weight for group in self.weights for weight in group]
        before = [framework.to_numpy(weight) for weight in weights]
        places = {id(weight): [1.0] for weight in weights}
        for weight in weights:
            framework.overwrite(weight, np.ones(weight.shape, np.float32))
        for gradient in TRIAL_GRADIENTS:
            self.apply(partial(self._filled, gradient * self.loss_scale), TRIAL_RATE)
            for weight in weights:
                places[id(weight)].append(float(sample(framework.to_numpy(weight)).mean(dtype=np.float64)))
        for weight, array in zip(weights, before):
            framework.overwrite(weight, array)
        return {key: (np.diff(path) / TRIAL_RATE).tolist() for key, path in places.items()}

    def _filled(self, value: float, like: Any) -> Any:
        return self._framework.from_numpy(np.full(like.shape, value, np.float32), like)

    def fill_schedules(self, groups: Sequence[Group], accumulation: int) -> None:
        steps = [step for step in STEPS if step < (self.length or math.inf) or step < len(self.seen)]
        seen = [self.seen[step] for step in steps if step < len(self.seen)]
        is_assumed = self.awaits_first_epoch(accumulation)
        ahead = list(self.rates_ahead(steps[len(seen) :], accumulation))
        for index, group in enumerate(groups):
            group.rates = [rates[index] for rates in (*seen, *ahead)]
            group.steps, group.read_ahead, group.length = steps[: len(group.rates)], bool(ahead), self.length
            group.is_assumed = is_assumed and bool(ahead)


def until_decayed(rates: Iterable[list[float]], seen: Sequence[list[float]]) -> list[list[float]]:
    """Nothing tells where the run ends, and past that end a formula means nothing: PyTorch's cosine rises again."""
    kept: list[list[float]] = []
    peak, latest = max(map(max, seen)), max(seen[-1])
    for each in rates:
        if max(each) > latest * 1.001 and latest < peak:
            return kept[:-1]
        kept.append([max(rate, 0.0) for rate in each])
        peak, latest = max(peak, *each), max(each)
        if latest < 1e-6 * peak:
            break
    return kept


class GroupedOptimizer(Optimizer):
    """PyTorch's kind, which MindSpore has too: `param_groups`, and a scheduler that the script steps."""

    def __init__(self, framework: Framework, optimizer: Any, scheduler_type: type, epoch: int | None) -> None:
        """`epoch` counts batches."""
        super().__init__(framework, optimizer)
        self._groups: list[Mapping[str, Any]] = optimizer.param_groups
        self.weights = [[weight for weight in group["params"] if weight.requires_grad] for group in self._groups]
        self.settings = [settings_in(group.get) for group in self._groups]
        ours = [each for each in instances_of(scheduler_type) if getattr(each, "optimizer", None) is optimizer]
        inner = [id(part) for each in ours for part in getattr(each, "_schedulers", ())]
        outer = [each for each in ours if id(each) not in inner and hasattr(each, "last_epoch")]
        self._scheduler = outer[0] if len(outer) == 1 and not hasattr(outer[0], "patience") else None
        self._epoch = epoch
        self._positions: list[int] = []  # the scheduler's, at each update

    def rates(self) -> list[float]:
        return [number(group["lr"] or 0.0) for group in self._groups]

    def note_update(self) -> None:
        super().note_update()
        self._positions.append(self._position())
        self.is_scheduled = self._position() != self._positions[0]

    def awaits_first_epoch(self, accumulation: int) -> bool:
        is_in_first = not self._epoch or len(self.seen) <= math.ceil(self._epoch / accumulation)
        return self._scheduler is not None and is_in_first and self._position() == self._positions[0]

    def rates_ahead(self, steps: Sequence[int], accumulation: int) -> Iterable[list[float]]:
        start, *later = *self._positions, self._position()
        moves = ((update, position - start) for update, position in enumerate(later, 1) if position != start)
        every, stride = next(moves, (math.ceil((self._epoch or 0) / accumulation), 1))
        was_stepped = self._position() != start or every >= len(self.seen)  # an epoch ends after its last update
        if self._scheduler is None or not was_stepped or later == [start]:
            return []
        return until_decayed(self._stepping([start + step // every * stride for step in steps]), self.seen)

    def _stepping(self, positions: Sequence[int]) -> Iterator[list[float]]:
        assert self._scheduler is not None
        reached, deadline = self._position(), time.process_time() + SCHEDULER_SECONDS
        last = min(reached + SCHEDULER_STEPS, getattr(self._scheduler, "total_steps", math.inf) - 1)
        for position in positions:
            if position > last or time.process_time() > deadline:
                return
            try:
                for _ in range(position - reached):
                    self._scheduler.step()
            except (ArithmeticError, LookupError, ValueError):  # the script's own formula or table, past its end
                return
            reached = max(reached, position)
            yield self.rates()

    def _position(self) -> int:
        return 0 if self._scheduler is None else int(number(self._scheduler.last_epoch))
