"""A loss scale whose whole state is on the device, so that it also works inside a compiled graph."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import amp, ops

from autotune_kit._settings import Scaling


def variable(name: str, value: float, dtype: Any = ms.float32) -> Any:
    """A scalar that a graph can assign to. Its name must differ from those of the script's own."""
    return ms.Parameter(ms.Tensor(value, dtype), name=f"autotune_{name}", requires_grad=False)


@ms.jit_class
class Scaler:
    """`own` is the scale that the script applies and removes by itself, in whose place ours is to be in force."""

    def __init__(self, scaling: Scaling, has_peers: bool) -> None:
        self.drops, self.is_dynamic, self.has_peers = scaling.drops, bool(scaling.window), has_peers
        self.policy = amp.DynamicLossScaler(scaling.start, 2, scaling.window or 1)
        self.policy.scale_value = self.scale = variable("scale", scaling.start)
        self.policy.counter = variable("clean_steps", 0, ms.int32)
        self.overflows = variable("overflows", 0, ms.int32)
        self.overflowed = variable("overflowed", False, ms.bool_)  # in the latest backward pass
        self.all_reduce: Any = ops.AllReduce() if has_peers else None

    def scaled(self, loss: Any, own: Any = 1.0) -> Any:
        """The same value, from which a scaled gradient flows back. Of a tuple, each part is a loss."""
        if isinstance(loss, tuple):
            parts: tuple[Any, ...] = ()
            for part in loss:
                parts += (self.scaled(part, own),)
            return parts
        if not (isinstance(loss, ms.Tensor) and ops.is_floating_point(loss)):
            return loss
        wide = ops.cast(loss, ms.float32)
        value = ops.stop_gradient(wide)
        return value + (wide - value) * (self.scale / own)

    def unscaled(self, gradients: Any, own: Any = 1.0) -> Any:
        return ops.HyperMap()(ops.partial(times, own / self.scale), gradients)

    def check(self, gradients: Any) -> Any:
        """Whether they overflowed on any rank. This counts the overflow, and moves a dynamic scale."""
        overflows = 1 - ops.cast(amp.all_finite(gradients), ms.float32).reshape(1)
        if self.has_peers:
            overflows = self.all_reduce(overflows)
        overflowed = (overflows > 0).reshape(())
        ops.assign(self.overflowed, overflowed)
        ops.assign_add(self.overflows, ops.cast(overflowed, ms.int32))
        if self.is_dynamic:
            self.policy.adjust(ops.logical_not(overflowed))
        return overflowed


def times(factor: Any, gradient: Any) -> Any:
    return gradient * ops.cast(factor, gradient.dtype)
