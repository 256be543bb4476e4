"""What both sides go through: each kind of backward pass, the first updates, and one batch of an evaluation.

No update is applied. Each backward pass is examined once, and its gradients then stand in for those of every repeat.
They are scaled so as to show what the loop does to them: see `FACTORS`. Of several ranks one gets them all and the
others none, so that only a true mean over the ranks gives them back.
"""

from __future__ import annotations

import math
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.util import Finalize
from typing import Any, Callable, Hashable, Iterator, Sequence, TypeVar

import numpy as np

from autotune_kit import _events
from autotune_kit._compare import ranks, rounding
from autotune_kit._compare.arrays import norm, sample, size_of, summary
from autotune_kit._compare.framework import Framework, Step
from autotune_kit._compare.model import FACTORS, LEAST_TOLERANCE, MARGIN, Group, Input, Side
from autotune_kit._compare.optimizers import Optimizer
from autotune_kit._compare.tracer import ROUNDING, Tracer, Weights, first_layer_input

UPDATES = 8
MOST_UPDATES = 1000  # within which an evaluation is waited for
SECONDS = 8  # after the first update, at which a slow script is ended sooner
MOST_PASSES = 4
MOST_HASHED = 1024  # samples of a batch
MOST_ACCUMULATED = 4096

AnyTracer = TypeVar("AnyTracer", bound=Tracer)


@dataclass(eq=False)
class Pass:
    side: Side
    weights: Weights
    trained: set[int]  # ids
    gradients: Any = None
    differing: set[int] = field(default_factory=set)  # the calls at which this rank left the reference
    training: dict[int, Any] = field(default_factory=dict)  # by call, the modules whose training mode has an effect
    updates: int = 0  # that its gradients have gone into
    repeats: int = 0  # since the latest of those


class Session(ABC):
    framework: Framework

    def __init__(self, path: str, on_end: Callable[[Session, BaseException | None], None]) -> None:
        """The result is written to `path`. `on_end` does not return."""
        self.path, self._on_end = path, on_end
        self.has_begun = False
        self.is_busy = False  # the hooks then pass every call on
        self.ends_epoch = False  # The script's loader is to say that it has no more batches.
        self.updates = 0
        self.passes: dict[Hashable, Pass] = {}
        self.optimizers: dict[int, Optimizer] = {}
        self.failure: Exception | None = None  # of the latest attempt
        self._deadline = math.inf
        self._skipped_at = 0  # the update after which the rest of an epoch was skipped
        self._starts: dict[int, tuple[float, float]] = {}
        self._groups: list[Group] = []
        self._latest: list[Pass] = []  # in the order in which they last ran
        self._batch: list[Any] = []  # the latest step's
        self._trained_on: set[int] = set()  # the hashes of samples
        self._beside_steps: dict[Hashable, set[int]] = defaultdict(set)  # the updates after which a module was called
        self._marker: tuple[Any, Any] = (None, None)  # a trained weight, and its value when the last pass was examined
        self._marked: Any = None  # its value after the latest update

    @abstractmethod
    def examine(self, current: Pass, step: Step, own: Sequence[Any]) -> tuple[Tracer, Sequence[Any]]:
        """`own` is the script's own batch. Returns the pass that made the gradients, and its batch."""

    @abstractmethod
    def see_gradient(self, current: Pass, number: int, gradient: Any) -> None: ...

    @abstractmethod
    def write(self) -> None: ...

    @property
    def side(self) -> Side:
        return next(iter(self.passes.values())).side

    def awaits_evaluation(self) -> bool:
        return "evaluation" not in {*self.passes, *self.side.unchecked} and self.updates < MOST_UPDATES

    def wants_more_updates(self) -> bool:
        # Several ranks stop at the evaluation, as one that goes on may wait for another that has ended.
        awaits_mode = any(each.training and each.side.left_in_eval is None for each in self._latest)
        if awaits_mode and "evaluation" in self.passes and self.side.processes == 1:
            return True
        accumulation = self.side.accumulation
        return self.awaits_evaluation() or any(each.awaits_updates(accumulation) for each in self.optimizers.values())

    def backward(self, framework: Framework, key: Hashable, step: Step) -> tuple[Any, float]:
        """Returns the gradients that stand in for the script's own, or None, and the factor to multiply them by."""
        self.framework, self._batch = framework, step.batch
        if key not in self.passes and len(self.passes) < MOST_PASSES and not self._is_updated(step.trained):
            self._add(key, step)
        elif not self.updates:
            is_moved = not np.array_equal(framework.to_numpy(self._marker[0]), self._marker[1])
            if is_moved or self.side.accumulation > MOST_ACCUMULATED:  # The script never calls an optimizer.
                self.end()
        current = self.passes.get(key)
        if current is None:
            self.side.has_other_losses = True
            return None, 1.0
        if self.awaits_evaluation():
            self._trained_on |= self._hashes(step)
        side, current.repeats = current.side, current.repeats + 1
        if "evaluation" in self.passes and current.training and side.left_in_eval is None:
            side.left_in_eval = [i for i, module in current.training.items() if not module.training]
        self._latest = [*(each for each in self._latest if each is not current), current]
        side.accumulation = side.accumulation if current.updates else current.repeats
        if step.batch and side.inputs:
            side.shape_varies |= list(step.batch[0].shape[1:]) != side.inputs[0].own.shape[1:]
        if current.updates or current.repeats > 1:
            changed = (n for n, (first, now) in enumerate(zip(side.numbers, step.numbers)) if first != now)
            side.varying = sorted({*side.varying, *changed})
            side.loss_varies |= len(step.numbers) != len(side.numbers)
        # A script may skip an update for its large gradients, so it gets those only once.
        is_scaled = current.updates == 1 or (current.updates == 2 and current.repeats <= side.accumulation)
        share = side.processes if self._reports() else 0
        return current.gradients, share * (FACTORS[current.updates] if is_scaled else 1.0)

    def is_evaluation(self, key: Hashable, weights: Sequence[Any], batch: Sequence[Any]) -> bool:
        """Judges a call without gradients. One that comes with every step, as a teacher's does, is no evaluation."""
        if self.has_begun and not self.awaits_evaluation():
            self._end_if_done()  # The rest of an evaluation may take long.
        if not self.has_begun or not self.awaits_evaluation() or not batch:
            return False
        self._beside_steps[key].add(self.updates)
        is_new = self.updates > 2 and not {1, 2} <= self._beside_steps[key]
        is_new = is_new and not any(batch[0] is each for each in self._batch)
        return is_new and any(each.shape == self._marker[0].shape for each in weights)

    def evaluation(self, step: Step, weights: Sequence[Any]) -> None:
        alike = (self.framework.to_numpy(each) for each in weights if each.shape == self._marker[0].shape)
        is_latest = any(np.array_equal(each, self._marked) for each in alike)
        self._add("evaluation", step)
        if "evaluation" in self.passes:
            side = self.passes["evaluation"].side
            side.scores_latest = is_latest
            side.seen_share = len(self._hashes(step) & self._trained_on) / min(side.batch_size, MOST_HASHED)
        self._end_if_done()

    def update(self, key: int, make: Callable[[], Optimizer]) -> None:
        """Stands in for an optimizer's step."""
        with self._working():
            if key not in self.optimizers:
                self.optimizers[key] = make()
                self._deadline = time.monotonic() + SECONDS
            optimizer = self.optimizers[key]
            self._see_gradients(optimizer)
            if not optimizer.seen:
                optimizer.try_rule(first_group=len(self._groups))
                self._groups += optimizer.groups
            optimizer.note_update()
            self.updates = max(len(each.seen) for each in self.optimizers.values())
            if self.updates > 1:  # One weight moves, so that an average or an older copy of the weights is told apart.
                self.framework.overwrite(self._marker[0], self._marker[1] + np.float32(math.log(self.updates) / 100))
                self._marked = self.framework.to_numpy(self._marker[0])
            if self.side.processes > 1 and len(optimizer.seen) <= len(FACTORS):
                self._assign_groups()
                rates = [rate for each in self.optimizers.values() for rate in each.seen[-1]]
                ranks.tell(self.path, self.side, rates, next(iter(self.passes.values())).differing)
        self._end_if_done()

    def end(self, *, is_finished: bool = False) -> None:
        if self.has_begun and not self.is_busy:
            with self._working():
                side = self.side
                is_at_clean_exit = not (threading.main_thread().is_alive() or hasattr(sys, "last_value"))
                side.was_cut = not (is_finished or is_at_clean_exit) or bool(self._skipped_at)
                self._assign_groups()
                self._fill_schedules()
                if side.processes > 1 and self.updates and self._reports():
                    found = ranks.disagreements(self.path, side)
                    side.ranks_differ = found or {}
                    side.unchecked.update({} if found is not None else {"ranks": "no other rank was heard from"})
                self.has_begun = False
                self._on_end(self, None)

    def tensors(self, step: Step, arrays: Sequence[Any]) -> list[Any]:
        """Each pass gets new ones, as it may write to them."""
        return [self.framework.from_numpy(array, like) for array, like in zip(arrays, step.batch)]

    def attempt(self, tracer: AnyTracer, step: Step, arrays: Sequence[Any]) -> AnyTracer | None:
        try:
            tracer.trace(step, self.tensors(step, arrays))
        except Exception as error:  # whatever the script's code raises for a batch or a value that it did not expect
            self.failure = error
            return None
        return tracer

    def survey(self, current: Pass, step: Step, arrays: Sequence[Any]) -> Tracer | None:
        """Lists the calls, with their paths and sizes."""
        tracer, side = self.attempt(Tracer(self.framework, current.weights), step, arrays), current.side
        if tracer:
            tracer.name_paths()
            side.noise, side.label_count = max(side.noise or 0, tracer.noise), tracer.label_count
            side.exact = side.noise * MARGIN <= LEAST_TOLERANCE
        return tracer

    def required(self, tracer: AnyTracer | None) -> AnyTracer:
        if tracer is None:
            raise self.failure or AssertionError
        return tracer

    def _add(self, key: Hashable, step: Step) -> None:
        framework, weights = self.framework, Weights(self.framework, self._starts)
        with self._working(later="evaluation" if key == "evaluation" else "loss" if self.passes else ""):
            own = [framework.to_numpy(tensor) for tensor in step.batch]
            side = Side(framework.name, True, framework.processes(), weights=weights.described, groups=self._groups)
            side.batch_size = side.samples = len(own[0]) if own else 0
            side.inputs = [Input(name, summary(array)) for name, array in zip(step.names, own)]
            side.first_layer_input = first_layer_input(
                Weights(framework, self._starts), framework, step, self.tensors(step, own)
            )
            side.is_evaluation, side.line, side.numbers = key == "evaluation", framework.line(own=True), [*step.numbers]
            side.noise, side.trained = rounding.device_noise(framework), sorted(size_of(w.shape) for w in step.trained)
            side.types, side.is_unsharded = framework.own_types(), framework.is_unsharded
            current = Pass(side, weights, set(map(id, step.trained)))
            tracer, arrays = self.examine(current, step, own)
            current.gradients, self.passes[key] = tracer.gradients, current
            if not side.is_evaluation:
                self._after_examining(current, tracer, step, arrays)
        _events.write({"first_step": {"calls": len(self.side.calls)}})

    def _after_examining(self, current: Pass, tracer: Tracer, step: Step, arrays: Sequence[Any]) -> None:
        trained = [each for each in current.weights.tensors if id(each) in current.trained] or current.weights.tensors
        marker = self._marker[0] if self.has_begun else min(trained[:-3:-1], key=lambda each: size_of(each.shape))
        Finalize(None, self.end, exitpriority=0)  # A process that `multiprocessing` forks runs no `atexit`.
        self._marker, self.has_begun = (marker, self.framework.to_numpy(marker)), True
        for i, (call, module) in enumerate(zip(tracer.calls, tracer.modules)):
            if (call.dropped or call.family == "batchnorm") and getattr(module, "training", False):
                current.training[i] = module
        for key, gradient in tracer.gradients.items() if isinstance(tracer.gradients, dict) else ():
            array = self.framework.to_numpy(gradient)
            if key in current.weights.numbers and not np.isfinite(array).all():  # A scaler would skip every update.
                current.side.weights[current.weights.numbers[key]].gradient_norm = math.nan
                tracer.gradients[key] = self.framework.from_numpy(np.zeros_like(array), gradient)
        dtype = current.side.types.get("activations", "")
        if dtype in ROUNDING:
            with self._working(later="precision"):
                current.side.rounding = rounding.measure(tracer, step, lambda: self.tensors(step, arrays), dtype)

    def _see_gradients(self, optimizer: Optimizer) -> None:
        """A weight's gradient is told with the latest pass that differentiated it, or else with one that used it."""
        for tensor, gradient in optimizer.gradients():
            users = [each for each in reversed(self._latest) if id(tensor) in each.weights.numbers]
            current = next((each for each in users if id(tensor) in each.trained), users[0] if users else None)
            if current and not optimizer.seen:
                number = current.weights.numbers[id(tensor)]
                current.side.weights[number].gradient_norm += norm(gradient)
                self.see_gradient(current, number, gradient)
        for current in self._latest:
            current.updates, current.repeats = current.updates + bool(current.repeats), 0

    def _hashes(self, step: Step) -> set[int]:
        """Hashes each sample of the first input. A single number, such as an id, does not tell samples apart."""
        rows = self.framework.to_numpy(step.batch[0]) if step.batch and step.batch[0].ndim > 1 else ()
        return {hash(sample(row).tobytes()) for row in rows[:MOST_HASHED]}

    def _assign_groups(self) -> None:
        for current in self.passes.values():
            for weight, tensor in zip(current.side.weights, current.weights.tensors):
                for optimizer in self.optimizers.values():
                    weight.group, weight.moves = optimizer.tried.get(id(tensor), (weight.group, weight.moves))

    def _is_updated(self, weights: Sequence[Any]) -> bool:
        tried = {key for optimizer in self.optimizers.values() for key in optimizer.tried}
        return bool(tried) and tried.issuperset(map(id, weights))

    def _reports(self) -> bool:
        return self.side.processes == 1 or _events.listening()

    def _end_if_done(self) -> None:
        """The other ranks go on for longer, since the one that reports may need them to get to its end."""
        is_late = time.monotonic() > self._deadline + (0 if self._reports() else 4 * SECONDS)
        is_enough = self._reports() and self.updates >= UPDATES and not self.wants_more_updates()
        is_past_epoch = self._skipped_at and (self.updates > self._skipped_at + 3 or not self.awaits_evaluation())
        if is_enough or is_past_epoch:
            self.end()
        elif is_late and self.updates >= len(FACTORS) and not self._skipped_at:
            if self.side.processes > 1 or not self.awaits_evaluation():
                self.end()
            with self._working():  # An evaluation may come at the end of the epoch.
                self._fill_schedules()
            self.ends_epoch, self._skipped_at = True, self.updates

    def _fill_schedules(self) -> None:
        for optimizer in self.optimizers.values():
            if not optimizer.groups[0].steps:
                optimizer.fill_schedules(self.side.accumulation)

    @contextmanager
    def _working(self, later: str = "") -> Iterator[None]:
        """A failure ends the session, unless it is in a `later` part, which is then told as unchecked."""
        was_busy, self.is_busy = self.is_busy, True
        try:
            yield
        except Exception as error:
            if not later:
                self._on_end(self, error)
            self.side.unchecked[later] = f"it could not be repeated: {type(error).__name__}: {error}"[:200]
        finally:
            self.is_busy = was_busy
