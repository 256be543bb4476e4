"""Sends operators to the CPU's kernels, for `cpu_ops` and for the probe. It needs MindSpore's dispatch mode."""

from __future__ import annotations

import os
import re
import sys
from contextlib import ExitStack
from typing import Any

import mindspore as ms
from mindspore import nn, ops

from autotune_kit._apply.mindspore.fp32 import eager_executor
from autotune_kit._apply.patcher import Patcher

HAS_DISPATCH = hasattr(ms, "MsDispatchMode")  # Without it, a mode does nothing.
NO_DISPATCH = f"MindSpore {ms.__version__} has no MsDispatchMode"
# These operators only move or choose values. CTC is listed too, as it keeps infinities for its own use.
MOVES = re.compile(
    r"Empty|Full|Fill|Copy|Clone|Contiguous|Identity|Assign$|Concat|Stack|Select|Index|Gather|Scatter|Pad|Slice|Split"
    r"|View|Reshape|^Transpose|Squeeze|ExpandDims|Broadcast|Tile|Tri[ul]|Repeat|Roll|Sort|Top[kK]|CTC"
)
_ARITHMETIC = re.compile(rf"(?!Inplace|Rand|Ones|Zeros|.*({MOVES.pattern})).*")
_KERNELS = {name.replace("_", ""): each for name, each in vars(ms._c_expression).items() if name.startswith("pyboost_")}


class DispatchMode(getattr(ms, "MsDispatchMode", object)):  # type: ignore[misc]
    """MindSpore hands most operators to another thread, where a mode misses them, so this one stops that."""

    def __enter__(self) -> Any:
        self._undo = ExitStack()
        if HAS_DISPATCH:
            if not eager_executor.disable_frontend_and_bprop_pipeline():
                self._undo.callback(eager_executor.enable_frontend_and_bprop_pipeline)
            super().__enter__()
            self._undo.push(super().__exit__)
        return self

    def __exit__(self, *_: Any) -> None:
        self._undo.close()


class OnCpu(DispatchMode):
    """A tensor's device does not choose the kernel, so each operator is called through a primitive for the CPU."""

    def __init__(self, names: re.Pattern[str] = _ARITHMETIC) -> None:
        self._names = names

    def __ms_dispatch__(self, operator: Any, args: Any, kwargs: Any = None) -> Any:
        name = operator.name
        if not self._names.fullmatch(name):
            return operator(*args)
        if not is_legacy_call(args):
            kernel = _KERNELS.get(f"pyboost{name.lower()}")
            return kernel(ops.Primitive(name).set_device("CPU"), list(args)) if kernel else operator(*args)
        if args[0].attrs.keys() & {"primitive_target", "side_effect_mem"}:  # It is placed already, or writes a weight.
            return operator(*args)
        args[0].set_device("CPU")  # Other code may share the primitive, so this lasts for the one call.
        try:
            return operator(*args)
        finally:
            eager_executor.sync()
            args[0].del_prim_attr("primitive_target")


def is_legacy_call(args: Any) -> bool:
    """An older operator, such as Conv2D, is dispatched as its primitive, its name and its operands."""
    return bool(args) and isinstance(args[0], ops.Primitive)


def begin_on_cpu() -> Any:
    """An edited line reads `end_on_cpu(begin_on_cpu(), EXPRESSION)`."""
    return OnCpu().__enter__()


def end_on_cpu(mode: OnCpu, result: Any) -> Any:
    mode.__exit__()
    return result


def apply_cpu(patcher: Patcher, _: Any) -> None:
    if not HAS_DISPATCH:
        patcher.unsupported(["cpu_ops"], NO_DISPATCH)
    elif "emulated_chip" not in vars(ms):  # An emulated chip runs the script uncompiled already.
        run_uncompiled(patcher)


def run_uncompiled(patcher: Patcher) -> list[int]:
    """Keeps PyNative mode, as a dispatch mode sees nothing inside a graph. Returns the modes that the script sets."""
    setters, asked = ms.context._Context.setters, [ms.get_context("mode")]
    own_setter, own_jit = setters["mode"], os.environ.get("MS_JIT", "1")
    ms.set_context(mode=ms.PYNATIVE_MODE)
    setters["mode"], os.environ["MS_JIT"] = lambda _, mode: asked.append(mode), "0"
    patcher.undo.callback(setters.update, mode=own_setter)
    patcher.undo.callback(os.environ.update, MS_JIT=own_jit)
    patcher.patch(ms, "jit", lambda jit, function=None, **_: jit(function))  # Its other capture modes ignore MS_JIT.
    patcher.patch(nn.Cell, "compile_and_run", lambda _, *args, **named: nn.Cell.__call__(*args, **named), guarded=False)
    types = sys.modules["mindspore.common.dtype"]  # An uncompiled optimizer warns of this function for every weight.
    quiet = getattr(types, "_pytype_to_dtype", types.pytype_to_dtype)
    patcher.patch(types, "pytype_to_dtype", lambda _, kind: quiet(kind))
    return asked


def multiplies_in_fp16() -> bool:
    """A first-generation 910 does so whatever it is given, and one product of tiny numbers shows it."""
    return not ops.matmul(ops.full((16, 16), 2.0**-40, dtype=ms.float32), ops.ones((16, 16))).asnumpy().any()
