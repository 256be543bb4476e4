"""One training step under any loss-scale policy."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import nn, ops

from autotune_kit._apply.knobs import Scaling
from autotune_kit._apply.mindspore.loss_scale import LossScale, times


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


class TrainStep(nn.TrainOneStepCell):  # type: ignore[misc]
    def __init__(self, network: Any, optimizer: Any, scaling: Scaling, clip_norm: float | None) -> None:
        super().__init__(network, optimizer)
        self.scaler = LossScale(scaling)
        self.scale_sense = self.scaler.scale
        self.scale_sense.name = "scale_sense"  # a checkpoint holds it as it does that of MindSpore's own cell
        self.clip_norm = clip_norm
        # An optimizer that was given a `loss_scale` divides by it whatever we do, so hand it that much more.
        self.optimizer_scale = float(getattr(optimizer, "loss_scale", 1.0))

    def construct(self, *batch: Any) -> Any:
        loss = self.network(*batch)
        scale = ops.ones_like(loss) * ops.cast(self.scale_sense, loss.dtype)
        gradients = self.grad_reducer(self.scaler.unscaled(self.grad(self.network, self.weights)(*batch, scale)))
        overflowed = self.scaler.check(gradients)
        if not self.scaler.drops or not overflowed:
            loss = ops.depend(loss, self._update(gradients))
        return loss, overflowed, self.scale_sense

    def _update(self, gradients: Any) -> Any:
        if self.clip_norm is not None:
            gradients = ops.clip_by_global_norm(gradients, self.clip_norm)
        if self.optimizer_scale != 1:
            gradients = ops.HyperMap()(ops.partial(times, self.optimizer_scale), gradients)
        return self.optimizer(gradients)
