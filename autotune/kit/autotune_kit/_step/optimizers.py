"""An optimizer's rule and its schedule, each apart from the model and from the other.

The rule is tried on weights of 1, with fixed gradients and a fixed rate. So a fault in a layer cannot show here, nor
can a warm-up hide one, and momentum, which the first update does not use, is seen too.
"""

from __future__ import annotations

import math
import re
import time
import zlib
from abc import ABC, abstractmethod
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from autotune_kit._events import number
from autotune_kit._step.arrays import norm, sample
from autotune_kit._step.framework import MADE_AT, Framework, instances_of
from autotune_kit._step.schema import FACTORS, Group

TRIAL_RATE = 0.25
TRIAL_GRADIENTS = (0.01, -0.01, 0.04, 0.004)
STEPS = sorted({*range(64), *(round(64 * 1.03**power) for power in range(330))})  # to a million
SCHEDULER_STEPS = 50_000
SCHEDULER_SECONDS = 3
FIRST_RATES = "_autotune_rates"  # an attribute of an optimizer
_SCHEDULER = re.compile(r"Scheduler|LR$|^OneCycle$")
_POSITIONS = {"last_epoch", "last_batch_iteration"}  # how PyTorch's and DeepSpeed's schedulers count their steps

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
    has_scheduler = False

    def __init__(self, framework: Framework, optimizer: Any) -> None:
        self.groups: list[Group] = []
        self.tried: dict[int, tuple[int, list[float]]] = {}  # by a weight's id, its group and its trial moves
        self.seen: list[list[float]] = []  # each group's rate, at each update
        self.digests: list[dict[int, int]] = []  # of each weight after each real update
        self._framework, self._optimizer = framework, optimizer
        self._norms: list[float] = []
        self._first: dict[int, Any] = {}  # a sample of each gradient at the first update

    @abstractmethod
    def rates(self) -> list[float]: ...

    @abstractmethod
    def apply(self, gradient_for: Callable[[Any], Any]) -> None:
        """Makes one update at `TRIAL_RATE`."""

    @abstractmethod
    def rates_ahead(self, steps: Sequence[int], accumulation: int) -> Iterable[list[float]]:
        """Returns the rates at as many of these steps as its schedule can tell."""

    @property
    def all_weights(self) -> list[Any]:
        return [weight for group in self.weights for weight in group]

    def gradients(self) -> Iterator[tuple[Any, Any]]:
        """Yields each weight with its gradient in the first updates, and notes their norm."""
        if len(self.seen) < len(FACTORS):
            squares = product = 0.0
            for weight in self.all_weights:
                array = self._gradient(weight) / self.loss_scale
                squares += norm(array) ** 2
                product += float(np.vdot(self._first.setdefault(id(weight), sample(array)), sample(array)))
                yield weight, array
            self._norms.append(math.copysign(math.sqrt(squares), product))

    def _gradient(self, weight: Any) -> Any:
        tensor = self._framework.gradient_of(weight)
        return np.zeros(weight.shape, np.float32) if tensor is None else self._framework.to_numpy(tensor)

    def note_update(self) -> None:
        self.seen.append(self.rates())

    def awaits_first_epoch(self, accumulation: int) -> bool:
        """Whether its scheduler has not been stepped, but may be when the epoch ends."""
        return False

    def awaits_updates(self, accumulation: int) -> bool:
        """A rate that cannot be read ahead can only be watched."""
        is_watched = not self.is_scheduled and (self.has_scheduler or self.seen[-1] != self.seen[0])
        return is_watched or len(self.seen) < len(FACTORS) or self.awaits_first_epoch(accumulation)

    def try_rule(self, first_group: int) -> None:
        """Notes how far each trial update moves each weight, in units of the rate."""
        places = {id(weight): [1.0] for weight in self.all_weights}
        with self._undone(from_ones=True):
            for gradient in TRIAL_GRADIENTS:
                self.apply(partial(self._filled, gradient * self.loss_scale))
                for weight in self.all_weights:
                    places[id(weight)].append(float(sample(self._framework.to_numpy(weight)).mean(dtype=np.float64)))
        for index, (weights, settings) in enumerate(zip(self.weights, self.settings), first_group):
            group = Group(type(self._optimizer).__name__, settings, has_scheduler=self.has_scheduler, norms=self._norms)
            group.line, group.step_line = vars(self._optimizer).get(MADE_AT), self._framework.line(own=True)
            self.groups.append(group)
            self.tried.update((id(each), (index, list(np.diff(places[id(each)]) / TRIAL_RATE))) for each in weights)

    def try_update(self) -> None:
        """Applies the gradients that it was given, and notes the weights that result."""
        framework = self._framework
        with self._undone(from_ones=framework.is_unsharded):  # Ranks that were to shard may start from other weights.
            self.apply(lambda weight: framework.from_numpy(self._gradient(weight), weight))
            self.digests.append({id(each): zlib.crc32(framework.to_numpy(each).tobytes()) for each in self.all_weights})

    @contextmanager
    def _undone(self, *, from_ones: bool) -> Iterator[None]:
        """Puts the weights back afterwards."""
        before = [(weight, self._framework.to_numpy(weight)) for weight in self.all_weights]
        for weight, array in before if from_ones else ():
            self._framework.overwrite(weight, np.ones_like(array))
        yield
        for weight, array in before:
            self._framework.overwrite(weight, array)

    def _filled(self, value: float, like: Any) -> Any:
        return self._framework.from_numpy(np.full(like.shape, value, np.float32), like)

    def fill_schedules(self, accumulation: int) -> None:
        steps = [step for step in STEPS if step < (self.length or math.inf) or step < len(self.seen)]
        seen = [self.seen[step] for step in steps if step < len(self.seen)]
        is_assumed = self.awaits_first_epoch(accumulation)
        ahead = list(self.rates_ahead(steps[len(seen) :], accumulation))
        is_known = bool(ahead) or (self.length is not None and len(seen) == len(steps))  # A short run may be all seen.
        for index, group in enumerate(self.groups):
            group.rates = [rates[index] for rates in (*seen, *ahead)]
            group.steps, group.read_ahead, group.length = steps[: len(group.rates)], is_known, self.length
            group.is_assumed = is_assumed and bool(ahead)


def until_decayed(rates: Iterable[list[float]], seen: Sequence[list[float]]) -> list[list[float]]:
    """Cuts the rates off, as nothing tells where the run ends, and past that end a cosine rises again."""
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

    def __init__(self, framework: Framework, optimizer: Any, epoch: int | None) -> None:
        """`epoch` is the number of batches in one."""
        super().__init__(framework, optimizer)
        self._groups: list[Mapping[str, Any]] = optimizer.param_groups
        self.weights = [[weight for weight in group["params"] if weight.requires_grad] for group in self._groups]
        self.settings = [settings_in(group.get) for group in self._groups]
        # Accelerate and DeepSpeed give the scheduler a wrapper of the optimizer, which has the same groups.
        found = instances_of(lambda kind: any(_SCHEDULER.search(base.__name__) for base in kind.__mro__))
        wrapped = ((each, getattr(each, "__dict__", {}).get("optimizer")) for each in found)
        ours = [each for each, its in wrapped if getattr(its, "param_groups", None) is self._groups]
        inner = [id(part) for each in ours for part in getattr(each, "_schedulers", ())]
        outer = [each for each in ours if id(each) not in inner and vars(each).keys() & _POSITIONS]
        first = vars(optimizer).get(FIRST_RATES, ())  # A rate that is computed anew is another object.
        self.has_scheduler = bool(ours) or any(rate is not group["lr"] for rate, group in zip(first, self._groups))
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
        return sum(int(number(getattr(self._scheduler, name, 0))) for name in _POSITIONS)
