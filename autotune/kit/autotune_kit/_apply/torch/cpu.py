"""`cpu_ops`: pins whose operators are computed on the CPU, which gets around a kernel that is wrong."""

from __future__ import annotations

from typing import Any

import torch

from autotune_kit._apply.knobs import Knobs
from autotune_kit._apply.patcher import Patcher
from autotune_kit._apply.torch.fp32 import (
    call_in_fp32,
    is_pinnable,
    keep_fp32,
    map_operands,
    pin_classes,
    tensors_among,
    widen,
)
from autotune_kit._apply.torch.fused import FUSED_EQUIVALENTS


def apply_cpu(patcher: Patcher, knobs: Knobs) -> None:
    pin_classes.update(dict.fromkeys(knobs.cpu_ops, run_on_cpu))
    patcher.undo.callback(pin_classes.clear)


class run_on_cpu(keep_fp32):
    """As `keep_fp32`, but each operator is computed by the CPU's kernel, and its result goes back to the device."""

    def run(self, function: Any, args: Any, kwargs: Any) -> Any:
        function = FUSED_EQUIVALENTS.get(function.__name__.partition(".")[0], function)  # These have no CPU kernel.
        tensors, chip = tensors_among((args, kwargs)), getattr(torch, "emulated_chip", None)
        device = next((each.device for each in tensors if each.device.type != "cpu"), None)
        if not (device or chip) or "device" in kwargs or not is_pinnable(kwargs):
            return super().run(function, args, kwargs)

        def call(move: Any = lambda x: x) -> Any:
            return call_in_fp32(function, args, kwargs, lambda x: widen(move(x) if torch.is_tensor(x) else x))

        if chip and not device:
            return chip.on_host(call, tensors)
        return map_operands(lambda x: x.to(device) if torch.is_tensor(x) else x, call(lambda x: x.cpu()))
