"""One call of an operator, done again on copies: on its device, or on the CPU for reference."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from functools import partial
from itertools import chain, repeat
from typing import Any, Callable

import torch
from torch.utils._python_dispatch import _disable_current_modes

from autotune_kit._apply.torch.fp32 import map_operands, tensors_among
from autotune_kit._probe.blame import HALVES
from autotune_kit._probe.torch.equivalents import gradients, own_autograd
from autotune_kit._probe.torch.operators import OperatorCall, product_type
from autotune_kit._probe.torch.shadows import strided_copy, widened

SAMPLED_ELEMENTS = 2**20  # Of more, only some are compared, and the CPU computes only some rows where it can.
# With these arguments a result depends on the operands alone, and has arrived when the call returns.
_SETTLED: dict[str, Any] = {"dropout_p": 0.0, "dropout": 0.0, "keep_prob": 1.0, "sorted": True, "non_blocking": False}
_SETTLED["dropout_state"] = None
_RIGHT_FACTORS = ("mat2", "batch2", "other", "weight", "bias")
_MASKS = ("attn_bias", "attn_mask", "pse")


class NoDerivativeError(Exception):
    """Autograd tracks the operator, and has no derivative for it."""


class Rerun:
    """Its results are the written operands, then the new tensors, then the gradients of the first new tensor."""

    def __init__(self, call: OperatorCall) -> None:
        self.call, self.operator = call, call.operator
        self.given = {name: _SETTLED.get(name, value) for name, value in call.given.items()}
        if self.operator.is_paired and self.operator.written:
            self.given = _some_items(self.given)
        self.tensors = list({id(x): x for x in tensors_among(self.given)}.values())
        self.written = tensors_among([self.given.get(name) for name in dict.fromkeys(self.operator.written)])
        self.device = next((x.device for x in self.tensors if not x.is_cpu), self.tensors[0].device)
        self.has_half_products = self.operator.holds_products and product_type(self.device) is HALVES["fp16"]
        # Within a derivative that is written in Python, grad mode is off although the operator is tracked.
        may_be_tracked = call.is_tracked or (self.operator.is_foreign and not torch.is_inference_mode_enabled())
        operands = tensors_among([value for name, value in self.given.items() if name not in _MASKS])
        is_differentiated = may_be_tracked and self.operator.has_own_backward
        self.leaves = list({id(x): x for x in operands if x.requires_grad and is_differentiated}.values())
        self.cotangent: Any = None
        factors = [self.given.get(name) for name in _RIGHT_FACTORS if self.operator.is_product]
        self._whole = {id(x) for x in tensors_among(factors)}  # Each row of a product needs all of its right factor.
        self._axis, self._row_count, self._rows = self._choose_rows()

    def on_device(self, in_fp32: bool = False) -> list[Any]:
        def convert(x: Any) -> Any:
            may_change = self.operator.is_unknown or any(x is each for each in self.written)
            x = strided_copy(x) if may_change else x
            return widened(x) if in_fp32 else x

        run = partial(self.call.invoke, self.operator.func)
        results = self._results(run, convert, torch.float32 if in_fp32 else None)
        sources = [None] * (len(self.written) + 1) + self.leaves  # A gradient has the rows of its operand.
        return [thinned(self.sampled(x, source)) for x, source in zip(results, chain(sources, repeat(None)))]

    def on_host(self, dtype: Any, change: Callable[[Any, Any], Any] = lambda _, copy: copy) -> list[Any]:
        """With no `dtype`, the operands keep their own types. `change` is given each float operand and its copy."""

        def convert(x: Any) -> Any:
            copy = self.sampled(x, x).cpu()
            if not (dtype and x.is_floating_point()):
                return copy.clone()
            if self.has_half_products:
                copy = copy.float().clamp(-65504, 65504).half()
            if x is self.given.get("attn_bias"):  # Kernels differ on a row that is wholly hidden, so it is left out.
                copy = copy.masked_fill(copy < -6e4, -torch.inf)
            return change(x, copy.to(torch.float64 if x.dtype == torch.float64 else dtype, copy=True))

        with _disable_current_modes():
            return list(map(thinned, self._results(self.call.on_cpu, convert, dtype, device=torch.device("cpu"))))

    def sampled(self, x: Any, operand: Any = None) -> Any:
        """Returns the rows that are compared. `x` is a result, or it belongs to `operand`."""
        has_rows = x.ndim >= -self._axis and x.shape[self._axis] == self._row_count and id(operand) not in self._whole
        return x.index_select(self._axis, self._rows.to(x.device)) if has_rows else x

    def _choose_rows(self) -> tuple[int, int, Any]:
        """The first and the last row are among them, since a kernel's tiles most often go wrong at an edge."""
        operands = tensors_among(self.given)
        cut = [x for x in operands if id(x) not in self._whole]
        largest, dimensions = max(x.numel() for x in operands), max(x.ndim for x in operands)
        is_softmax = "softmax" in self.operator.name and dimensions > 1
        is_row_wise = self.operator.is_row_wise or (is_softmax and self.given.get("dim") in (-1, dimensions - 1))
        is_regular = len(cut) + len(self._whole) == len(operands)  # A matrix is not multiplied by itself.
        is_regular &= all(x.ndim > 1 for x in operands if id(x) in self._whole and x is not self.given.get("bias"))
        axis = -dimensions if self.operator.name == "convolution" else -min(2, dimensions)  # Its rows are the batch.
        count = max((x.shape[axis] for x in cut if x.ndim >= -axis > 0), default=0)
        if largest <= SAMPLED_ELEMENTS or count <= 2 or not (is_row_wise and is_regular):
            return -1, -1, None
        kept = torch.linspace(0, count - 1, max(2, count * SAMPLED_ELEMENTS // largest), dtype=torch.float64)
        return axis, count, kept.round().long()

    def _results(self, run: Callable[..., Any], convert: Callable[[Any], Any], dtype: Any, **options: Any) -> list[Any]:
        def replaced(value: Any) -> Any:
            is_float_type = isinstance(value, torch.dtype) and value.is_floating_point and value != torch.float64
            return dtype if dtype and is_float_type else copies.get(id(value), value)

        copies = {id(x): convert(x).detach() if self.leaves else convert(x) for x in self.tensors}
        options.update({"half_to_float": False} if dtype else {})
        given = {name: options.get(name, map_operands(replaced, value)) for name, value in self.given.items()}
        written = [copies[id(x)] for x in self.written]
        with own_autograd() if self.leaves else nullcontext():
            leaves = [copies[id(x)].requires_grad_() for x in self.leaves]
            result = run(given)
            if "output_mask" in given:
                result = [x for x, is_wanted in zip(result, given["output_mask"]) if is_wanted]
            new = [x for x in tensors_among(result) if not any(x is each for each in written)]
            if self.operator.has_ties:
                new = [x if x.is_floating_point() or x is not new[-1] else _picked(given, x) for x in new]
            elif self.operator.has_own_backward:  # Its further results serve that pass, and differ between devices.
                new = new[:1]
            found = self._gradients(new[0], leaves) if leaves and new and new[0].is_floating_point() else []
            return [x.detach() for x in (*written, *new, *found)]

    def _gradients(self, output: Any, leaves: list[Any]) -> list[Any]:
        if output.grad_fn is None or "NotImplemented" in output.grad_fn.name():
            is_meant = output.grad_fn is None and not self.operator.equivalent
            if self.call.is_tracked and self.operator.is_foreign and not is_meant:
                raise NoDerivativeError
            return []
        if self.cotangent is None:  # Every type holds these values. Ties at zero and hidden rows get no gradient.
            values = torch.randint(16, output.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
            self.cotangent = (values - 7.5) / 8 * (output.detach().abs() > 0).cpu()
        cotangent = self.cotangent.to(output)
        if cotangent.numel() < output.numel():  # The rows that the CPU leaves out get no gradient.
            cotangent = torch.zeros_like(output).index_copy_(self._axis, self._rows.to(output.device), cotangent)
        cotangent = torch.empty_like(output).copy_(cotangent.reshape(output.shape))
        with suppress(*(() if self.call.is_tracked else (RuntimeError,))):  # Its caller may have the derivative.
            return gradients(output, leaves, cotangent)
        return []


def thinned(x: Any) -> Any:
    """Returns a copy on the host, of evenly spaced elements if there are many."""
    if x.numel() > SAMPLED_ELEMENTS and x.layout is torch.strided:
        x = x.take(torch.linspace(0, x.numel() - 1, SAMPLED_ELEMENTS, dtype=torch.float64).round().long().to(x.device))
    return x.cpu()


def _some_items(given: dict[str, Any]) -> dict[str, Any]:
    """An operator on lists may be given every weight. This keeps one item of each shape, the smallest first."""
    items, total, kept = next(iter(given.values())), 0, []
    for index in sorted({x.shape: index for index, x in enumerate(items)}.values(), key=lambda i: items[i].numel()):
        kept += [index] * (total < SAMPLED_ELEMENTS)
        total += items[index].numel()
    lists = {name: value for name, value in given.items() if isinstance(value, (list, tuple)) and value}
    return {**given, **{name: [value[index] for index in kept] for name, value in lists.items()}}


def _picked(given: dict[str, Any], indices: Any) -> Any:
    """The values at the indices, which are the same whichever of several equal ones a kernel has picked."""
    x, axis = given["self"].cpu(), given.get("dim", -1 if indices.ndim == given["self"].ndim > 0 else None)
    x, axis, indices = (x.flatten(), 0, indices.flatten()) if axis is None or not x.ndim else (x, axis, indices)
    indices = indices if indices.ndim == x.ndim else indices.unsqueeze(axis)
    return x.gather(axis, indices.cpu().long().clamp(0, x.shape[axis] - 1))
