"""Puts counters into a script's gradient functions, training cells, overflow checks and optimizers."""

from __future__ import annotations

import math
import os
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any, Callable, NoReturn

import mindspore as ms
from mindspore import amp, nn, ops

from autotune_kit._apply.knobs import DYNAMIC
from autotune_kit._apply.mindspore import hooks
from autotune_kit._apply.mindspore.cells import Networks
from autotune_kit._apply.mindspore.fp32 import is_compiling
from autotune_kit._apply.mindspore.hooks import is_optimizer, networks_among, put, variable
from autotune_kit._events import number
from autotune_kit._nested import loss_in, replaced
from autotune_kit._probe.mindspore.passes import without_effects
from autotune_kit._watch.mindspore.steps import TrainingCalls
from autotune_kit._watch.run import AttachedProcess


class StopStep(BaseException):
    """Ends a trial run of the script's step before it changes anything. It carries the loss function's arguments."""


@dataclass
class Objective:
    """The first thing that a script differentiates."""

    networks: Networks
    function: Any  # gives the loss
    first_weight: Any = None
    cell: Any = None  # that trains the function, if it is no `value_and_grad`
    attribute: str = ""  # under which that cell holds it
    own_scale: Any = 1.0  # a number, or the parameter that holds it
    own_policy: float | str = 1.0
    loss: Any = None  # the latest, unscaled

    def unscaled_loss(self, batch: Any) -> Any:
        loss = loss_in(self.function(*batch[0], **batch[1]))
        return loss if self.cell is not None else loss / self.own_scale

    def batch_of(self, uncompiled: Callable[[], Any]) -> Any:
        """Returns the arguments with which a step would call the loss function, which a graph does not show."""
        with without_effects(self.networks), ExitStack() as undo:
            if self.cell is not None:  # An exception inside the network would leave its state behind.
                undo.enter_context(replaced(vars(self.cell), self.attribute, _stop))
            try:
                uncompiled()
            except StopStep as stopped:
                return stopped.args
        return ()


@ms.jit_class
class StepCounters:
    """Scalars that a step writes on the device, and that the host reads between steps."""

    def __init__(self) -> None:
        self.steps, self.failed_checks = variable("steps", 0, ms.int32), variable("failed_checks", 0, ms.int32)
        self.has_failed = variable("has_failed", 0, ms.int32)  # is 1 from a failed check until the next check or update
        self.rate, self.script_rate = variable("rate", math.nan), variable("script_rate", math.nan)
        self.peak = variable("gradient_peak", math.nan)  # of the last weight's gradient, as the script gets it
        self.shrinkage = variable("shrinkage", math.nan)  # by which the step divides it before the optimizer gets it

    def count_check(self, has_failed: Any) -> None:
        """A check that finds an overflow counts as a step, as the script may skip that step's update."""
        ops.assign(self.has_failed, has_failed)
        ops.assign_add(self.failed_checks, has_failed)
        ops.assign_add(self.steps, has_failed)

    def count_update(self) -> None:
        ops.assign_add(self.steps, 1 - self.has_failed)
        ops.assign(self.has_failed, ops.zeros_like(self.has_failed))


class TrainingWatcher:
    def __init__(self, run: AttachedProcess, calls: TrainingCalls) -> None:
        self.objective: Objective | None = None
        self.optimizer: Any = None  # the first one; its calls are the steps, with those of others for the same weights
        self.counters: Any = None  # No variable may be made before the script has chosen its device.
        self.scaler: Any = None  # ours, once it is in force
        self.own_divisor = 1.0  # the largest `loss_scale` that the script gave an optimizer
        self.checks_overflows = False  # whether the script itself looks for them
        self.training_cells: set[int] = set()
        self._run, self._calls = run, calls
        run.listen("scaler", partial(setattr, self, "scaler"))
        run.listen("divisor", self._note_divisor)
        hooks.on_gradient_function(run, self._watch_function)
        hooks.on_training_cell(run, self._watch_cell)
        hooks.on_optimizer(run, self._watch_optimizer)

    def _adopt(self, objective: Objective) -> None:
        self.objective, self.counters = objective, self.counters or StepCounters()
        if hooks.is_sharded():
            objective.networks = {}
            self._run.unsupported(["fp32_ops", "cpu_ops", "loss_scale", "drop_overflow"], hooks.SHARDED)

    def _watch_cell(self, cell: Any, name: str) -> None:
        if id(cell) not in self.training_cells:
            self.training_cells.add(id(cell))
            self._calls.watch(cell, partial(self._finish_cell, cell))
        if self.objective is None:
            self._adopt(Objective(networks_among({name: cell._cells[name]}), cell._cells[name], None, cell, name))

    def _finish_cell(self, cell: Any) -> None:
        if hasattr(cell, "process_loss_scale"):
            self._count_checks(cell, "process_loss_scale", failure=True)
        if not self.objective or self.objective.cell is not cell:
            return
        scales = (getattr(cell, attribute, None) for attribute in ("scale_sense", "loss_scale", "sens"))
        scale = next((each for each in scales if isinstance(each, (ms.Tensor, int, float))), 1.0)
        is_dynamic = any(isinstance(each, nn.DynamicLossScaleUpdateCell) for each in cell.cells())
        self.objective.own_scale, self.objective.own_policy = scale, DYNAMIC if is_dynamic else number(scale)
        if self.own_divisor > 1 and getattr(cell, "grad", None) is not None:
            put(self._run, cell, "grad", _noting_peak(cell.grad, self.counters.peak))

    def _watch_function(self, differentiate: Callable[[Any], Any], options: Any, function: Any, weights: Any) -> Any:
        if self._calls.is_probing:
            return _stop
        gradient, own = differentiate(function), hooks.own_scaler(function)
        if self.objective is None:
            scale, loss = getattr(own, "scale_value", 1.0), variable("loss", 0.0) if options.get_value else None
            policy = DYNAMIC if isinstance(own, amp.DynamicLossScaler) else number(scale)
            networks = networks_among(hooks.references(function))
            self._adopt(Objective(networks, function, weights[0], own_scale=scale, own_policy=policy, loss=loss))
            if own:
                self._count_checks(amp, "_all_finite", failure=False)
        if not self.objective or self.objective.first_weight is not weights[0]:  # as for a GAN's other half
            return gradient
        self.objective.function = function
        return self._noting_loss(gradient, self.objective, 1 if options.get_value else 0 if options.has_aux else None)

    def _noting_loss(self, gradient: Callable[..., Any], objective: Objective, place: int | None) -> Callable[..., Any]:
        """`place` is that of the gradients among the outputs, unless they come alone."""
        calls, mark, loss, scale = self._calls, self._calls.mark, objective.loss, objective.own_scale
        peak = self.counters.peak if self.own_divisor > 1 else None

        def noting(*args: Any, **kwargs: Any) -> Any:
            mark()
            outputs = gradient(*args, **kwargs)
            if loss is not None:
                value = outputs[0][0] if isinstance(outputs[0], tuple) else outputs[0]
                ops.assign(loss, ops.cast(value, ms.float32).mean() / scale)
            if peak is not None:
                ops.assign(peak, _peak_of(outputs if place is None else outputs[place]))
            return outputs

        def eagerly(args: Any, kwargs: Any) -> Any:
            stop = partial(_stop, *args, **kwargs)
            return stop() if calls.is_probing else calls.observe(partial(noting, *args, **kwargs), stop, args)

        def gradient_function(*args: Any, **kwargs: Any) -> Any:
            return noting(*args, **kwargs) if is_compiling() else eagerly(args, kwargs)

        return gradient_function

    def _count_checks(self, owner: Any, name: str, failure: bool) -> None:
        """The script has found an overflow when that function returns `failure`. It finds none that we drop."""
        self.checks_overflows = True
        decide, counters, calls = getattr(owner, name), self.counters, self._calls

        def counting(*args: Any) -> Any:
            decision = decide(*args)
            is_true = ops.cast(decision, ms.int32).reshape(())
            if is_compiling() or not calls.is_probing:  # The probe makes a check of its own, to clear the chip's flag.
                counters.count_check(is_true if failure else 1 - is_true)
            return decision

        if not (self.scaler and self.scaler.drops):
            put(self._run, owner, name, counting)

    def _note_divisor(self, divisor: float) -> None:
        self.own_divisor = max(self.own_divisor, divisor)

    def _watch_optimizer(self, optimizer: Any) -> None:
        self.counters = self.counters or StepCounters()
        self._note_divisor(getattr(optimizer, "loss_scale", 1.0))
        self._calls.watch(optimizer, partial(self._finish_optimizer, optimizer))

    def _finish_optimizer(self, optimizer: Any) -> None:
        if any(map(is_optimizer, optimizer.cells())):  # as LARS, which goes on to call the one that it holds
            return
        self.optimizer = optimizer if self.optimizer is None else self.optimizer
        is_counted = not {id(each) for each in self.optimizer.parameters}.isdisjoint(map(id, optimizer.parameters))
        update = self._counting_updates(optimizer) if is_counted else optimizer.construct
        own_update, mark, calls = MethodType(type(optimizer).construct, optimizer), self._calls.mark, self._calls
        # `jit` compiles a method by its name, and so compiles ours in its place, which must then count only once.
        is_jitted = hasattr(own_update, "__wrapped_by_jit__") and os.environ.get("MS_JIT") != "0"

        def eagerly(args: Any, kwargs: Any) -> Any:
            if calls.is_probing:
                raise StopStep
            return (own_update if is_jitted else update)(*args, **kwargs)

        def construct(self: Any, *args: Any, **kwargs: Any) -> Any:
            mark()
            return update(*args, **kwargs) if is_compiling() else eagerly(args, kwargs)

        hooks.put_update(self._run, optimizer, construct)
        if not isinstance(optimizer, nn.Optimizer):
            self._run.unsupported(["lr_factor", "warmup"], f"{type(optimizer).__name__} is no `nn.Optimizer`")

    def _counting_updates(self, optimizer: Any) -> Any:
        update = self._noting_rates(optimizer) if isinstance(optimizer, nn.Optimizer) else optimizer.construct
        counters, has_divisor = self.counters, self.own_divisor > 1

        def counting(*args: Any, **kwargs: Any) -> Any:
            counters.count_update()
            if has_divisor and args:
                ops.assign(counters.shrinkage, counters.peak / _peak_of(args[0]))
            return update(*args, **kwargs)

        return counting

    def _noting_rates(self, optimizer: Any) -> Any:
        """Under a factor, `get_lr` gives the script's own rate outside an update, and the recipe's inside one."""
        update, get_rate, is_per_group = optimizer.construct, optimizer.get_lr, optimizer.is_group_lr
        is_adjusted = self._run.request.knobs.lr_factor != 1 or self._run.request.knobs.warmup
        if not is_adjusted:
            self.counters.script_rate = self.counters.rate
        rate, script_rate = self.counters.rate, self.counters.script_rate
        asked = variable("asked_rate", math.nan) if is_adjusted else rate

        def get_lr() -> Any:
            rates = get_rate()
            ops.assign(asked, ops.cast(rates[0] if is_per_group else rates, ms.float32).reshape(()))
            return rates

        def noting(*args: Any, **kwargs: Any) -> Any:
            get_lr()
            own = asked + 0
            ops.assign(asked, own * math.nan)
            result = update(*args, **kwargs)
            ops.assign(script_rate, ops.where(ops.isnan(asked), script_rate, own))
            ops.assign(rate, ops.where(ops.isnan(asked), rate, asked))
            return result

        put(self._run, optimizer, "get_lr", get_lr)
        return noting if is_adjusted else update


def _stop(*args: Any, **kwargs: Any) -> NoReturn:
    raise StopStep(args, kwargs)


def _peak_of(gradients: Any) -> Any:
    return ops.abs(ops.cast(gradients[-1], ms.float32)).max()


def _noting_peak(grad: Any, peak: Any) -> Callable[..., Any]:
    def gradient_of(network: Any, weights: Any) -> Any:
        def gradients(*args: Any) -> Any:
            result = grad(network, weights)(*args)
            ops.assign(peak, _peak_of(result))
            return result

        return gradients

    return gradient_of
