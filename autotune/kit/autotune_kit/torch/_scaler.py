"""The loss-scale policy. `GradScaler` has no fixed scale upstream, and under torch_npu a fixed one never skips."""

from __future__ import annotations

from typing import Any, Iterable

import torch
import torch.distributed as distributed

from autotune_kit._frameworks import world_size
from autotune_kit._settings import Scaling
from autotune_kit.torch._ascend import chip_overflowed


def gradients_of(weights: Iterable[Any]) -> list[Any]:
    return [weight.grad for weight in weights if weight.grad is not None]


def weights_of(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def multiply(gradients: list[Any], factor: float) -> None:
    if gradients and factor != 1:
        with torch.no_grad():
            torch._foreach_mul_(_dense(gradients), factor)


def _dense(gradients: list[Any]) -> list[Any]:
    return [gradient._values() if gradient.is_sparse else gradient for gradient in gradients]


def overflow_in(gradients: list[Any]) -> Any:
    """1 or 0, on the device."""
    values = _dense(gradients)
    device = values[0].device
    sums = [value.sum(dtype=torch.promote_types(value.dtype, torch.float32)).to(device) for value in values]
    return (~torch.stack(sums).isfinite().all()).int()


class Scaler:
    def __init__(self, scaling: Scaling) -> None:
        self.scale = scaling.start
        self.clean_steps = 0
        self.overflows: Any = 0  # stays on the device unless the policy has to know
        self._scaling = scaling

    def resume(self, scale: float, clean_steps: int) -> None:
        if self._scaling.window:  # a fixed scale is the recipe's, whatever the checkpoint had
            self.scale, self.clean_steps = scale, clean_steps

    def accepts(self, gradients: list[Any]) -> bool:
        """Whether the step is to be taken. It adjusts the scale, so divide the gradients first."""
        if not gradients:
            return True
        overflow = overflow_in(gradients) | chip_overflowed(_dense(gradients))
        if not self._scaling.drops:
            self.overflows = self.overflows + overflow
            return True
        if world_size(torch) > 1:
            distributed.all_reduce(overflow, distributed.ReduceOp.MAX)  # a chip's flag is its own
        overflowed = bool(overflow)
        self.overflows += overflowed
        if self._scaling.window:
            self._adjust(overflowed, self._scaling.window)
        return not overflowed

    def _adjust(self, overflowed: bool, window: int) -> None:
        self.clean_steps = 0 if overflowed else self.clean_steps + 1
        if overflowed:
            self.scale = max(1.0, self.scale / 2)
        elif self.clean_steps >= window:
            self.scale, self.clean_steps = min(self.scale * 2, 2.0**127), 0
