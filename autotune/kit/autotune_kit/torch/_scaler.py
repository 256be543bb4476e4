"""The loss-scale policy. `GradScaler` has no fixed scale upstream, and under torch_npu a fixed one never skips."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as distributed

from autotune_kit._settings import Scaling
from autotune_kit.torch._ascend import chip_overflowed


def has_peers() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


class Scaler:
    def __init__(self, scaling: Scaling) -> None:
        self.scale = scaling.start
        self.clean_steps = 0
        self.overflows: Any = 0  # stays on the device unless the policy has to know
        self._scaling = scaling

    def resume(self, scale: float, clean_steps: int) -> None:
        if self._scaling.window:  # a fixed scale is the recipe's, whatever the checkpoint had
            self.scale, self.clean_steps = scale, clean_steps

    def unscale(self, gradients: list[Any], batches: int) -> bool:
        """Divides them in place, adjusts the scale, and tells whether the step is to be taken."""
        if not gradients:
            return True
        values = [gradient._values() if gradient.is_sparse else gradient for gradient in gradients]
        overflow = self._overflow(values)
        if self.scale * batches != 1:
            torch._foreach_mul_(values, 1 / (self.scale * batches))
        if not self._scaling.drops:
            self.overflows = self.overflows + overflow
            return True
        if has_peers():
            distributed.all_reduce(overflow, distributed.ReduceOp.MAX)  # a chip's flag is its own
        overflowed = bool(overflow)
        self.overflows += overflowed
        if self._scaling.window:
            self._adjust(overflowed, self._scaling.window)
        return not overflowed

    def _overflow(self, values: list[Any]) -> Any:
        device = values[0].device
        finite = torch.stack([value.sum(dtype=torch.float32).to(device) for value in values]).isfinite().all()
        return (~finite | chip_overflowed(values)).int()

    def _adjust(self, overflowed: bool, window: int) -> None:
        self.clean_steps = 0 if overflowed else self.clean_steps + 1
        if overflowed:
            self.scale = max(1.0, self.scale / 2)
        elif self.clean_steps >= window:
            self.scale, self.clean_steps = min(self.scale * 2, 2.0**127), 0
