"""Puts our own functions and variables into a script's objects, in forms that the graph compiler can read."""

from __future__ import annotations

from itertools import count
from types import MethodType
from typing import Any, Callable

import mindspore as ms
from mindspore import nn, ops
from mindspore.experimental import optim

from autotune_kit._apply.patcher import Patcher

_variable_numbers = count()
_pin_listeners: list[Patcher] = []


def _tell_of_pin(pin: str) -> None:
    for patcher in _pin_listeners[-1:]:
        patcher.note("ran", pin)


_note_pin = ops.constexpr(_tell_of_pin, reuse_result=False)


def noted_pin(pin: str, result: Any) -> Any:
    """Tells a study that a pin gave this result: at each call in PyNative mode, and as a graph is compiled."""
    _note_pin(pin)
    return result


def listen_to_pins(patcher: Patcher) -> None:
    _pin_listeners.append(patcher)
    patcher.undo.callback(_pin_listeners.pop)


def variable(name: str, value: float, dtype: Any = ms.float32) -> Any:
    """A scalar that a graph can assign to. A graph refuses two of the same name."""
    return ms.Parameter(ms.Tensor(value, dtype), name=f"fix_{name}_{next(_variable_numbers)}", requires_grad=False)


def put(patcher: Patcher, owner: Any, name: str, value: Any) -> None:
    """Sets an attribute until the patches are undone. A cell does not register it, so its checkpoints stay the same."""
    assign = object.__setattr__ if isinstance(owner, nn.Cell) else setattr
    if name in vars(owner):
        patcher.undo.callback(assign, owner, name, vars(owner)[name])
    else:
        patcher.undo.callback(object.__delattr__ if isinstance(owner, nn.Cell) else delattr, owner, name)
    assign(owner, name, value)


def put_update(patcher: Patcher, optimizer: Any, construct: Callable[..., Any]) -> None:
    """`jit` finds a method by its name, so an optimizer that compiles its own update will compile this one."""
    put(patcher, optimizer, "construct", MethodType(construct, optimizer))


def on_optimizer(patcher: Patcher, callback: Callable[[Any], None]) -> None:
    """Calls back with each optimizer, once its base class has set it up."""

    def initialize(original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        callback(optimizer)

    for base in (nn.Optimizer, optim.Optimizer):
        patcher.patch(base, "__init__", initialize)
