"""Containers: those in which modules pass tensors, and the dicts in which they keep their own parts."""

from __future__ import annotations

import copy
import dataclasses
from contextlib import contextmanager
from typing import Any, Callable, Iterator


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """A container in which nothing changes stays the same object, as a module may append to it."""
    if isinstance(value, (tuple, list)):
        items = [map_leaves(change, item) for item in value]
        if all(new is old for new, old in zip(items, value)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        return _replace(value, change, dict(value), type(value).__setitem__)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _replace(value, change, fields, object.__setattr__)
    return change(value)


def _replace(holder: Any, change: Callable[[Any], Any], items: dict[Any, Any], put: Callable[..., None]) -> Any:
    result = holder
    for key, old in items.items():
        new = map_leaves(change, old)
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
    """The loss of a network that computes its own: alone, first in a tuple, or under the name `loss`."""
    if isinstance(output, dict):
        return output["loss"]
    return output[0] if isinstance(output, (tuple, list)) else getattr(output, "loss", output)
