"""The amp level and the half type, which take the place of those that the script names."""

from __future__ import annotations

import sys
from inspect import signature
from types import ModuleType
from typing import Any, Callable

import mindspore as ms
from mindspore import nn, ops
from mindspore.common.dtype import bfloat16, float16, float32

from autotune_kit._apply.knobs import Knobs, RecipeError
from autotune_kit._apply.mindspore.cells import level_of
from autotune_kit._apply.mindspore.hooks import put
from autotune_kit._apply.patcher import Patcher

LEVELS = ("O0", "O1", "O2", "O3", "auto")
DTYPES = {"fp16": float16, "bf16": bfloat16}


def apply_precision(patcher: Patcher, knobs: Knobs) -> None:
    if knobs.amp_level not in (None, *LEVELS):
        raise RecipeError(f"amp_level must be one of {', '.join(LEVELS)}, not {knobs.amp_level!r}")
    dtype = float32 if knobs.amp_level == "O0" else DTYPES.get(knobs.amp_dtype or "")
    converted: list[str] = []

    def convert(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call, name, network, own = bound_call(original, args, kwargs)
        if not isinstance(network, nn.Cell):  # A function can be converted only at the level `auto`.
            level = "O0" if knobs.amp_level == "O0" else own
        elif level_of({"": network}) != "O0" or (own == "O0" and converted):  # as for `Model` after a conversion
            level = "O0" if converted else own
        else:
            level = knobs.amp_level or own
            converted.extend([level] if knobs.amp_level else [])
            patcher.note("level", level)
        call.arguments[name] = level
        if name == "level" and level != own:  # The level also picks the default loss scale, which is another knob.
            default = ms.amp.DynamicLossScaleManager() if own == "O2" else None
            call.arguments["kwargs"] = {"loss_scale_manager": default, **call.arguments.get("kwargs", {})}
        if name == "amp_level" and level == "O0":
            return network
        if name == "amp_level" and dtype is not None:
            call.arguments["dtype"] = dtype
        return original(*call.args, **call.kwargs)

    patch_converters(patcher, convert)
    if dtype is not None:
        _replace_half_types(patcher, dtype)


def patch_converters(patcher: Patcher, wrapper: Callable[..., Any]) -> None:
    """Patches the two functions in which a script names its level. `Model` calls the second."""
    for module in (ms, ms.amp, ms.train, ms.train.amp):
        for name in ("auto_mixed_precision", "build_train_network"):
            if hasattr(module, name):
                patcher.patch(module, name, wrapper)


def bound_call(converter: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, str, Any, str]:
    """Returns a converter's bound arguments, the name of its level's parameter, the network and the level."""
    call = signature(converter).bind(*args, **kwargs)
    name = "level" if "optimizer" in call.arguments else "amp_level"
    return call, name, call.arguments["network"], call.arguments.get(name, "O0")


def _replace_half_types(patcher: Patcher, dtype: Any) -> None:
    """No hook sees a cast in a graph, so the script's names for the half types get another meaning.

    MindSpore's own modules have imported the real names by now, and so still cast where a kernel needs it.
    """
    names, real = ModuleType("mindspore.common.replaced_dtype"), vars(sys.modules["mindspore.common.dtype"])
    vars(names).update({**real, **vars(names)})
    sys.modules[names.__name__] = names  # The graph compiler looks a module up by its name.
    for name in ("float16", "half", "bfloat16"):
        setattr(names, name, dtype)
        put(patcher, ms, name, dtype)
    put(patcher, ms, "dtype", names)
    put(patcher, ms.common, "dtype", names)

    def cast(tensor: Any) -> Any:
        return ops.cast(tensor, dtype)

    def to_float(original: Callable[..., Any], cell: Any, dst_type: Any) -> Any:
        return original(cell, dtype if dst_type in DTYPES.values() else dst_type)

    put(patcher, ms.Tensor, "half", cast)
    for module in [module for name, module in sys.modules.items() if name.endswith("parse.standard_method")]:
        put(patcher, module, "to_half", cast)  # which is `half` in a graph
    patcher.patch(nn.Cell, "to_float", to_float)
    patcher.patch(ms.train.amp._OutputTo16, "__init__", lambda original, cell, inner, *_: original(cell, inner, dtype))
