"""Finds a script's optimizers, gradient functions and networks, and puts our own code into them."""

from __future__ import annotations

import inspect
from functools import partial
from itertools import count
from types import MethodType
from typing import Any, Callable, Mapping

import mindspore as ms
from mindspore import amp, nn, ops
from mindspore.experimental import optim
from mindspore.ops.composite.base import _Grad

from autotune_kit._apply.mindspore.cells import Networks, half_dtype, is_with_loss
from autotune_kit._apply.patcher import Patcher

SHARDED = "the network is sharded or split into stages"

_variable_numbers = count()


def variable(name: str, value: float, dtype: Any = ms.float32) -> Any:
    """Returns a scalar that a graph can assign to. It is numbered, as a graph refuses two of the same name."""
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
    """Replaces the update. `jit` finds a method by its name, so an optimizer that compiles its own compiles this."""
    put(patcher, optimizer, "construct", MethodType(construct, optimizer))


def on_optimizer(patcher: Patcher, callback: Callable[[Any], None]) -> None:
    """Calls back with each optimizer, once its base class has set it up."""

    def initialize(original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        callback(optimizer)

    for base in (nn.Optimizer, optim.Optimizer):
        patcher.patch(base, "__init__", initialize)


def on_gradient_function(patcher: Patcher, wrapper: Callable[..., Any]) -> None:
    """`value_and_grad` and `grad` over weights give `wrapper(differentiate, options, function, weights)`."""

    def differentiate(original: Callable[..., Any], grad: Any, fn: Any, *args: Any, **kwargs: Any) -> Any:
        weights = args[0] if args else kwargs.get("weights")
        is_for_training = isinstance(weights, (tuple, list)) and weights and not grad.get_by_position
        if is_for_training and not (grad.pynative_ or grad.return_ids):
            return wrapper(lambda function: original(grad, function, *args, **kwargs), grad, fn, weights)
        return original(grad, fn, *args, **kwargs)

    patcher.patch(_Grad, "__call__", differentiate)


def on_cell_attribute(patcher: Patcher, callback: Callable[[Any, str, Any], None]) -> None:
    """Calls back with each cell that is given an attribute, the name, and the value if it takes weights' gradients."""

    def set_attribute(original: Callable[..., None], cell: Any, name: str, value: Any) -> None:
        original(cell, name, value)
        callback(cell, name, value if isinstance(value, ops.GradOperation) and value.get_by_list else None)

    patcher.patch(nn.Cell, "__setattr__", set_attribute)


def on_training_cell(patcher: Patcher, callback: Callable[[Any, str], None]) -> None:
    """Calls back with each cell that takes gradients and the name of its network, as soon as it has both."""
    waiting: dict[int, Any] = {}

    def check(cell: Any, attribute: str, operation: Any) -> None:
        if id(cell) in waiting or (operation and _is_used(cell, attribute)):
            waiting[id(cell)] = cell
            sizes = {name: _weight_count(child) for name, child in cell._cells.items() if _is_network(child)}
            if any(sizes.values()):
                callback(waiting.pop(id(cell)), max(sizes, key=sizes.__getitem__))

    on_cell_attribute(patcher, check)


def on_first_networks(patcher: Patcher, callback: Callable[[Networks], None]) -> None:
    """Calls back with the networks of the first thing that the script differentiates, before any graph holds them."""
    waiting = [callback]

    def found(named: Mapping[str, Any]) -> None:
        if waiting:
            waiting.pop()(networks_among(named))

    def differentiated(differentiate: Callable[[Any], Any], _: Any, function: Any, __: Any) -> Any:
        found(references(function) if waiting else {})
        return differentiate(function)

    on_gradient_function(patcher, differentiated)
    on_training_cell(patcher, lambda cell, name: found({name: cell._cells[name]}))


def references(fn: Any, depth: int = 2) -> dict[str, Any]:
    """Returns the objects that a function refers to, by name, also through other functions of the script."""
    if isinstance(fn, nn.Cell):
        is_training_cell = any(map(is_optimizer, fn.cells()))  # The loss is then one of its methods.
        return {**vars(fn), **(fn.name_cells() if is_training_cell else {"network": fn})}
    if isinstance(fn, partial):
        return {**references(fn.func, depth), **{f"args{i}": value for i, value in enumerate(fn.args)}, **fn.keywords}
    if isinstance(getattr(fn, "__self__", None), nn.Cell):
        return references(fn.__self__)
    if hasattr(fn, "__wrapped__") and not inspect.ismethod(fn):
        return references(fn.__wrapped__, depth)
    if not inspect.isfunction(getattr(fn, "__func__", fn)):
        return dict(getattr(fn, "__dict__", {}))
    nested = _global_names(fn.__code__)  # `getclosurevars` misses those that only a lambda reads.
    found = {
        **getattr(getattr(fn, "__self__", None), "__dict__", {}),
        **{name: fn.__globals__[name] for name in nested if name in fn.__globals__},
        **inspect.getclosurevars(fn).nonlocals,
    }
    for value in list(found.values()) if depth else ():
        if inspect.isfunction(value) and not str(value.__module__).startswith("mindspore."):
            found = {**references(value, depth - 1), **found}
    return found


def networks_among(named: Mapping[str, Any]) -> Networks:
    """Returns the outermost cells by their names, which prefix their paths. A lone trained network has no prefix."""
    cells = {id(value): (name, value) for name, value in named.items() if _is_network(value)}
    within = {id(inner) for _, cell in cells.values() for path, inner in cell.cells_and_names() if path}
    networks = {name: _without_loss(cell) for key, (name, cell) in cells.items() if key not in within}
    trained = [name for name, network in networks.items() if network.trainable_params()]
    return {"" if [name] == trained else name: network for name, network in networks.items()} if trained else {}


def own_scaler(function: Any) -> Any:
    """The `amp.LossScaler` that a loss function uses, if any."""
    return next((value for value in references(function).values() if isinstance(value, amp.LossScaler)), None)


def is_optimizer(cell: Any) -> bool:
    """It goes by the name, as MindSpore has several unrelated base classes for optimizers."""
    return any(base.__name__ == "Optimizer" for base in type(cell).__mro__)


def is_sharded() -> bool:
    return ms.get_auto_parallel_context("parallel_mode") in ("semi_auto_parallel", "auto_parallel")


def _global_names(code: Any) -> list[str]:
    inner = (constant for constant in code.co_consts if inspect.iscode(constant))
    return [*code.co_names, *(name for constant in inner for name in _global_names(constant))]


def _is_used(cell: Any, attribute: str) -> bool:
    """Whether the cell's `construct` may use it. A subclass of `TrainOneStepCell` may take its gradients otherwise."""
    owner = next(kind for kind in type(cell).__mro__ if "construct" in vars(kind))
    methods = [each for name, each in vars(owner).items() if inspect.isfunction(each) and name != "__init__"]
    return any({attribute, "construct"} & set(_global_names(inspect.unwrap(each).__code__)) for each in methods)


def _weight_count(cell: Any) -> int:
    """Only floating-point weights count, as a dynamic scale's cell has trainable counters."""
    return sum(weight.size for weight in cell.trainable_params() if ops.is_floating_point(weight))


def _is_network(value: Any) -> bool:
    return isinstance(value, nn.Cell) and not (is_optimizer(value) or isinstance(value, nn.DistributedGradReducer))


def _without_loss(cell: Any) -> Any:
    """A loss that was added around the network stays in fp32, unless it was converted along with it."""
    while is_with_loss(cell) and not half_dtype(cell):
        cell = cell._backbone
    return cell
