"""The loss-scale policy. `GradScaler` has no fixed scale upstream, and under torch_npu a fixed one never skips."""

from __future__ import annotations

from typing import Any, Iterable

import torch

from autotune_kit._apply.knobs import Scaling


def gradients_of(weights: Iterable[Any]) -> list[Any]:
    """Returns the stored values of each gradient: those of a sparse one, and this rank's shard of a sharded one."""
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    return [each._values() if each.is_sparse else getattr(each, "_local_tensor", each) for each in gradients]


def multiply(gradients: list[Any], factor: float) -> None:
    if gradients and factor != 1:
        with torch.no_grad():
            torch._foreach_mul_(gradients, factor)


def overflow_in(gradients: list[Any]) -> Any:
    """Returns 1 if a gradient is not finite and else 0, on the device."""
    wide = [each for each in gradients if each.dtype != torch.float16]  # One kernel takes all of their norms.
    totals = [each.sum(dtype=torch.float32) for each in gradients if each.dtype == torch.float16]
    totals += torch._foreach_norm(wide, 1) if wide else ()
    return (~torch.stack([total.to(gradients[0].device) for total in totals]).isfinite().all()).int()


def chip_overflowed(tensors: list[Any]) -> bool:
    """A saturating chip shows no inf, and only raises a flag. Asking clears the flag."""
    if not tensors or tensors[0].device.type != "npu":
        return "emulated_chip" in vars(torch) and bool(vars(torch)["emulated_chip"].check_overflow())
    return bool(vars(torch)["npu"].utils.npu_check_overflow(tensors[0]))


class Scaler:
    def __init__(self, scaling: Scaling) -> None:
        self.scale = scaling.start
        self.clean_steps = 0
        self.overflows: Any = 0  # The count stays on the device unless the policy has to know it.
        self._scaling = scaling
        self._is_flag_cleared = False

    def scaled(self, loss: Any) -> Any:
        """A forward pass may saturate harmlessly, as on a mask, so the chip's flag is cleared once it has run."""
        if not self._is_flag_cleared:
            self._is_flag_cleared = True
            chip_overflowed([loss.detach()])
        return loss * self.scale

    def accepts(self, gradients: list[Any]) -> bool:
        """Decides whether the update is taken, and adjusts the scale. The gradients must have been unscaled."""
        if not gradients:
            return True
        overflow, self._is_flag_cleared = overflow_in(gradients) | chip_overflowed(gradients), False
        if not self._scaling.drops:
            self.overflows = self.overflows + overflow
            return True
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.all_reduce(overflow, torch.distributed.ReduceOp.MAX)  # All ranks skip, or none.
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
