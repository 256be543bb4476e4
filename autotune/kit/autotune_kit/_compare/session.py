"""What both sides go through: the first forward pass, the first update, and a few more for the learning rate."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from contextlib import contextmanager
from typing import Any, Callable, Iterator, Sequence, TypeVar

import numpy as np

from autotune_kit import _events
from autotune_kit._compare.arrays import norm, summary
from autotune_kit._compare.framework import Framework, Step
from autotune_kit._compare.model import Group, Input, Side
from autotune_kit._compare.optimizers import Optimizer
from autotune_kit._compare.tracer import Tracer, Weights, first_layer_input
from autotune_kit._watch.run import digest

UPDATES = 8
SECONDS = 8  # after the first update, at which a slow script is ended sooner

AnyTracer = TypeVar("AnyTracer", bound=Tracer)


class Session(ABC):
    framework: Framework
    weights: Weights
    side: Side

    def __init__(self, on_end: Callable[[Session, BaseException | None], None]) -> None:
        """`on_end` does not return."""
        self.has_begun = False
        self.is_busy = False  # the hooks then pass every call on
        self.updates = 0
        self.optimizers: dict[int, Optimizer] = {}
        self.failure: Exception | None = None  # of the latest attempt
        self._on_end = on_end
        self._groups: dict[int, list[Group]] = {}
        self._gradients_are_the_first = True
        self._deadline = 0.0
        self._weights_digest = ""

    @abstractmethod
    def examine(self, step: Step, own: Sequence[Any]) -> None:
        """`own` is the script's own batch. Ends with one pass that makes gradients."""

    @abstractmethod
    def see_gradient(self, number: int, gradient: Any) -> None: ...

    def wants_more_updates(self) -> bool:
        return any(optimizer.awaits_first_epoch(self.side.accumulation) for optimizer in self.optimizers.values())

    @abstractmethod
    def write(self) -> None: ...

    def first_step(self, framework: Framework, step: Step) -> None:
        with self._working():
            self.framework, self.weights = framework, Weights(framework)
            own = [framework.to_numpy(tensor) for tensor in step.batch]
            size = len(own[0]) if own else 0
            self.side = Side(
                framework.name,
                exact=framework.is_exact(),
                processes=framework.processes(),
                batch_size=size,
                samples=size,
                inputs=[Input(name, summary(array)) for name, array in zip(step.names, own)],
                first_layer_input=first_layer_input(framework, step, self.tensors(step, own)),
                weights=self.weights.described,
            )
            self.examine(step, own)
            self._weights_digest = self._digest()
            self.has_begun = True
        _events.write({"first_step": {"calls": len(self.side.calls)}})

    def later_step(self, batch: Sequence[Any]) -> None:
        """Its gradients are to be those of the first again, so that accumulating them changes nothing."""
        if batch and self.side.inputs:
            self.side.shape_varies |= list(batch[0].shape[1:]) != self.side.inputs[0].own.shape[1:]
        if self.updates:
            self._gradients_are_the_first = False
        elif self._digest() != self._weights_digest:  # the script updates its weights without an optimizer
            self.end()
        elif batch or not self.side.inputs:
            self.side.accumulation += 1
        else:  # another loss of the same forward pass
            self.side.has_other_losses, self.side.loss = True, None

    def update(self, key: int, optimizer: Callable[[], Optimizer]) -> None:
        """In place of an optimizer's step."""
        with self._working():
            if key not in self.optimizers:
                self.optimizers[key] = optimizer()
                self._groups[key] = self._examine_optimizer(self.optimizers[key])
                self._deadline = time.monotonic() + SECONDS
            self.optimizers[key].note_update()
            self.updates = max(len(each.seen) for each in self.optimizers.values())
        # Only the rank that reports looks at the clock: it could not get there if another had stopped before it.
        is_late = self.updates > 1 and _events.listening() and time.monotonic() > self._deadline
        if is_late or (self.updates >= UPDATES and not self.wants_more_updates()):
            self.end()

    def end(self) -> None:
        if self.has_begun and not self.is_busy:
            with self._working():
                for key, optimizer in self.optimizers.items():
                    optimizer.fill_schedules(self._groups[key], self.side.accumulation)
                self.has_begun = False
                self._on_end(self, None)

    def tensors(self, step: Step, arrays: Sequence[Any]) -> list[Any]:
        """New ones for each pass, which may write to them."""
        return [self.framework.from_numpy(array, like) for array, like in zip(arrays, step.batch)]

    def attempt(self, tracer: AnyTracer, step: Step, arrays: Sequence[Any]) -> AnyTracer | None:
        try:
            tracer.trace(step, self.tensors(step, arrays))
        except Exception as error:  # whatever the script's code raises for a batch or a value that it did not expect
            self.failure = error
            return None
        return tracer

    def survey(self, step: Step, arrays: Sequence[Any]) -> Tracer | None:
        """The calls, with their paths and sizes."""
        tracer = self.attempt(Tracer(self.framework, self.weights), step, arrays)
        if tracer:
            tracer.name_paths()
            self.side.exact &= not tracer.saw_half
        return tracer

    def required(self, tracer: AnyTracer | None) -> AnyTracer:
        if tracer is None:
            raise self.failure or AssertionError
        return tracer

    def _digest(self) -> str:
        trained = [tensor for tensor in self.weights.tensors if tensor.requires_grad]
        return digest(map(self.framework.to_numpy, trained[-2:]))

    def _examine_optimizer(self, optimizer: Optimizer) -> list[Group]:
        groups = []
        known = [[each for each in weights if id(each) in self.weights.numbers] for weights in optimizer.weights]
        self.side.has_other_losses |= not (self._gradients_are_the_first and any(known))
        for tensor in (each for weights in known for each in weights if self._gradients_are_the_first):
            gradient, number = optimizer.gradient(tensor), self.weights.numbers[id(tensor)]
            array = np.zeros(tensor.shape, np.float32) if gradient is None else self.framework.to_numpy(gradient)
            array /= optimizer.loss_scale
            self.side.weights[number].gradient_norm = norm(array)
            self.see_gradient(number, array)
        moves = optimizer.trial_moves()
        for weights, settings in zip(known, optimizer.settings):
            for tensor in weights:
                described = self.side.weights[self.weights.numbers[id(tensor)]]
                described.group, described.moves = len(self.side.groups), moves[id(tensor)]
            groups.append(Group(optimizer.name, settings))
            self.side.groups.append(groups[-1])
        return groups

    @contextmanager
    def _working(self) -> Iterator[None]:
        self.is_busy = True
        try:
            yield
        except Exception as error:
            self._on_end(self, error)
        finally:
            self.is_busy = False
