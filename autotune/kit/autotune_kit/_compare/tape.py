"""A PyTorch script's forward pass, as a function that can be called again.

PyTorch has no such function: the loop calls the model, and then makes the loss from its output and some labels. So
the call that made each tensor is noted, and the calls that lead to the loss are the function.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Callable, Sequence

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from autotune_kit._compare.framework import Framework, batch_among
from autotune_kit._nested import leaves_of, map_leaves

IN_PLACE = re.compile(r"(add|sub|mul|div|copy)_|__(iadd|isub|imul|itruediv|setitem)__")
TAKE_SIZES = ("view", "reshape", "expand", "div", "true_divide", "__truediv__", "div_", "__itruediv__")

_numbers = count()
origins: Any = WeakTensorKeyDictionary()  # not on the tensors themselves, which the script may save


@dataclass(eq=False)
class Operation:
    """A call of an outermost module, or of a function between modules."""

    function: Callable[..., Any]
    arguments: Any  # with an Origin in place of each tensor that has one
    has_gradients: bool = field(default_factory=torch.is_grad_enabled)
    number: int = field(default_factory=lambda: next(_numbers))


class Origin:
    def __init__(self, operation: Operation, index: int) -> None:
        self.operation, self.index = operation, index


def has_origin(tensor: Any) -> bool:
    return tensor in origins


def call(framework: Framework, function: Callable[..., Any], run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `run` now, and `function` when the pass is repeated."""
    changes_first = IN_PLACE.fullmatch(getattr(function, "__name__", "")) and type(args[0]) is torch.Tensor
    if changes_first and not has_origin(args[0]):
        origins[args[0]] = Origin(Operation(torch.clone, ((args[0].clone(),), {})), 0)  # such as a sum that starts at 0
    arguments = map_leaves(lambda leaf: origins.get(leaf, leaf) if torch.is_tensor(leaf) else leaf, (args, kwargs))
    operation = Operation(function, arguments)
    output = run(*args, **kwargs)
    for index, tensor in enumerate(_results(framework, output, args)):
        if not isinstance(tensor, torch.nn.Parameter):
            origins[tensor] = Origin(operation, index)
    return output


def _results(framework: Framework, output: Any, args: Any) -> list[Any]:
    return framework.tensors_in(args[:1] if output is None else output)  # `x[i] = y` changes x


class Tape:
    def __init__(self, framework: Framework, loss: Any) -> None:
        self._framework, self._loss = framework, origins[loss]
        found, waiting = {}, [self._loss.operation]
        while waiting:
            operation = waiting.pop()
            if operation.number not in found:
                found[operation.number] = operation
                waiting += (leaf.operation for leaf in leaves_of(operation.arguments) if isinstance(leaf, Origin))
        self._operations = [found[number] for number in sorted(found)]
        modules_first = sorted(self._operations, key=lambda each: not isinstance(each.function, torch.nn.Module))
        outside = [tensor for operation in modules_first for tensor in framework.tensors_in(operation.arguments)]
        # Such as a loss that a module keeps in an attribute: it belongs to the script's own pass.
        self._stale = [tensor for tensor in outside if tensor.grad_fn is not None]
        # So does a count of its labels, which Hugging Face's Trainer hands to the model to divide by.
        self.is_whole = not self._stale and all(each.ndim or each.is_floating_point() for each in outside)
        self.batch = batch_among([tensor for tensor in outside if not tensor.requires_grad])
        self.scale = _loss_scale(self._operations[-1])
        keywords = {id(value): name for each in self._operations for name, value in each.arguments[1].items()}
        self.names = [keywords.get(id(tensor), "") for tensor in self.batch]

    def forward(self, batch: Sequence[Any]) -> Any:
        given = {id(old): new for old, new in zip(self.batch, batch)}
        given.update((id(tensor), tensor.detach()) for tensor in self._stale)
        sizes = _changed_sizes(self.batch, batch)
        results: dict[int, list[Any]] = {}

        def filled(leaf: Any) -> Any:
            return results[leaf.operation.number][leaf.index] if isinstance(leaf, Origin) else given.get(id(leaf), leaf)

        for operation in self._operations:
            args, kwargs = map_leaves(filled, operation.arguments)
            if getattr(operation.function, "__name__", "") in TAKE_SIZES:
                args = map_leaves(lambda leaf: sizes.get(leaf, leaf) if isinstance(leaf, int) else leaf, args)
            with torch.set_grad_enabled(torch.is_grad_enabled() and operation.has_gradients):
                results[operation.number] = _results(self._framework, operation.function(*args, **kwargs), args)
        return filled(self._loss)


def _loss_scale(last: Operation) -> float:
    """A scaler's last act is to multiply by a large power of two."""
    factors = [each for each in last.arguments[0] if isinstance(each, (int, float, torch.Tensor))]
    if getattr(last.function, "__name__", "") not in ("mul", "__mul__", "__rmul__") or len(factors) != 1:
        return 1.0
    factor = float(torch.as_tensor(factors[0]).max())
    return factor if factor >= 128 and math.log2(factor).is_integer() else 1.0


def _changed_sizes(old: Sequence[Any], new: Sequence[Any]) -> dict[int, int]:
    """The script read these from its own batch, as in `logits.view(B * T, -1)` or `loss / len(x)`."""
    sizes: dict[int, int] = {}
    for before, after in zip(old, new):
        sizes.update((before.shape[:axes].numel(), after.shape[:axes].numel()) for axes in (2, 1))
    return sizes
