"""Containers: those in which modules pass tensors, and the dicts in which they keep their own parts."""

from __future__ import annotations

import copy
import dataclasses
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Iterator


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """A container in which nothing changes stays the same object, as a module may append to it."""
    inner = partial(map_leaves, change)
    if isinstance(value, (tuple, list)):
        items = list(map(inner, value))
        if all(new is old for new, old in zip(items, value)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        return _replace(value, inner, dict(value), type(value).__setitem__)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _replace(value, inner, fields, object.__setattr__)
    return change(value)


def leaves_of(value: Any) -> list[Any]:
    leaves: list[Any] = []

    def note(leaf: Any) -> Any:
        leaves.append(leaf)
        return leaf

    map_leaves(note, value)
    return leaves


def _replace(holder: Any, change: Callable[[Any], Any], items: dict[Any, Any], put: Callable[..., None]) -> Any:
    result = holder
    for key, old in items.items():
        new = change(old)
        if new is not old:
            result = copy.copy(holder) if result is holder else result
            put(result, key, new)
    return result


@contextmanager
def replaced(holder: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    was_there, before = name in holder, holder.get(name)
    holder[name] = value
    try:
        yield
    finally:
        if was_there:
            holder[name] = before
        else:
            del holder[name]


def loss_in(output: Any) -> Any:
    """Returns the loss of a network that computes its own: alone, under the name `loss`, or a tuple's first scalar.

    A tuple with no scalar is taken to begin with a loss for each sample.
    """
    if isinstance(output, dict):
        return output["loss"]
    if hasattr(output, "loss") or not isinstance(output, (tuple, list)):
        return getattr(output, "loss", output)
    return next((item for item in output if getattr(item, "shape", None) in ((), (1,))), output[0])
