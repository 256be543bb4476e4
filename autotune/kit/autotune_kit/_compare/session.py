"""What both sides go through: each kind of backward pass, the first updates, any teacher, and an evaluation.

No update is kept. Each backward pass is examined once, and its gradients then stand in for those of every repeat.
They are scaled so as to show what the loop does to them: see `FACTORS`. Of several ranks one gets them all and the
others none, so that only a true mean over the ranks gives them back.
"""

from __future__ import annotations

import math
import sys
import threading
import time
from abc import abstractmethod
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from multiprocessing.util import Finalize
from typing import Any, Callable, Hashable, Iterator, Sequence

import numpy as np

from autotune_kit import _events
from autotune_kit._compare import ranks, rounding
from autotune_kit._compare.batch import Moments, first_layer_input
from autotune_kit._compare.scoring import Scoring
from autotune_kit._nested import replaced
from autotune_kit._step.arrays import norm, sample, summary
from autotune_kit._step.framework import Framework, Function, Step, StepListener
from autotune_kit._step.optimizers import Optimizer
from autotune_kit._step.schema import FACTORS, LEAST_TOLERANCE, MARGIN, Group, Input, Side, size_of
from autotune_kit._step.tracer import ROUNDING, CallTracer, Weights

UPDATES = 8
MOST_UPDATES = 1000  # within which an evaluation is waited for
SECONDS = 8  # after the first update, at which a slow script is ended sooner
MOST_PASSES = 4  # of each role
MOST_HASHED = 1024  # samples of a batch
MOST_ACCUMULATED = 4096
_PARTS = {"training": "loss", "teacher": "data", "evaluation": "evaluation"}  # that go unchecked if such a pass fails


@dataclass(eq=False)
class StepPass:
    side: Side
    weights: Weights
    trained: set[int]  # ids
    gradients: dict[int, Any] = field(default_factory=dict)
    moments: Moments = field(default_factory=Moments)
    differing: set[int] = field(default_factory=set)  # the calls at which this rank left the reference
    training: dict[int, Any] = field(default_factory=dict)  # by call, the modules whose training mode has an effect
    updates: int = 0  # that its gradients have gone into
    repeats: int = 0  # since the latest of those
    teachers: int = 0  # that had been examined when its batch was summarised


class Session(StepListener):
    framework: Framework

    def __init__(self, path: str, on_end: Function) -> None:
        """The result is written to `path`. `on_end` gets the session and any failure, and does not return."""
        self.path, self._on_end = path, on_end
        self.updates = 0
        self.passes: dict[Hashable, StepPass] = {}
        self.optimizers: dict[int, Optimizer] = {}
        self._deadline = math.inf
        self._skipped_at = 0  # the update after which the rest of an epoch was skipped
        self._groups: list[Group] = []
        self._latest: list[StepPass] = []  # the backward passes, in the order in which they last ran
        self._batch: list[Any] = []  # the latest step's
        self._trained_on: set[int] = set()  # the hashes of samples
        self._inferred_after: dict[Hashable, set[int]] = defaultdict(set)  # updates, by model
        self._scoring: Scoring | None = None
        self._marker: tuple[Any, Any] = (None, None)  # a trained weight, and its value when the last pass was examined
        self._marked: Any = None  # its value after the latest update

    @abstractmethod
    def examine(self, current: StepPass, step: Step, own: Sequence[Any]) -> tuple[CallTracer, Sequence[Any]]:
        """`own` is the script's own batch. Returns the pass that made the gradients, and its batch."""

    @abstractmethod
    def see_gradient(self, current: StepPass, number: int, gradient: Any) -> None: ...

    @property
    def side(self) -> Side:
        return next(iter(self.passes.values())).side

    def count(self, role: str) -> int:
        return sum(each.side.role == role for each in self.passes.values())

    def awaits_evaluation(self) -> bool:
        return "evaluation" not in {*self.passes, *self.side.unchecked} and self.updates < MOST_UPDATES

    def scoring_seconds(self) -> float:
        return 2 * SECONDS

    def wants_more_updates(self) -> bool:
        is_evaluated, accumulation = "evaluation" in self.passes, self.side.accumulation
        return (
            self.awaits_evaluation()
            or any(is_evaluated and each.training and each.side.left_in_eval is None for each in self._latest)
            or any(each.moments.wants_more for each in self._latest)
            or any(each.awaits_updates(accumulation) for each in self.optimizers.values())
        )

    def backward(self, framework: Framework, key: Hashable, step: Step) -> dict[int, Any] | None:
        self.framework, self._batch = framework, step.batch
        self._end_scoring(is_whole=True)
        tried = {weight for optimizer in self.optimizers.values() for weight in optimizer.tried}
        is_updated = tried and tried.issuperset(map(id, step.weights))
        if key not in self.passes and self.count("training") < MOST_PASSES and not is_updated:
            self._add(key, step, "training")
        elif not self.updates:
            is_moved = not np.array_equal(framework.to_numpy(self._marker[0]), self._marker[1])
            if is_moved or self.side.accumulation > MOST_ACCUMULATED:  # The script never calls an optimizer.
                self.end()
        current = self.passes.get(key)
        if current is None:
            self.side.has_other_losses = True
            return None
        self._see_batch(current, step)
        side, current.repeats = current.side, current.repeats + 1
        if "evaluation" in self.passes and current.training and side.left_in_eval is None:
            side.left_in_eval = [i for i, module in current.training.items() if not module.training]
        self._latest = [*(each for each in self._latest if each is not current), current]
        side.accumulation = side.accumulation if current.updates else current.repeats
        # A script may skip an update for its large gradients, so it gets those only once.
        is_scaled = current.updates == 1 or (current.updates == 2 and current.repeats <= side.accumulation)
        factor = side.processes * self._reports() * (FACTORS[current.updates] if is_scaled else 1.0)
        return {weight: gradient * factor for weight, gradient in current.gradients.items()}

    def inference(self, key: Hashable, step: Step, run: Callable[[], Any]) -> Any:
        if self.has_begun and not self.awaits_evaluation():
            self._end_if_done()  # The rest of an evaluation may take long.
        if self.has_begun and step.batch and step.weights:
            self._inferred_after[key].add(self.updates)
            if not {1, 2} <= self._inferred_after[key]:
                self._add_if_evaluation(step)
            elif self.updates == 2 and self.count("teacher") < MOST_PASSES:  # The model runs beside every step.
                known = {weight for each in self.passes.values() for weight in (*each.weights.numbers, *each.trained)}
                if known.isdisjoint(map(id, step.weights)):
                    self._add(key, step, "teacher")
        output = run()
        if self._scoring and step.weights:
            for largest in sorted(self.framework.tensors_in(output), key=lambda each: size_of(each.shape))[-1:]:
                self._scoring.add(self.framework.to_numpy(largest))
        return output

    def update(self, key: int, make_optimizer: Function) -> None:
        with self._working():
            if key not in self.optimizers:
                self.optimizers[key], self._deadline = make_optimizer(), time.monotonic() + SECONDS
            optimizer = self.optimizers[key]
            self._see_gradients(optimizer)
            if not optimizer.seen:
                optimizer.try_rule(first_group=len(self._groups))
                self._groups += optimizer.groups
            optimizer.note_update()
            self.updates = max(len(each.seen) for each in self.optimizers.values())
            if self.side.processes > 1 and len(optimizer.seen) <= len(FACTORS):
                optimizer.try_update()
                first = next(iter(self.passes.values()))
                ranks.tell(self.path, first.side, first.weights.tensors, [*self.optimizers.values()], first.differing)
            if self.updates > 1:  # One weight moves, so that an average or an older copy of the weights is told apart.
                self.framework.overwrite(self._marker[0], self._marker[1] + np.float32(math.log(self.updates) / 100))
                self._marked = self.framework.to_numpy(self._marker[0])
        self._end_if_done()

    def end(self, *, is_finished: bool = False) -> None:
        is_finished |= not (threading.main_thread().is_alive() or hasattr(sys, "last_value"))  # It exits cleanly.
        if not self.has_begun or self.is_busy or (is_finished and not self._reports()):  # Its exit may be awaited.
            return
        with self._working():
            side, self.has_begun = self.side, False
            side.was_cut = not is_finished or bool(self._skipped_at)
            self._end_scoring(is_whole=True)
            self._fill_schedules()
            tried = {key: found for each in self.optimizers.values() for key, found in each.tried.items()}
            for current in self.passes.values():
                current.side.moments = current.moments.estimates()
                for weight, tensor in zip(current.side.weights, current.weights.tensors):
                    weight.group, weight.moves = tried.get(id(tensor), (None, []))
            if side.processes > 1 and self.updates and self._reports():
                ranks.compare(self.path, side)
            self._on_end(self, None)

    def survey(self, current: StepPass, step: Step, arrays: Sequence[Any]) -> CallTracer:
        """Lists the calls, with their paths and sizes. The script's code may raise anything for a foreign batch."""
        tracer, side = CallTracer(current.weights), current.side
        tracer.trace(step, arrays)
        tracer.name_paths()
        side.noise, side.label_count = max(side.noise or 0, tracer.noise), tracer.label_count
        side.exact = side.noise * MARGIN <= LEAST_TOLERANCE
        return tracer

    def _add(self, key: Hashable, step: Step, role: str) -> None:
        framework, weights = self.framework, Weights(self.framework)
        with self._working(_PARTS[role] if self.passes else "", f"the {role} pass"):
            own = list(map(framework.to_numpy, step.batch))
            side = Side(framework.name, True, framework.processes(), weights=weights.described, groups=self._groups)
            side.batch_size = side.samples = len(own[0]) if own else 0
            side.inputs = [Input(name, summary(array)) for name, array in zip(step.names, own)]
            side.first_layer_input = first_layer_input(framework, step, own)
            side.role, side.line, side.numbers = role, framework.line(own=True), [*step.numbers]
            side.noise, side.trained = rounding.device_noise(framework), sorted(size_of(w.shape) for w in step.weights)
            side.types, side.is_unsharded = framework.own_types(), framework.is_unsharded
            current = StepPass(side, weights, set(map(id, step.weights)))
            tracer, arrays = self.examine(current, step, own)
            current.gradients, self.passes[key] = tracer.gradients, current
            if role == "training":
                self._after_examining(current, tracer, step, arrays)
        _events.write({"first_step": {"calls": len(self.side.calls)}})

    def _after_examining(self, current: StepPass, tracer: CallTracer, step: Step, arrays: Sequence[Any]) -> None:
        trained = [each for each in current.weights.tensors if id(each) in current.trained] or current.weights.tensors
        marker = self._marker[0] if self.has_begun else min(trained[:-3:-1], key=lambda each: size_of(each.shape))
        Finalize(None, self.end, exitpriority=0)  # A process that `multiprocessing` forks runs no `atexit`.
        self._marker, self.has_begun = (marker, self.framework.to_numpy(marker)), True
        for i, (call, module) in enumerate(zip(tracer.calls, tracer.modules)):
            if (call.dropped or call.family == "batchnorm") and getattr(module, "training", False):
                current.training[i] = module
        for key, gradient in current.gradients.items():
            array = self.framework.to_numpy(gradient)
            if key in current.weights.numbers and not np.isfinite(array).all():  # A scaler would skip every update.
                current.side.weights[current.weights.numbers[key]].gradient_norm = math.nan
                current.gradients[key] = self.framework.from_numpy(np.zeros_like(array), gradient)
        dtype = current.side.types["activations"]
        if dtype in ROUNDING:
            with self._working("precision", f"the step in {dtype}"):
                current.side.rounding = rounding.measure(tracer, step, arrays, ROUNDING[dtype])

    def _add_if_evaluation(self, step: Step) -> None:
        """An evaluation has a batch of its own, and a model like the one that is trained."""
        alike = [each for each in step.weights if each.shape == self._marker[0].shape]
        if self.updates > 2 and self.awaits_evaluation() and alike and id(step.batch[0]) not in map(id, self._batch):
            is_latest = any(np.array_equal(self.framework.to_numpy(each), self._marked) for each in alike)
            self._add("evaluation", step, "evaluation")
            if "evaluation" in self.passes:
                side = self.passes["evaluation"].side
                side.seen_share = len(self._hashes(step) & self._trained_on) / min(side.batch_size, MOST_HASHED)
                side.scores_latest, self._scoring = is_latest, Scoring(side, self.scoring_seconds())
            self._end_if_done()

    def _see_batch(self, current: StepPass, step: Step) -> None:
        side = current.side
        self._trained_on |= self._hashes(step) if self.awaits_evaluation() else set()
        if step.batch and side.inputs:
            side.shape_varies |= list(step.batch[0].shape[1:]) != side.inputs[0].own.shape[1:]
        if current.updates or current.repeats:
            changed = (n for n, (first, now) in enumerate(zip(side.numbers, step.numbers)) if first != now)
            side.varying = sorted({*side.varying, *changed})
            side.loss_varies |= len(step.numbers) != len(side.numbers)
        if current.teachers < self.count("teacher"):  # From now on, both sides' teachers have the same weights.
            current.teachers, current.moments = self.count("teacher"), Moments()
            for each, tensor in zip(side.inputs, step.batch):
                each.own = replace(summary(self.framework.to_numpy(tensor)), shape=each.own.shape)
        current.moments.add(self.framework, step.batch)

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

    def _reports(self) -> bool:
        return self.side.processes == 1 or _events.listening()

    def _end_scoring(self, *, is_whole: bool) -> None:
        if self._scoring:
            self._scoring.finish(is_whole=is_whole)
        self._scoring = None

    def _end_if_done(self) -> None:
        """The other ranks go on for longer, since the one that reports may need them to get to its end."""
        if self._scoring and time.monotonic() < self._scoring.deadline:
            return
        self._end_scoring(is_whole=False)
        is_late = time.monotonic() > self._deadline + (0 if self._reports() else 12 * SECONDS)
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
    def _working(self, part: str = "", subject: str = "") -> Iterator[None]:
        """A failure ends the session, unless it only leaves one `part` unchecked."""
        with replaced(vars(self), "is_busy", True):
            try:
                yield
            except Exception as error:
                if not part:
                    self._on_end(self, error)
                self.side.unchecked[part] = f"{subject} could not be repeated: {type(error).__name__}: {error}"[:200]
