"""Both chips in MindSpore, as a dispatch mode on the CPU. A graph would hide its operators, so none is compiled."""

from __future__ import annotations

import atexit
import re
import traceback
from types import SimpleNamespace
from typing import Any, Callable

import mindspore as ms
import numpy as np
from mindspore import nn
from mindspore._c_expression import MixedPrecisionType

from autotune_kit import _events
from autotune_kit._apply.mindspore.cpu import (
    HAS_DISPATCH,
    MOVES,
    NO_DISPATCH,
    DispatchMode,
    is_legacy_call,
    run_uncompiled,
)
from autotune_kit._apply.mindspore.fp32 import eager_executor
from autotune_kit._apply.mindspore.hooks import put
from autotune_kit._apply.patcher import Patcher
from autotune_kit._emulate import FIRST_GENERATION, SECOND_GENERATION

CONVOLUTIONS = re.compile(r"Conv(\dD|olution)\w*")
PRODUCTS = re.compile(rf"{CONVOLUTIONS.pattern}|\w*MatMul\w*|Dense|(B?[aA]dd)?[bB]?[mM][mv]|Dot|Einsum\w*|LSTM")
Rounding = Callable[[Any], Any]  # of an array


def install(patcher: Patcher, name: str) -> None:
    if not HAS_DISPATCH:
        raise RuntimeError(f"{name} cannot be emulated, as {NO_DISPATCH}. Use a later release.")
    chip = EmulatedChip(name, GraphCasts(patcher, run_uncompiled(patcher)))
    patcher.undo.enter_context(chip)
    atexit.register(patcher.undo.close)  # MindSpore must not hold the mode once Python has gone.
    put(patcher, ms, "emulated_chip", chip)
    # `Model` refuses a dynamic scale on a CPU, and asks for nothing else but the device.
    put(patcher, ms.train.amp, "context", SimpleNamespace(get_context=lambda _: "Ascend"))
    patcher.patch(ms.amp, "_all_finite", lambda _, tensors, *__: ms.Tensor(not chip.check_overflow(tensors)))
    patcher.patch(nn.TrainOneStepWithLossScaleCell, "start_overflow_check", chip.start_overflow_check)
    patcher.patch(nn.TrainOneStepWithLossScaleCell, "get_overflow_status", chip.overflow_status)


class GraphCasts:
    """In a half-precision cell, a graph keeps a cast to fp32, whereas PyNative mode undoes it at the next operator."""

    def __init__(self, patcher: Patcher, modes: list[int]) -> None:
        self._modes, self._set_type = modes, eager_executor.set_mixed_precision_type
        self._types = [MixedPrecisionType.NOTSET]  # of the cells that are being called
        patcher.patch(eager_executor, "set_mixed_precision_type", self._follow)

    def _follow(self, set_type: Any, kind: Any, is_push: bool = True) -> None:
        self._types = [*self._types, kind] if is_push else self._types[:-1]
        set_type(kind, is_push)

    def see_cast(self, dtype: Any) -> None:
        """Where a graph would run, this suspends the cell's own casts from a cast to fp32 until one back to half."""
        if self._types[-1] == MixedPrecisionType.FP16 and dtype in (ms.float16, ms.float32):
            callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
            if self._modes[-1] == ms.GRAPH_MODE or "staging_specialize" in callers:  # which is `jit`'s wrapper
                self._set_type(MixedPrecisionType.NOTSET, False)
                self._set_type(MixedPrecisionType.NOTSET if dtype == ms.float32 else MixedPrecisionType.FP16)


class EmulatedChip(DispatchMode):
    def __init__(self, name: str, casts: GraphCasts) -> None:
        self.name, self.saturates, self._casts = name, name == FIRST_GENERATION, casts
        self.allow_hf32 = True
        self.has_overflowed = self._is_announced = False

    def __ms_dispatch__(self, operator: Any, args: Any, kwargs: Any = None) -> Any:
        if not self._is_announced and eager_executor._executor.get_current_autodiff_engine_id() != -1:
            if ms.get_context("device_target") != "CPU":
                raise RuntimeError(f"In MindSpore, {self.name} is emulated only on a CPU. Have the script choose it.")
            self._is_announced = True
            _events.announce({"emulated": self.name})
        if MOVES.search(operator.name):
            return operator(*args)
        is_cast, operands = operator.name == "Cast", args[2] if is_legacy_call(args) else args
        if self.saturates and not is_cast and any(_has_dtype(each, ms.bfloat16) for each in operands):
            raise RuntimeError(
                f"{operator.name} was given bfloat16, which the emulated {self.name} does not have. "
                f"Train in float16 or float32, or emulate {SECOND_GENERATION}."
            )
        if self.saturates and PRODUCTS.fullmatch(operator.name):
            return _product(operator, args, self._in_fp16, self._in_fp16)
        if not self.saturates and self.allow_hf32 and CONVOLUTIONS.fullmatch(operator.name):
            return _product(operator, args, _in_hf32, np.copy)
        result = operator(*args)
        if is_cast:
            self._casts.see_cast(result.dtype)
        first = result[0] if isinstance(result, tuple) and result else result  # The others may be a kernel's workspace.
        if self.saturates and _has_dtype(first, ms.float16, ms.float32):
            self._saturate(first.asnumpy())  # On a CPU the array shares the tensor's memory.
        return result

    def check_overflow(self, tensors: Any) -> bool:
        """Reads the overflow flag and clears it. An operator that we do not see may have left an infinity instead."""
        was_set, self.has_overflowed = self.has_overflowed, False
        return was_set or not all(np.isfinite(tensor.float().asnumpy()).all() for tensor in tensors)

    def start_overflow_check(self, _: Any, cell: Any, loss: Any, value: Any) -> Any:
        self.has_overflowed = False
        return False, value

    def overflow_status(self, _: Any, cell: Any, status: Any, gradients: Any) -> Any:
        flag = ms.Tensor([self.check_overflow(gradients)], ms.float32)
        return (cell.allreduce(flag) if cell.is_distributed else flag).reshape(()) > 0

    def _in_fp16(self, array: Any) -> Any:
        """Returns the values that fp16 can hold, in the array's own type."""
        with np.errstate(over="ignore"):
            return self._saturate(array.astype(np.float16)).astype(array.dtype)

    def _saturate(self, array: Any) -> Any:
        """An infinity becomes the type's largest value, and NaN becomes 0."""
        if not np.isfinite(array).all():
            self.has_overflowed = True
            np.nan_to_num(array, copy=False)
        return array


def _in_hf32(array: Any) -> Any:
    """Rounds fp32 to 11 stored bits of mantissa, with ties to even."""
    mantissa, exponent = np.frexp(array)
    return np.ldexp(np.round(mantissa * 2**12), exponent - 12)


def _product(operator: Any, args: Any, of_operand: Rounding, of_result: Rounding) -> Any:
    """The mode does not see a legacy operator's backward pass, so that pass is rounded where it begins and ends."""
    if not is_legacy_call(args):
        return _rounded(operator(*(_rounded(each, of_operand) for each in args)), of_result)
    is_on_cpu = args[0].attrs.get("primitive_target") == "CPU"  # That moves only the forward pass.
    before, after = (np.copy, np.copy) if is_on_cpu else (of_operand, of_result)
    result = operator(*args[:2], tuple(_rounded(each, before, of_result) for each in args[2]))
    if isinstance(result, tuple):
        return (_rounded(result[0], after, of_operand), *result[1:])
    return _rounded(result, after, of_operand)


def _rounded(value: Any, forward: Rounding, backward: Rounding | None = None) -> Any:
    if not _has_dtype(value, ms.float16, ms.float32):
        return value
    return _BothPasses.apply(value, forward, backward) if backward else ms.Tensor(forward(value.asnumpy()), value.dtype)


class _BothPasses(ms._Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, tensor: Any, forward: Rounding, backward: Rounding) -> Any:
        context.rounding = backward
        return _rounded(tensor, forward)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return _rounded(gradient, context.rounding), None, None


def _has_dtype(value: Any, *dtypes: Any) -> bool:
    return isinstance(value, ms.Tensor) and value.dtype in dtypes
