"""Pins of operators, such as `op:softmax`, under each name and symbol by which Python code can call them."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from autotune_kit._apply.entries import nearest_names
from autotune_kit._apply.imports import on_import
from autotune_kit._apply.knobs import Knobs, PinError
from autotune_kit._apply.patcher import Patcher
from autotune_kit._apply.torch.fp32 import is_arithmetic, is_pinnable, keep_fp32, note_pin, pin_classes
from autotune_kit._apply.torch.mixing import allow_mixed_dtypes, operator_owners, patch_operator


def apply_operator_pins(patcher: Patcher, knobs: Knobs) -> None:
    allow_mixed_dtypes(patcher)
    for pin in knobs.operator_pins:
        on_import(patcher, "torch_npu" if pin.startswith("op:npu_") else "torch", partial(_pin_operator, patcher, pin))


def _pin_operator(patcher: Patcher, pin: str, package: Any) -> None:
    def pinned(__call: Any, *args: Any, **kwargs: Any) -> Any:
        if is_pinnable(kwargs):
            note_pin(pin)
        return pin_classes.get(pin, keep_fp32)().run(__call, args, kwargs)

    name = pin.partition(":")[2]
    if not (operator_owners(name) and is_arithmetic(name)):
        near = nearest_names(name, [*dir(package if "npu_" in name else torch.Tensor), *dir(torch.nn.functional)])
        raise PinError(f"fp32_ops: {pin!r} names no operator that computes a tensor. The nearest are: {near}")
    symbol = "truediv" if name == "div" else name
    for each in (name, f"__{symbol}__", f"__r{symbol}__"):
        patch_operator(patcher, each, pinned)
