"""What a script differentiates, at which loss scale, and how many of its own checks for an overflow have failed."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable

import mindspore as ms
from mindspore import amp, nn, ops

from autotune_kit._apply.knobs import DYNAMIC
from autotune_kit._apply.mindspore.attributes import put, variable
from autotune_kit._apply.mindspore.cells import Networks
from autotune_kit._apply.mindspore.fp32 import is_compiling
from autotune_kit._apply.mindspore.gradients import (
    SHARDED,
    is_sharded,
    networks_among,
    on_gradient_function,
    on_training_cell,
    own_scaler,
    references,
)
from autotune_kit._events import number
from autotune_kit._nested import loss_in, replaced
from autotune_kit._probe.mindspore.passes import rehearsal
from autotune_kit._watch.mindspore.steps import Steps, StopRehearsal
from autotune_kit._watch.run import Run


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


class Gradients:
    def __init__(self, run: Run, steps: Steps) -> None:
        self.objective: Objective | None = None
        self.scaler: Any = None  # ours, once it is in force
        self.failed_checks: Any = None  # counts the overflows that the script itself finds, if it looks for them
        self.has_failed: Any = None  # is 1 from such an overflow until the next check or update
        self.peak: Any = None  # of the last weight's gradient as the script gets it, if an optimizer will divide it
        self.has_divisor = self.checks_overflows = False
        self.training_cells: set[int] = set()
        self._run, self._steps = run, steps
        run.listen("scaler", partial(setattr, self, "scaler"))
        on_gradient_function(run, self._watch_function)
        on_training_cell(run, self._watch_cell)

    def batch_of(self, uncompiled: Callable[[], Any]) -> Any:
        """The arguments with which a step would call the loss function, if it would. A graph does not show them."""
        assert self.objective

        def stop(*args: Any, **kwargs: Any) -> None:
            raise StopRehearsal(args, kwargs)

        with rehearsal(self.objective.networks), ExitStack() as undo:
            if self.objective.cell is not None:  # An exception inside the network would leave its state behind.
                undo.enter_context(replaced(vars(self.objective.cell), self.objective.attribute, stop))
            try:
                uncompiled()
            except StopRehearsal as stopped:
                return stopped.args
        return ()

    def _adopt(self, objective: Objective) -> Objective:
        if self.objective is None:
            self.objective = objective
            if is_sharded():
                objective.networks = {}
                self._run.unsupported(["fp32_ops", "loss_scale", "drop_overflow"], SHARDED)
        return self.objective

    def _watch_cell(self, cell: Any, name: str) -> None:
        if id(cell) not in self.training_cells:
            self.training_cells.add(id(cell))
            self._steps.watch(cell)
            self._steps.pending.insert(0, partial(self._finish_cell, cell))  # Optimizers need its counters.
            self._adopt(Objective(networks_among({name: cell._cells[name]}), cell._cells[name], None, cell, name))

    def _finish_cell(self, cell: Any) -> None:
        if hasattr(cell, "process_loss_scale"):
            self._count_failures(cell, "process_loss_scale", failure=True)
        if not self.objective or self.objective.cell is not cell:
            return
        scales = (getattr(cell, attribute, None) for attribute in ("scale_sense", "loss_scale", "sens"))
        self.objective.own_scale = scale = next(
            (each for each in scales if isinstance(each, (ms.Tensor, int, float))), 1.0
        )
        is_dynamic = any(isinstance(each, nn.DynamicLossScaleUpdateCell) for each in cell.cells())
        self.objective.own_policy = DYNAMIC if is_dynamic else number(scale)
        if self.has_divisor and getattr(cell, "grad", None) is not None:
            self.peak = variable("gradient_peak", 0.0)
            put(self._run, cell, "grad", _noting_peak(cell.grad, self.peak))

    def _watch_function(self, differentiate: Callable[[Any], Any], options: Any, function: Any, weights: Any) -> Any:
        if self._steps.is_probing:
            return lambda *args, **kwargs: self._stop(args, kwargs)
        gradient, own = differentiate(function), own_scaler(function)
        if self.objective is None:
            scale, loss = getattr(own, "scale_value", 1.0), variable("loss", 0.0) if options.get_value else None
            policy = DYNAMIC if isinstance(own, amp.DynamicLossScaler) else number(scale)
            self._adopt(
                Objective(networks_among(references(function)), function, weights[0], None, "", scale, policy, loss)
            )
            self.peak = variable("gradient_peak", 0.0) if self.has_divisor else None
            if own:
                self._count_failures(amp, "_all_finite", failure=False)
        if not self.objective or self.objective.first_weight is not weights[0]:  # as for a GAN's other half
            return gradient
        self.objective.function = function
        return self._reporting(
            gradient,
            self.objective,
            0 if options.has_aux and not options.get_value else 1 if options.get_value else None,
        )

    def _stop(self, args: Any, kwargs: Any) -> None:
        raise StopRehearsal(args, kwargs)

    def _reporting(self, gradient: Callable[..., Any], objective: Objective, place: int | None) -> Callable[..., Any]:
        """`place` is that of the gradients among the outputs, unless they come alone."""
        steps, mark, loss, scale, peak = self._steps, self._steps.mark, objective.loss, objective.own_scale, self.peak

        def noting(*args: Any, **kwargs: Any) -> Any:
            mark()
            outputs = gradient(*args, **kwargs)
            if loss is not None:
                value = outputs[0][0] if isinstance(outputs[0], tuple) else outputs[0]
                ops.assign(loss, ops.cast(value, ms.float32).mean() / scale)
            if peak is not None:
                ops.assign(peak, peak_of(outputs if place is None else outputs[place]))
            return outputs

        def eagerly(args: Any, kwargs: Any) -> Any:
            if steps.is_probing:
                self._stop(args, kwargs)
            return steps.observe(partial(noting, *args, **kwargs), partial(self._stop, args, kwargs), args)

        def gradient_function(*args: Any, **kwargs: Any) -> Any:
            return noting(*args, **kwargs) if is_compiling() else eagerly(args, kwargs)

        return gradient_function

    def _count_failures(self, owner: Any, name: str, failure: bool) -> None:
        """The script has found an overflow when that function returns `failure`. It finds none that we drop."""
        self.checks_overflows = True
        if self.scaler and self.scaler.drops:
            return
        if self.failed_checks is None:
            self.failed_checks, self.has_failed = (
                variable("failed_checks", 0, ms.int32),
                variable("has_failed", 0, ms.int32),
            )
        decide, failed_checks, has_failed = getattr(owner, name), self.failed_checks, self.has_failed

        def counting(*args: Any) -> Any:
            decision = decide(*args)
            is_true = ops.cast(decision, ms.int32).reshape(())
            ops.assign(has_failed, is_true if failure else 1 - is_true)
            ops.assign_add(failed_checks, is_true if failure else 1 - is_true)
            return decision

        put(self._run, owner, name, counting)


def peak_of(gradients: Any) -> Any:
    return ops.abs(ops.cast(gradients[-1], ms.float32)).max()


def _noting_peak(grad: Any, peak: Any) -> Callable[..., Any]:
    def gradient_of(network: Any, weights: Any) -> Any:
        def gradients(*args: Any) -> Any:
            result = grad(network, weights)(*args)
            ops.assign(peak, peak_of(result))
            return result

        return gradients

    return gradient_of
