"""Stands in for torch_npu 2.7.1, and does what its source does wherever autotune meets it.

With `STAND_IN_CHIP=910A` or `910B` it has a card. Without, its scaler and optimizers work on the CPU's tensors.
"""

import atexit

import torch

from torch_npu import device, npu, optim  # noqa: F401


def _save(*args, **kwargs):
    return torch.serialization.save(*args, **kwargs)


if device.NAME:
    device.set_up(npu)
    from torch_npu import operators

    globals().update({name: getattr(torch.ops.npu, name) for name in operators.NAMES})
torch.npu, torch.save = npu, _save
atexit.register(npu.shut_down)
