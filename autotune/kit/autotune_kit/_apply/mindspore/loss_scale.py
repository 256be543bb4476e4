"""Runs the backward pass at the recipe's loss scale, and hands the script its gradients at the script's own.

So whatever the script does with its own scale afterwards, the size of the update stays as it was.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Callable

import mindspore as ms
from mindspore import amp, nn, ops

from autotune_kit._apply.knobs import Knobs, Scaling
from autotune_kit._apply.mindspore.hooks import (
    SHARDED,
    is_sharded,
    on_cell_attribute,
    on_gradient_function,
    on_optimizer,
    own_scaler,
    put,
    put_update,
    variable,
)
from autotune_kit._apply.patcher import Patcher


def apply_loss_scale(patcher: Patcher, knobs: Knobs) -> None:
    @lru_cache(maxsize=1)  # No variable may be made before the script has chosen its device.
    def scaler() -> DeviceLossScale:
        return DeviceLossScale(knobs.scaling(), is_own=knobs.loss_scale is None)

    def can_apply() -> bool:
        if is_sharded():
            patcher.unsupported(["loss_scale", "drop_overflow"], SHARDED)
            return False
        patcher.note("scaler", scaler())
        return True

    def scale_function(differentiate: Callable[[Any], Any], options: Any, function: Any, _: Any) -> Any:
        if not can_apply():
            return differentiate(function)
        own = getattr(own_scaler(function), "scale_value", 1.0)
        return _scaled_gradient(differentiate, options, function, scaler(), own)

    def scale_operation(cell: Any, name: str, operation: Any) -> None:
        if not (operation and can_apply()):
            return
        put(patcher, cell, name, _scaled_operation(vars(cell)[name], operation.sens_param, scaler()))
        if knobs.drop_overflow is False and hasattr(cell, "process_loss_scale"):
            put(patcher, cell, "process_loss_scale", _never_skipping(cell.process_loss_scale))

    patcher.patch(nn.TrainOneStepCell, "__init__", _feed_sens)
    on_gradient_function(patcher, scale_function)
    on_cell_attribute(patcher, scale_operation)
    if knobs.scaling().drops:
        on_optimizer(patcher, lambda optimizer: _skip_overflows(patcher, optimizer, scaler().overflowed))


@ms.jit_class
class DeviceLossScale:
    """A loss scale whose state is on the device, so that a graph can use it. `own` is always the script's scale."""

    def __init__(self, scaling: Scaling, is_own: bool = False) -> None:
        """With `is_own` the script's scale stays, and only its overflows are checked."""
        self.drops, self.is_dynamic, self.is_own = scaling.drops, bool(scaling.window), is_own
        self.policy = amp.DynamicLossScaler(scaling.start, 2, scaling.window or 1)
        self.policy.scale_value = self.scale = variable("scale", scaling.start)
        self.policy.counter = variable("clean_steps", 0, ms.int32)
        self.overflows = variable("overflows", 0, ms.int32)
        self.overflowed = variable("overflowed", False, ms.bool_)  # in the latest backward pass
        self.has_peers = ms.communication.GlobalComm.INITED and ms.communication.get_group_size() > 1
        self.all_reduce: Any = ops.AllReduce() if self.has_peers else None

    def ratio(self, own: Any) -> Any:
        return 1.0 if self.is_own else self.scale / own

    def scaled(self, loss: Any, own: Any = 1.0) -> Any:
        """Returns the same value, from which a scaled gradient flows back. Each part of a tuple is a loss."""
        if isinstance(loss, tuple):
            return tuple([self.scaled(part, own) for part in loss])  # A graph takes no generator.
        if not (isinstance(loss, ms.Tensor) and ops.is_floating_point(loss)):
            return loss
        wide = ops.cast(loss, ms.float32)
        value = ops.stop_gradient(wide)
        return value + (wide - value) * self.ratio(own)

    def unscaled(self, gradients: Any, own: Any = 1.0) -> Any:
        return ops.HyperMap()(ops.partial(times, 1 / self.ratio(own)), gradients)

    def check(self, gradients: Any) -> Any:
        """Returns whether the gradients overflowed on any rank, counts that, and moves a dynamic scale."""
        overflows = 1 - ops.cast(amp.all_finite(gradients), ms.float32).reshape(1)
        if self.has_peers:
            overflows = self.all_reduce(overflows)
        overflowed = (overflows > 0).reshape(())
        ops.assign(self.overflowed, overflowed)
        ops.assign_add(self.overflows, ops.cast(overflowed, ms.int32))
        if self.is_dynamic:
            self.policy.adjust(ops.logical_not(overflowed))
        return overflowed

    def handed_back(self, gradients: Any, own: Any) -> Any:
        """Returns the gradients at the script's scale. After an overflow they are zeros, which spoil no running sum."""
        gradients = self.unscaled(gradients, own)
        if self.drops:
            return ops.HyperMap()(ops.partial(_zeroed, self.check(gradients)), gradients)
        return gradients


def times(factor: Any, value: Any) -> Any:
    """The product is taken in fp32, since the factor itself may be out of fp16's range."""
    return ops.cast(ops.cast(value, ms.float32) * factor, value.dtype)


def largest_sens(sens: Any) -> Any:
    """Returns the scale in what a cell feeds into its backward pass, which is a tuple if its network returns one."""
    if isinstance(sens, (tuple, list)):
        return ops.stack([largest_sens(part) for part in sens]).max()
    return ops.cast(sens, ms.float32).max()


def _zeroed(overflowed: Any, gradient: Any) -> Any:
    return ops.where(overflowed, ops.zeros_like(gradient), gradient)


def _scaled_gradient(
    differentiate: Callable[[Any], Any], options: Any, function: Any, scaler: DeviceLossScale, own: Any
) -> Any:
    has_value, has_aux = options.get_value, options.has_aux

    def scaled_loss(*args: Any, **kwargs: Any) -> Any:
        return scaler.scaled(function(*args, **kwargs), own)

    gradient = differentiate(scaled_loss)

    def unscaled(*args: Any, **kwargs: Any) -> Any:
        outputs = gradient(*args, **kwargs)
        if has_value:
            return outputs[0], scaler.handed_back(outputs[1], own)
        return (scaler.handed_back(outputs[0], own), outputs[1]) if has_aux else scaler.handed_back(outputs, own)

    return unscaled


def _scaled_operation(grad: Any, has_sens: bool, scaler: DeviceLossScale) -> Callable[..., Any]:
    """Returns a function that takes the place of a `GradOperation`."""

    def gradient_of(network: Any, weights: Any) -> Any:
        def scaled_loss(*args: Any) -> Any:
            return scaler.scaled(network(*args))

        def gradients(*args: Any) -> Any:
            if not has_sens:
                return scaler.handed_back(grad(scaled_loss, weights)(*args), 1.0)
            own = largest_sens(args[-1])
            sens = ops.HyperMap()(ops.partial(times, scaler.ratio(own)), args[-1])
            return scaler.handed_back(grad(network, weights)(*(args[:-1] + (sens,))), own)  # noqa: RUF005

        return gradients

    return gradient_of


def _skip_overflows(patcher: Patcher, optimizer: Any, overflowed: Any) -> None:
    update = optimizer.construct

    def construct(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not overflowed:
            update(*args, **kwargs)
        return True

    put_update(patcher, optimizer, construct)


def _feed_sens(initialize: Callable[..., None], cell: Any, *args: Any, **kwargs: Any) -> None:
    """Without a `sens` we scale the loss itself, for which PyNative mode would run the forward pass twice."""
    initialize(cell, *args, **kwargs)
    cell.sense_flag = cell.sense_flag or ms.get_context("mode") == ms.PYNATIVE_MODE


def _never_skipping(process_loss_scale: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def adjust_scale(overflowed: Any) -> Any:
        return ops.logical_and(process_loss_scale(overflowed), ms.Tensor(False))

    return adjust_scale
