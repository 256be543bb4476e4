"""Keeps operators in fp32: where they are called as functions, and where a cell holds them as attributes."""

from __future__ import annotations

from typing import Any, Callable

import mindspore as ms
from mindspore import mint, ops

from autotune_kit._apply.entries import nearest_names
from autotune_kit._apply.knobs import Knobs, PinError
from autotune_kit._apply.mindspore.attributes import listen_to_pins, noted_pin, put
from autotune_kit._apply.mindspore.cells import Networks
from autotune_kit._apply.mindspore.fp32 import as_fp32, begin_fp32, end_fp32, in_fp32
from autotune_kit._apply.mindspore.gradients import on_first_networks
from autotune_kit._apply.patcher import Patcher


def apply_operator_pins(patcher: Patcher, knobs: Knobs) -> None:
    """A graph has its own table of the tensors' methods, so those are pinned only in PyNative mode."""
    owners = (ops, ops.functional, mint, mint.nn.functional, ms.Tensor)
    for pin in knobs.operator_pins:
        name = pin[len("op:") :]
        if not any(_folded(name) in map(_folded, dir(owner)) for owner in owners):
            raise PinError(f"fp32_ops: {pin!r} names no operator. The nearest are: {nearest_names(name, dir(ops))}")
        for owner in owners:
            if name.islower() and callable(getattr(owner, name, None)):
                put(patcher, owner, name, _pinned_operator(getattr(owner, name), pin))
    listen_to_pins(patcher)
    on_first_networks(patcher, lambda networks: pin_held_operators(patcher, knobs, networks))


def pin_held_operators(patcher: Patcher, knobs: Knobs, networks: Networks) -> None:
    pins = {_folded(pin[len("op:") :]): pin for pin in knobs.operator_pins}
    for cell in (cell for network in networks.values() for _, cell in network.cells_and_names()):
        for name, held in list(vars(cell).items()):
            if isinstance(held, ops.Primitive) and _folded(held.name) in pins:
                put(patcher, cell, name, _pinned_operator(held, pins[_folded(held.name)]))


def _folded(name: str) -> str:
    """`log_softmax` and `LogSoftmax` are the same operator."""
    return name.replace("_", "").lower()


def _pinned_operator(operator: Callable[..., Any], pin: str) -> Callable[..., Any]:
    def pinned(*args: Any, **kwargs: Any) -> Any:
        half = begin_fp32(*args)
        return noted_pin(pin, end_fp32(in_fp32(operator, *as_fp32(args), **kwargs), half))

    return pinned
