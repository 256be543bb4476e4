"""Pins of operators, such as `op:softmax`, under each name and symbol by which Python code can call them."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from autotune_kit._apply.entries import nearest_names
from autotune_kit._apply.knobs import Knobs, PinError
from autotune_kit._apply.patcher import Patcher
from autotune_kit._apply.torch.fp32 import is_arithmetic, is_transport, keep_fp32, run_on_cpu, tell_listeners, writes
from autotune_kit._apply.torch.mixing import allow_mixed_dtypes, operator_owners, patch_operator


def apply_operator_pins(patcher: Patcher, knobs: Knobs) -> None:
    allow_mixed_dtypes(patcher)
    for pin in knobs.operator_pins:
        name = pin.partition(":")[2]
        if not (operator_owners(name) and is_arithmetic(name)):
            near = nearest_names(name, [*dir(torch.Tensor), *dir(torch.nn.functional)])
            raise PinError(f"fp32_ops: {pin!r} names no operator that computes a tensor. The nearest are: {near}")
        symbol = "truediv" if name == "div" else name
        for each in (name, f"__{symbol}__", f"__r{symbol}__"):
            patch_operator(patcher, each, partial(_pinned_operator, pin, pin in knobs.cpu_ops))


def _pinned_operator(__pin: str, __on_cpu: bool, __call: Any, *args: Any, **kwargs: Any) -> Any:
    if writes(kwargs) or is_transport():
        return __call(*args, **kwargs)
    tell_listeners((__pin,))
    return (run_on_cpu if __on_cpu else keep_fp32).run(__call, args, kwargs)
