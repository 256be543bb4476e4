"""A PyTorch script's forward pass, as a function that can be called again.

PyTorch has no such function: the loop calls the model, and then makes the loss from its output and some labels. So
the call that made each tensor is noted, and the calls that lead to the loss are the function.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Sequence

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from autotune_kit._nested import leaves_of, map_leaves, replaced
from autotune_kit._step.framework import Framework, Function, Step, batch_among
from autotune_kit._step.layers import family_of

IN_PLACE = re.compile(r"(add|sub|mul|div|copy)_|__(iadd|isub|imul|itruediv|setitem)__")
DIVISIONS = ("div", "div_", "true_divide", "__truediv__", "__itruediv__")
TAKE_SIZES = ("view", "reshape", "expand", *DIVISIONS)

origins: Any = WeakTensorKeyDictionary()  # not on the tensors themselves, which the script may save


@dataclass(eq=False)
class Operation:
    """A call of an outermost module, or of a function between modules."""

    function: Any
    arguments: Any  # with a TapedTensor in place of each tensor that has one
    has_gradients: bool = field(default_factory=torch.is_grad_enabled)
    number: int = field(default_factory=count().__next__)
    line: str | None = None  # of a loss function, which is repeated from the line of `backward`

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", ""))


class TapedTensor:
    def __init__(self, operation: Operation, index: int, has_gradient: bool = False) -> None:
        self.operation, self.index, self.has_gradient = operation, index, has_gradient


def has_origin(tensor: Any) -> bool:
    return tensor in origins


def call(framework: Framework, function: Function, run: Function, args: Any, kwargs: Any) -> Any:
    """Calls `run` now, and `function` when the pass is repeated."""
    changes_first = IN_PLACE.fullmatch(getattr(function, "__name__", "")) and type(args[0]) is torch.Tensor
    if changes_first and not has_origin(args[0]):
        origins[args[0]] = TapedTensor(Operation(torch.clone, ((args[0].clone(),), {})), 0)  # as a sum's first 0
    arguments = map_leaves(lambda leaf: origins.get(leaf, leaf) if torch.is_tensor(leaf) else leaf, (args, kwargs))
    operation = Operation(function, arguments)
    if family_of(operation.name) == "loss" or type(function).__module__ == "torch.nn.modules.loss":
        operation.line = framework.line()
    output = run(*args, **kwargs)
    for index, tensor in enumerate(_results(framework, output, args)):
        if not isinstance(tensor, torch.nn.Parameter):
            origins[tensor] = TapedTensor(operation, index, tensor.requires_grad)
    return output


def _results(framework: Framework, output: Any, args: Any) -> list[Any]:
    return framework.tensors_in(args[:1] if output is None else output)  # `x[i] = y` changes x


def _leading_to(loss: TapedTensor, *, by_gradients: bool = False) -> list[Operation]:
    found, waiting = {}, [loss]
    while waiting:
        origin = waiting.pop()
        if origin.operation.number not in found and (origin.has_gradient or not by_gradients):
            found[origin.operation.number] = origin.operation
            waiting += (leaf for leaf in leaves_of(origin.operation.arguments) if isinstance(leaf, TapedTensor))
    return [found[number] for number in sorted(found)]


class Tape:
    def __init__(self, framework: Framework, loss: Any, since: int) -> None:
        """`since` is the number of the last operation before the previous backward pass."""
        self._framework, self._loss = framework, origins[loss]
        self._operations, self.last = _leading_to(self._loss), self._loss.operation.number
        differentiated = _leading_to(self._loss, by_gradients=True)
        modules = [each for each in self._operations if isinstance(each.function, torch.nn.Module)]
        self.is_repeat = all(each.number <= since for each in modules if any(True for _ in each.function.parameters()))
        # Backward passes are of one kind if they go through the same models and loss functions.
        self.kind: frozenset[Any] = frozenset(
            (type(each.function), id(next(each.function.parameters(), None)), each in differentiated)
            if each in modules
            else each.name
            for each in self._operations
            if (each.number > since or each in differentiated) and (each in modules or family_of(each.name) == "loss")
        )
        outside = framework.tensors_in([each.arguments for each in dict.fromkeys(modules + self._operations)])
        loose = [tensor for tensor in outside if isinstance(tensor, torch.nn.Parameter)]
        held = (weight for each in modules if each in differentiated for weight in each.function.parameters())
        trained = list({id(weight): weight for weight in (*held, *loose) if weight.requires_grad}.values())
        # A loss that a module keeps in an attribute, for one, belongs to the script's own pass.
        self._stale = [tensor for tensor in outside if tensor.grad_fn is not None]
        batch = batch_among([tensor for tensor in outside if not tensor.requires_grad])
        for each in (each for each in differentiated if each.name in DIVISIONS):
            args, kwargs = each.arguments  # A count of tokens is a number of the step, and the batch's size is none.
            if type(args[-1]) is int and args[-1] not in _changed_sizes(batch, batch):
                each.arguments = (*args[:-1], float(args[-1])), kwargs
        scale = _loss_scale(self._operations[-1])
        leaves = leaves_of([each.arguments for each in self._operations[: -1 if scale > 1 else None]])
        numbers = [float(leaf) for leaf in leaves if framework.is_number(leaf)]
        whole = [each.arguments[1].get("num_items_in_batch") for each in modules]  # an int in older Transformers
        whole += (each for each in outside if not each.ndim and not each.is_floating_point())
        counts = [float(each) for each in whole if isinstance(each, (int, torch.Tensor)) and each > 1]
        keywords = {id(value): name for each in self._operations for name, value in each.arguments[1].items()}
        names = [keywords.get(id(tensor), "") for tensor in batch]
        self.step = Step(batch, names, self._forward, numbers, trained, None, loose, counts, scale, not self._stale)

    def _forward(self, batch: Sequence[Any]) -> Any:
        given = dict(zip(map(id, self.step.batch), batch))
        given.update((id(tensor), tensor.detach()) for tensor in self._stale)
        sizes = _changed_sizes(self.step.batch, batch)
        results: dict[int, list[Any]] = {}
        numbers = iter(self.step.numbers)

        def filled(leaf: Any) -> Any:
            if isinstance(leaf, TapedTensor):
                return results[leaf.operation.number][leaf.index]
            if self._framework.is_number(leaf):
                return self._framework.number_like(next(numbers, float(leaf)), leaf)
            return given.get(id(leaf), leaf)

        for operation in self._operations:
            args, kwargs = map_leaves(filled, operation.arguments)
            if operation.name in TAKE_SIZES:
                args = map_leaves(lambda leaf: sizes.get(leaf, leaf) if isinstance(leaf, int) else leaf, args)
            at_line = replaced(vars(self._framework), "taped_line", operation.line)
            with at_line, torch.set_grad_enabled(torch.is_grad_enabled() and operation.has_gradients):
                results[operation.number] = _results(self._framework, operation.function(*args, **kwargs), args)
        return filled(self._loss)


def _loss_scale(last: Operation) -> float:
    """A scaler's last act is to multiply by a large power of two."""
    factors = [each for each in last.arguments[0] if isinstance(each, (int, float, torch.Tensor))]
    if last.name not in ("mul", "__mul__", "__rmul__") or len(factors) != 1:
        return 1.0
    factor = float(torch.as_tensor(factors[0]).max())
    return factor if factor >= 128 and math.log2(factor).is_integer() else 1.0


def _changed_sizes(old: Sequence[Any], new: Sequence[Any]) -> dict[int, int]:
    """The script read these from its own batch, as in `logits.view(B * T, -1)` or `loss / len(x)`."""
    sizes: dict[int, int] = {}
    for before, after in zip(old, new):
        sizes.update((before.shape[:axes].numel(), after.shape[:axes].numel()) for axes in (2, 1))
    return sizes
