"""Samples each tensor that a source line or one of MindSpore's own layers makes, and later its gradient."""

from __future__ import annotations

import ast
import linecache
import sysconfig
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Callable, Iterable

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.common.dtype import bfloat16, float16, float32

from autotune_kit._apply.mindspore.cells import unwrapped
from autotune_kit._apply.mindspore.edit import dotted_name
from autotune_kit._apply.mindspore.fp32 import begin_fp32, end_fp32
from autotune_kit._nested import leaves_of
from autotune_kit._probe.blame import HALVES, Half
from autotune_kit._probe.sites import CallSite, Sites

SAMPLE_SIZE = 2048
MINDSPORE_FOLDER = str(Path(ms.__file__).parent)
O1_FOLDER = "rewritten_network"  # At O1 MindSpore runs its own copies of the cells, whose lines the user cannot change.
_UNTRACED = (MINDSPORE_FOLDER, str(Path(__file__).parents[2]), str(Path(np.__file__).parent), "<")


@dataclass(eq=False)
class TracedTensor:
    """A tensor of one pass. Its `key` finds the same tensor in another pass."""

    key: Any
    site: CallSite
    inputs: list[TracedTensor]
    sample: Any
    half: Half | None
    gradient: Any = None
    is_layer_input: bool = False

    def see_gradient(self, gradient: Any) -> None:
        self.gradient = None if gradient is None else sample_of(gradient)


@dataclass
class _TracedFrame:
    """A frame that is being traced, and the statement that it has reached."""

    cell: Any
    site: CallSite
    inputs: list[TracedTensor] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    leave: Callable[[], None] | None = None


def is_float(value: Any) -> bool:
    return isinstance(value, ms.Tensor) and value.dtype in (float16, bfloat16, float32) and value.size > 0


def _is_index(value: Any) -> bool:
    return isinstance(value, ms.Tensor) and value.dtype in (ms.int32, ms.int64) and value.size > 0


def half_of(dtype: Any) -> Half | None:
    return HALVES["fp16"] if dtype == float16 else HALVES["bf16"] if dtype == bfloat16 else None


def sample_of(tensor: Any) -> Any:
    """Returns some elements, then the least and the greatest, since one element out of range breaks a whole tensor."""
    if _is_index(tensor):
        return tensor.asnumpy().reshape(-1)[_places(tensor.size)]
    if ms.get_context("device_target") == "CPU" and tensor.dtype != bfloat16:
        flat = tensor.asnumpy().reshape(-1)  # This shares the memory, and costs less than any operator.
        return np.append(flat[_places(flat.size)], [flat.min(), flat.max()]).astype(np.float64)
    begin_fp32()
    return end_fp32(sample_on_device(tensor))


def sample_on_device(tensor: Any) -> Any:
    flat = ops.cast(ops.stop_gradient(tensor), float32).reshape(-1)
    nan = ops.where(ops.isnan(flat), flat, ops.zeros_like(flat)).sum()  # `max` alone may pass over a NaN.
    parts = [ops.gather(flat, ms.Tensor(_places(tensor.size)), 0), ops.stack([flat.min(), flat.max()]) + nan]
    return ops.concat(parts).asnumpy().astype(np.float64)


class LineTracer:
    """Give `on_call` to `sys.settrace`. `enter` gets each of the script's own cells, and its method's arguments."""

    def __init__(self, sites: Sites, outermost: CodeType, enter: Callable[[Any, Any], Any]) -> None:
        self.values: dict[Any, TracedTensor] = {}  # A tensor has a key for each time that it was named.
        self.made: dict[int, TracedTensor] = {}  # by the tensor's id, in the order of their making
        self.calls = [_TracedFrame(None, CallSite(None))]
        self._sites, self._outermost, self._enter = sites, outermost, enter
        self._tensors: list[Any] = []  # Their ids must not be used again.
        self._tables: dict[str, dict[int, list[str]]] = {}
        self._turns: Counter[Any] = Counter()

    def on_call(self, frame: FrameType, *_: Any) -> Any:
        code, caller = frame.f_code, self.calls[-1]
        is_own = _is_traced(code.co_filename)
        if not is_own and code.co_name != "construct":
            return None
        arguments = frame.f_locals  # Python copies changes back when we return, unless `f_locals` is read again.
        owner: Any = arguments.get("self") if "self" in code.co_varnames[:1] else None
        if not (is_own or isinstance(owner, nn.Cell)):
            return None
        cell = unwrapped(owner) if isinstance(owner, nn.Cell) else caller.cell
        given = self.see(caller, "argument", list(arguments.values()))
        call = _TracedFrame(cell, self._site(cell, frame), given)
        if is_own and isinstance(owner, nn.Cell):
            call.leave = self._enter(owner, arguments)
            self.see(call, "entry", list(arguments.values()))
        elif not is_own:
            frame.f_trace_lines, call.site.is_nested = False, True
            weights = list(owner.get_parameters(expand=False))
            for value in given if any(weight.ndim > 1 for weight in weights) else ():
                value.is_layer_input = True
            call.inputs += self.see(_TracedFrame(cell, call.site), "weight", weights)
        self.calls.append(call)
        return self._on_event

    def see(self, call: _TracedFrame, role: str, holders: Iterable[Any]) -> list[TracedTensor]:
        """A tensor that has not been seen yet was made by the statement that `call` is in."""
        seen = []
        for tensor in (leaf for holder in holders for leaf in leaves_of(holder) if is_float(leaf) or _is_index(leaf)):
            self._turns[call.site, role] += 1
            key = (call.site, role, self._turns[call.site, role])
            if id(tensor) not in self.made:
                value = TracedTensor(key, call.site, list(call.inputs), sample_of(tensor), half_of(tensor.dtype))
                self.made[id(tensor)] = value
                self._tensors.append(tensor)
                if value.inputs and not isinstance(tensor, ms.Parameter) and getattr(tensor, "_requires_grad", False):
                    tensor.register_hook(value.see_gradient)
            seen.append(self.values.setdefault(key, self.made[id(tensor)]))
        return seen

    def _on_event(self, frame: FrameType, event: str, result: Any) -> Any:
        call = self.calls[-1]
        names = self._names_at(frame) if event == "line" else None
        if event != "exception" and names is not call.names:
            self.see(call, "result", [_look_up(name, frame) for name in call.names])
        if event == "return":
            self.calls.pop()
            self.calls[-1].inputs += self.see(call, "return", [result])
            if call.leave:
                call.leave()
        elif names is not None and names is not call.names:
            call.site, call.names, call.inputs = self._site(call.cell, frame), names, []
            call.inputs = self.see(call, "operand", [_look_up(name, frame) for name in names if name[0] != "="])
        return self._on_event

    def _names_at(self, frame: FrameType) -> list[str]:
        path = frame.f_code.co_filename
        if path not in self._tables:
            self._tables[path] = _names_by_line("".join(linecache.getlines(path)))
        return self._tables[path].get(frame.f_lineno, [])

    def _site(self, cell: Any, frame: FrameType) -> CallSite:
        return self._sites.here(None, cell, frame, self._outermost)


@lru_cache(maxsize=None)
def _is_traced(path: str) -> bool:
    is_standard = path.startswith(sysconfig.get_paths()["stdlib"]) and "-packages/" not in path
    return not (is_standard or path.startswith(_UNTRACED) or Path(path).parent.name == O1_FOLDER)


@lru_cache(maxsize=256)
def _places(size: int) -> Any:
    """The golden ratio spreads them, since an even stride can fall on one channel every time."""
    if size <= SAMPLE_SIZE:
        return np.arange(size)
    return np.sort((np.arange(SAMPLE_SIZE) * 0.6180339887498949 % 1 * size).astype(np.int64))


@lru_cache(maxsize=None)
def _names_by_line(text: str) -> dict[int, list[str]]:
    """For each line, the dotted names in its statement. Those that the statement only binds begin with `=`."""
    table: dict[int, list[str]] = {}
    for statement in (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.stmt)):
        parts = [part for top in ast.iter_child_nodes(statement) if isinstance(top, ast.expr) for part in ast.walk(top)]
        names = table.setdefault(statement.lineno, [])
        for part in parts:
            table[getattr(part, "end_lineno", statement.lineno)] = names
            name = "=" * isinstance(getattr(part, "ctx", None), ast.Store) + dotted_name(part)
            is_updated = isinstance(statement, ast.AugAssign)
            if name.strip("=") and name not in names:
                names.append(name.strip("=") if is_updated else name)
    return table


def _look_up(name: str, frame: FrameType) -> Any:
    """Follows attributes only through cells, since another object's may be computed."""
    root, *attributes = name.lstrip("=").split(".")
    value = frame.f_locals.get(root, frame.f_globals.get(root))
    for attribute in attributes:
        value = getattr(value, attribute, None) if isinstance(value, nn.Cell) else None
    return value
