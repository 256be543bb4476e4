"""Patches that reach every optimizer, of whatever class."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

import torch

from autotune_kit._apply.patcher import Outermost, Patcher

Function = TypeVar("Function")
# The public decorator would import the compiler at once. PyTorch 2.0 has neither.
never_compiled: Callable[[Function], Function] = vars(torch).get("_disable_dynamo", lambda function: function)


def on_optimizer(patcher: Patcher, callback: Callable[[Any], None]) -> None:
    """Calls `callback` with each optimizer that is made, or loaded whole."""

    def create(__create: Any, __optimizer: Any, *args: Any, **kwargs: Any) -> None:
        __create(__optimizer, *args, **kwargs)
        callback(__optimizer)

    for name in ("__init__", "__setstate__"):
        patcher.patch(torch.optim.Optimizer, name, create)


def around_updates(patcher: Patcher, wrapper: Callable[..., Any]) -> None:
    """Sends each `optimizer.step(...)` to `wrapper(step, optimizer, ...)`, unless it is called within another.

    PyTorch's own hooks could skip a step only by removing the gradients, which a fused optimizer keeps elsewhere.
    """
    classes: set[type] = set()
    step = never_compiled(Outermost(wrapper))

    def patch_class(optimizer: Any) -> None:
        if type(optimizer) not in classes:
            classes.add(type(optimizer))
            patcher.patch(type(optimizer), "step", step)

    on_optimizer(patcher, patch_class)


def weights_of(optimizer: Any) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def update_key(optimizer: Any) -> int:
    """Tells apart the calls of `step` that make up one update, by the first weight that each has.

    A GAN has several optimizers, and ZeRO calls one for each of its groups. An optimizer that is made anew for each
    epoch keeps its key.
    """
    return next((id(weight) for group in optimizer.param_groups for weight in group["params"]), id(optimizer))


def loaded_updates(optimizer: Any) -> int | None:
    """Returns the optimizer's count of updates, or None if it has state but no count, as SGD with momentum does."""
    state = getattr(optimizer, "state", {})
    states = [state[weight] for weight in weights_of(optimizer) if state.get(weight)]
    groups = [group for group in optimizer.param_groups if group["params"]]  # MindSpeed and apex count there.
    counts = (each["step"] for each in (*states, *groups) if isinstance(each, dict) and "step" in each)
    return next(map(int, counts), None if states else 0)
