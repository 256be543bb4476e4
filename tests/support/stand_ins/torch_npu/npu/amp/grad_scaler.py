import torch
from torch.amp.grad_scaler import OptState

from torch_npu import device


class GradScaler(torch.amp.GradScaler):
    """It overrides these methods without calling its base. With `dynamic=False` it looks for no overflow."""

    def __init__(self, init_scale=2.0**16, dynamic=True):
        super().__init__("npu" if device.NAME else "cpu", init_scale)
        self._dynamic, self._has_overflow, self._clear_overflow_flag = dynamic, False, False

    def scale(self, outputs):
        if self._dynamic and not self._clear_overflow_flag:
            self._clear_overflow_flag = True
            _overflowed([])
        if self._scale is None:
            self._lazy_init_scale_growth_tracker(outputs.device)
        return outputs * self._scale

    def _unscale_grads_(self, optimizer, inv_scale, found_inf, allow_fp16):
        gradients = [x.grad for group in optimizer.param_groups for x in group["params"] if x.grad is not None]
        self._has_overflow |= self._dynamic and _overflowed(gradients)
        torch._foreach_mul_(gradients, inv_scale)
        return {found_inf.device: found_inf.add_(self._has_overflow)}

    def step(self, optimizer):
        state = self._per_optimizer_states[id(optimizer)]
        if state["stage"] is OptState.READY:
            self.unscale_(optimizer)
        state["stage"] = OptState.STEPPED
        if self._has_overflow:
            print("Gradient overflow. Skipping step")
        else:
            optimizer.step()

    def update(self):
        self._scale.mul_(0.5 if self._has_overflow else 1)
        self._per_optimizer_states.clear()
        self._has_overflow = self._clear_overflow_flag = False


def _overflowed(gradients):
    return device.chip.check_overflow() if device.NAME == "910A" else not all(x.isfinite().all() for x in gradients)
