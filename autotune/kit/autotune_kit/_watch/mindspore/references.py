"""Which networks and which loss scaler a script's loss function uses."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any, Mapping, NamedTuple

from mindspore import nn

from autotune_kit.mindspore._cells import half_dtype, is_with_loss


class Reference(NamedTuple):
    value: Any
    place: str  # an expression that gives the value, for the exported hook file


def references(fn: Any, place: str = "fn", depth: int = 2) -> dict[str, Reference]:
    """What a function names, by that name; also what the script's functions among those name."""
    if isinstance(fn, nn.Cell):
        if any(map(is_optimizer, fn.cells())):  # a training cell, of which the loss is a method
            children = {name: Reference(cell, f"{place}.{name}") for name, cell in fn.name_cells().items()}
            return {**_attributes(fn, place), **children}
        return {**_attributes(fn, place), "network": Reference(fn, place)}
    if isinstance(fn, partial):
        given = {f"args{i}": Reference(value, f"{place}.args[{i}]") for i, value in enumerate(fn.args)}
        return {**references(fn.func, f"{place}.func", depth), **given, **_items(fn.keywords, f"{place}.keywords")}
    if isinstance(getattr(fn, "__self__", None), nn.Cell):
        return references(fn.__self__, f"{place}.__self__")
    if hasattr(fn, "__wrapped__") and not inspect.ismethod(fn):
        return references(fn.__wrapped__, f"{place}.__wrapped__", depth)
    if not inspect.isfunction(getattr(fn, "__func__", fn)):
        return _attributes(fn, place)
    names = inspect.getclosurevars(fn)
    found = {
        **_attributes(getattr(fn, "__self__", None), f"{place}.__self__"),
        **_items(names.globals, f"{place}.__globals__"),
        **_items(names.nonlocals, f"inspect.getclosurevars({place}).nonlocals"),
    }
    for value, inner in list(found.values()) if depth else ():
        if inspect.isfunction(value) and not str(value.__module__).startswith("mindspore."):
            found = {**references(value, inner, depth - 1), **found}
    return found


def networks_among(named: Mapping[str, Reference]) -> dict[str, Reference]:
    """By the prefix of their paths. A lone network has none; others, and a loss beside it, go by their names."""
    cells = {id(each.value): (name, each) for name, each in named.items() if _is_network(each.value)}
    within = {id(cell) for _, each in cells.values() for path, cell in each.value.cells_and_names() if path}
    networks = {name: _without_loss(*each) for key, (name, each) in cells.items() if key not in within}
    trained = [name for name, network in networks.items() if network.value.trainable_params()]
    return {"" if [name] == trained else name: network for name, network in networks.items()}


def is_used(cell: Any, attribute: str) -> bool:
    """Whether the cell's `construct` may use it. A subclass of `TrainOneStepCell` may take its gradients otherwise."""
    owner = next(kind for kind in type(cell).__mro__ if "construct" in vars(kind))
    methods = [each for name, each in vars(owner).items() if inspect.isfunction(each) and name != "__init__"]
    return any({attribute, "construct"} & set(inspect.unwrap(each).__code__.co_names) for each in methods)


def is_optimizer(cell: Any) -> bool:
    """MindSpore has unrelated base classes of this name."""
    return any(base.__name__ == "Optimizer" for base in type(cell).__mro__)


def _attributes(owner: Any, place: str) -> dict[str, Reference]:
    return {name: Reference(value, f"{place}.{name}") for name, value in getattr(owner, "__dict__", {}).items()}


def _items(values: Mapping[str, Any], place: str) -> dict[str, Reference]:
    return {name: Reference(value, f'{place}["{name}"]') for name, value in values.items()}


def _is_network(value: Any) -> bool:
    return isinstance(value, nn.Cell) and not (is_optimizer(value) or isinstance(value, nn.DistributedGradReducer))


def _without_loss(cell: Any, place: str) -> Reference:
    """A loss that was added around the network stays in fp32, unless it was converted along with it."""
    while is_with_loss(cell) and not half_dtype(cell):
        cell, place = cell._backbone, f"{place}._backbone"
    return Reference(cell, place)
