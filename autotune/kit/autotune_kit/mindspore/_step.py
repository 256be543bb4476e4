"""One training step under any loss-scale policy, and the warm-up."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import nn, ops

from autotune_kit._settings import Scaling


class WithLoss(nn.Cell):  # type: ignore[misc]
    """The last item of a batch is the label. The loss function stays in fp32, as under `Model`."""

    def __init__(self, network: Any, loss_fn: Any) -> None:
        super().__init__(auto_prefix=False)
        self._backbone = network
        self._loss_fn = loss_fn

    def construct(self, *batch: Any) -> Any:
        if self._loss_fn is None:
            output = self._backbone(*batch)
            return output[0] if isinstance(output, (tuple, list)) else output
        label = ops.functional.mixed_precision_cast(ms.float32, batch[-1])
        return self._loss_fn(self._backbone(*batch[:-1]), label)


def _times(factor: Any, gradient: Any) -> Any:
    return gradient * ops.cast(factor, gradient.dtype)


class TrainStep(nn.TrainOneStepWithLossScaleCell):  # type: ignore[misc]
    """MindSpore's own overflow detection and gradient reduction, with the one unscaling that every policy needs."""

    def __init__(self, network: Any, optimizer: Any, scaling: Scaling, clip_norm: float | None) -> None:
        if scaling.window:
            sense = nn.DynamicLossScaleUpdateCell(scaling.start, 2, scaling.window)
        else:
            sense = ms.Tensor(scaling.start, ms.float32)
        super().__init__(network, optimizer, sense)
        self.drops = scaling.drops
        self.clip_norm = clip_norm
        self.on_cpu = ms.get_context("device_target") == "CPU"
        # An optimizer that was given a `loss_scale` divides by it whatever we do, so hand it that much more.
        self.optimizer_scale = ms.Tensor(getattr(optimizer, "loss_scale", 1.0), ms.float32)
        self.optimizer_divides = getattr(optimizer, "loss_scale", 1.0) != 1.0
        # Counted on the device: in sink mode a callback sees one step in many.
        self.overflows = ms.Parameter(ms.Tensor(0, ms.int32), name="autotune_overflows", requires_grad=False)

    def construct(self, *batch: Any) -> Any:
        loss = self.network(*batch)
        status, scale = self.start_overflow_check(loss, self.scale_sense * 1)
        gradients = self.grad(self.network, self.weights)(*batch, ops.ones_like(loss) * ops.cast(scale, loss.dtype))
        gradients = self.grad_reducer(self.hyper_map(ops.partial(_times, 1 / scale), gradients))
        overflow = self._any_non_finite(gradients) if self.on_cpu else self.get_overflow_status(status, gradients)
        overflow = self.process_loss_scale(overflow)
        ops.assign_add(self.overflows, ops.cast(overflow, ms.int32).reshape(()))
        if not self.drops or not overflow:
            loss = ops.depend(loss, self._update(gradients))
        return loss, overflow, self.scale_sense

    def _update(self, gradients: Any) -> Any:
        if self.clip_norm is not None:
            gradients = ops.clip_by_global_norm(gradients, self.clip_norm)
        if self.optimizer_divides:
            gradients = self.hyper_map(ops.partial(_times, self.optimizer_scale), gradients)
        return self.optimizer(gradients)

    def _any_non_finite(self, gradients: Any) -> Any:
        """A CPU has no status register to ask."""
        return ops.logical_not(ops.isfinite(ops.concat([gradient.reshape(-1) for gradient in gradients])).all())


class WarmUp(nn.Cell):  # type: ignore[misc]
    def __init__(self, rate: Any, steps: int) -> None:
        super().__init__(auto_prefix=False)
        self.is_schedule = isinstance(rate, nn.Cell)
        self.rate = rate
        self.steps = float(steps)

    def construct(self, step: Any) -> Any:
        share = ops.minimum((ops.cast(step, ms.float32) + 1) / self.steps, 1.0)
        return share * (self.rate(step) if self.is_schedule else self.rate)


def warm_up(optimizer: Any, steps: int) -> None:
    """Ramps whatever rate or schedule the optimizer has. A skipped step does not count, as for its schedule."""
    if not steps:
        return
    rate = optimizer.learning_rate
    if optimizer.is_group_lr:
        ramp = nn.CellList([WarmUp(group, steps) for group in rate], auto_prefix=False)
    else:
        ramp = WarmUp(rate, steps)
    del optimizer.learning_rate  # a cell may not take a parameter's place
    optimizer.learning_rate = ramp
    optimizer.dynamic_lr = True
