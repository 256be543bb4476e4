"""Computes statements in fp32 inside half-precision MindSpore code, in graph and in PyNative mode."""

from __future__ import annotations

import sys
from typing import Any, Callable

import mindspore as ms
import numpy as np
from mindspore import ops
from mindspore._c_expression import MixedPrecisionType
from mindspore.common.dtype import bfloat16, float16, float32
from mindspore.train.amp import AmpLevel, create_amp_strategy

eager_executor = sys.modules[ms.jit_class.__module__]._pynative_executor  # Its module has moved between releases.
HALF_TYPES = (float16, bfloat16)
_CAST_METHODS = {"half": float16, "bfloat16": bfloat16, "float": float32}

is_compiling = ops.constexpr(lambda: True, name="is_compiling")
# The compiler evaluates the function above, and Python calls this one.
type(is_compiling).__call__ = lambda _: False  # type: ignore[misc]


def begin_fp32(*operands: Any) -> Any:
    """Stops the casts that PyNative mode puts before each operator of a half cell. Returns the operands' half type."""
    if not is_compiling():
        eager_executor.set_mixed_precision_type(MixedPrecisionType.FP32)
    return half_type_of(*operands)


def end_fp32(results: Any = None, dtype: Any = None) -> Any:
    """Ends what `begin_fp32` began, and returns the results in the type that it gave."""
    if not is_compiling():
        eager_executor.set_mixed_precision_type(MixedPrecisionType.NOTSET, False)
    return as_half(results, dtype)


def in_fp32(__function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a layer or an operator, which the level `auto` then leaves alone, with operands and a result in fp32."""
    return as_fp32(__function(*[as_fp32(each) for each in args], **kwargs))


in_fp32.amp_strategy = create_amp_strategy(AmpLevel.AmpO0, float16, [], [])  # type: ignore[attr-defined]


def as_fp32(value: Any) -> Any:
    """Gives fp32 for a half tensor or a half dtype, and leaves any other value as it is."""
    if isinstance(value, ms.Tensor):
        # A graph rounds a half cell's fp32 weights as they are used, unless they pass through this cast.
        is_cast = value.dtype in HALF_TYPES or (is_compiling() and value.dtype == float32)
        return ops.functional.mixed_precision_cast(float32, value) if is_cast else value
    if isinstance(value, (tuple, list)):
        return _map_tensors(as_fp32, value) if half_type_of(value) is not None else value
    if isinstance(value, ms.Type):
        return float32 if value in HALF_TYPES else value
    return np.float32 if value is np.float16 else value


def half_type_of(*operands: Any) -> Any:
    """Returns the half dtype that an expression of these operands would have, or None if it would have fp32.

    The last dtype that is named decides, also by the name of a method that casts.
    Without one, a single fp32 tensor promotes all the others.
    """
    named = half = None
    has_tensor = is_promoted = False
    for operand in operands:
        for item in operand if isinstance(operand, (tuple, list)) else (operand,):
            if isinstance(item, str):
                named = _CAST_METHODS.get(item, named)
            elif isinstance(item, ms.Type):
                named = item if item in HALF_TYPES or item == float32 else named
            elif isinstance(item, ms.Tensor) and item.dtype in HALF_TYPES:
                half, has_tensor = item.dtype, True
            elif isinstance(item, ms.Tensor) and item.dtype == float32 and not isinstance(item, ms.Parameter):
                has_tensor, is_promoted = True, is_promoted or item.ndim > 0
    if named is not None and has_tensor:
        return named if named in HALF_TYPES else None
    return None if is_promoted else half


def as_half(value: Any, dtype: Any) -> Any:
    """Hands an fp32 result back to half-precision code, where a matrix product would refuse mixed operands.

    A scalar, such as a loss, meets no such operator, and so it stays in fp32.
    """
    if dtype is None:
        return value
    if isinstance(value, (tuple, list)):
        return _map_tensors(lambda item: as_half(item, dtype), value)
    is_wide = isinstance(value, ms.Tensor) and value.dtype == float32 and value.ndim > 0
    return ops.cast(value, dtype) if is_wide and not isinstance(value, ms.Parameter) else value


def _map_tensors(change: Callable[[Any], Any], values: Any) -> Any:
    items = [change(value) for value in values]
    if isinstance(values, list):
        return items
    return type(values)(*items) if not is_compiling() and hasattr(values, "_fields") else tuple(items)
