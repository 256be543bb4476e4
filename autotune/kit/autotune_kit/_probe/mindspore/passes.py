"""One traced forward and backward pass of a loss function, which leaves the training as it was."""

from __future__ import annotations

import copy
import os
import random
import re
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Callable, Container, Iterator, cast

import mindspore as ms
import numpy as np
from mindspore import amp, ops
from mindspore._c_expression import MixedPrecisionType
from mindspore.common.dtype import bfloat16, float16, float32

from autotune_kit._apply.mindspore.cells import Networks
from autotune_kit._apply.mindspore.cpu import DispatchMode, OnCpu, multiplies_in_fp16
from autotune_kit._apply.mindspore.fp32 import HALF_TYPES, as_fp32, eager_executor
from autotune_kit._apply.patcher import Patcher
from autotune_kit._nested import leaves_of, loss_in, map_leaves, replaced
from autotune_kit._probe.mindspore.tracer import (
    MINDSPORE_FOLDER,
    O1_FOLDER,
    LineTracer,
    TracedTensor,
    half_of,
    is_float,
    sample_of,
)
from autotune_kit._probe.sites import CallSite, Sites

_DTYPE_OF_TYPE = {MixedPrecisionType.FP16: float16, MixedPrecisionType.BF16: bfloat16}
_CPU_PRODUCTS = re.compile(r"(Batch)?MatMul(Ext)?|Dense|Conv[23]D(Transpose)?")  # Each has a kernel for the CPU.


class TracedPass:
    """What one pass has shown. `weights` are the values of the trained weights, by name."""

    def __init__(self, tracer: LineTracer, scale: float) -> None:
        self.tracer, self.scale = tracer, scale
        self.loss: list[TracedTensor] = []
        self.weights: dict[str, TracedTensor] = {}
        self.operators: dict[Any, TracedTensor] = {}
        self.half: Any = None  # the half type of the casts that the fp32 pass has left out

    @property
    def has_finite_loss(self) -> bool:
        return all(np.isfinite(value.sample).all() for value in self.loss)

    @property
    def has_finite_gradients(self) -> bool:
        return all(np.isfinite(value.gradient).all() for value in self.weights.values())


class PassRunner:
    """`loss(batch)` calls the networks. With `as_graph`, half cells round where a graph would."""

    def __init__(self, networks: Networks, loss: Callable[[Any], Any], as_graph: bool) -> None:
        self.networks, self.as_graph = networks, as_graph
        self.predicts = False  # whether the networks are tried in fp16, as at O2
        self.half_products = multiplies_in_fp16()
        self._loss, self._sites = loss, Sites([MINDSPORE_FOLDER, str(Path.cwd() / O1_FOLDER)])
        self.drawn: list[Any] = []  # by the random operators, in the first pass over a batch

    def run(self, batch: Any, scale: float, *, exact: bool, detailed: Container[CallSite] = ()) -> TracedPass:
        """At the `detailed` sites each operator's result is sampled too."""
        enter = _round_as_graph if self.as_graph and not exact else lambda *_: None
        tracer = LineTracer(self._sites, PassRunner._traced_loss.__code__, enter)
        seen, patcher = TracedPass(tracer, scale), Patcher()
        owned = {id(each): each for network in self.networks.values() for each in network.trainable_params()}
        weights = [weight for weight in owned.values() if is_float(weight)]
        with without_effects(self.networks), patcher.undo:
            patcher.patch(eager_executor, "run_op_async", partial(self._draw_alike, iter(list(self.drawn))))
            if exact:
                _remove_casts(patcher, seen)
                batch = map_leaves(partial(_unrounded, seen), batch)
                if self.half_products:
                    patcher.undo.enter_context(OnCpu(_CPU_PRODUCTS))
            elif self.predicts:
                self._predict(patcher.undo)
            loss = partial(self._traced_loss, seen, batch, detailed)
            gradients = ops.GradOperation(get_by_list=True)(lambda: loss(), ms.ParameterTuple(weights))()
            for weight, gradient in zip(weights, gradients):
                (value,) = tracer.see(tracer.calls[0], "weight", [weight])
                value.gradient, seen.weights[weight.name] = sample_of(gradient), value
            if self.half_products or ms.get_context("device_target") == "Ascend":
                amp.all_finite(gradients)  # This clears the chip's flag, which the next step would take for its own.
        return seen

    def _traced_loss(self, seen: TracedPass, batch: Any, detailed: Container[CallSite]) -> Any:
        seen.tracer.see(seen.tracer.calls[0], "batch", [batch])
        with ExitStack() as undo:
            if detailed:
                undo.enter_context(_OperatorRecorder(seen, detailed))
            undo.callback(sys.settrace, sys.gettrace())
            sys.settrace(seen.tracer.on_call)
            loss = loss_in(self._loss(batch))
        seen.loss = seen.tracer.see(seen.tracer.calls[0], "loss", [loss])
        return ops.cast(loss, float32) * seen.scale

    def _draw_alike(self, drawn: Iterator[Any], run: Callable[..., Any], *call: Any) -> Any:
        """The older random operators keep their state in their kernels, so no seed makes two passes agree."""
        operator, name, operands = call
        if name in ("Dropout", "Dropout2D", "Dropout3D"):
            return operands[0], ops.ones_like(operands[0])
        if "seed2" not in operator.attrs and "Seed1" not in operator.attrs:
            return run(*call)
        # Another seed gives it another kernel, so that the training's own keeps its state.
        own = copy.deepcopy(operator).add_prim_attr("seed2", len(self.drawn) + 7919)
        result, earlier = run(own, name, operands), next(drawn, None)
        if earlier is None:
            self.drawn.append(result)
            return result
        return ops.cast(earlier, result.dtype) if is_float(result) else earlier

    def _predict(self, undo: ExitStack) -> None:
        for network in (network for network in self.networks.values() if network.trainable_params()):
            for _, cell in network.cells_and_names():
                is_norm = isinstance(cell, tuple(amp.get_black_list()))
                kind = MixedPrecisionType.FP32 if is_norm else MixedPrecisionType.FP16
                undo.enter_context(replaced(vars(cell), "mixed_precision_type", cell.mixed_precision_type or kind))
            undo.enter_context(replaced(vars(network), "construct", partial(_giving_fp32, network.construct)))


@contextmanager
def without_effects(networks: Networks) -> Iterator[None]:
    """Runs code uncompiled, and then puts back the random state and the networks' running statistics."""
    patcher = Patcher()
    with patcher.undo as undo:
        _restore_precision_afterwards(patcher)
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.enter_context(replaced(cast("dict[str, Any]", os.environ), "MS_JIT", "0"))
        if ms.get_context("mode") != ms.PYNATIVE_MODE:
            undo.callback(ms.set_context, mode=ms.get_context("mode"))
            ms.set_context(mode=ms.PYNATIVE_MODE)
        seeding = vars(sys.modules["mindspore.common.seed"])  # Each new random operator takes its seed from here.
        undo.enter_context(replaced(seeding, "_KERNEL_SEED", dict(seeding["_KERNEL_SEED"])))
        undo.callback(ms.set_rng_state, ms.get_rng_state())
        for network in networks.values():
            for statistic in network.untrainable_params():
                undo.callback(ops.assign, statistic, statistic.value().copy())
        yield


def _unrounded(seen: TracedPass, value: Any) -> Any:
    """Noise stands in for what a half batch has lost, which is unknown. Small integers have lost nothing."""
    half = half_of(value.dtype) if is_float(value) else None
    if not half:
        return value
    seen.half, array = seen.half or value.dtype, as_fp32(value).asnumpy()
    step = np.ldexp(half.epsilon, np.frexp(array)[1] - 1)
    step[(array == np.round(array)) & (step < 1)] = 0
    return ms.Tensor(array + step * np.random.default_rng(0).uniform(-0.5, 0.5, array.shape), float32)


def _giving_fp32(construct: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return map_leaves(as_fp32, construct(*args, **kwargs))


def _restore_precision_afterwards(patcher: Patcher) -> None:
    """After an exception MindSpore would stay in the precision of the cell that raised it, for good."""
    depth = 0

    def count(original: Callable[..., None], kind: Any, is_push: bool = True) -> None:
        nonlocal depth
        depth += 1 if is_push else -1
        original(kind, is_push)

    def restore(failure: Any, *details: Any) -> None:
        for _ in range(depth):
            eager_executor.set_mixed_precision_type(MixedPrecisionType.NOTSET, False)
        if failure:
            eager_executor.clear_res()

    patcher.patch(eager_executor, "set_mixed_precision_type", count)
    patcher.undo.push(restore)


def _remove_casts(patcher: Patcher, seen: TracedPass) -> None:
    """Makes every operator widen its operands, and every cast to half do nothing."""

    def set_type(original: Callable[..., None], kind: Any, is_push: bool = True) -> None:
        seen.half = seen.half or _DTYPE_OF_TYPE.get(kind)
        original(MixedPrecisionType.FP32 if is_push else kind, is_push)

    def widened(operand: Any) -> Any:
        name = operand.__name__ if operand is np.float16 else operand
        dtype = getattr(ms, name, None) if isinstance(name, str) else name
        if not (isinstance(dtype, ms.Type) and dtype in HALF_TYPES):
            return operand
        seen.half = seen.half or (None if seen.tracer.calls[-1].site.is_nested else dtype)
        return float32

    def convert(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return original(*map(widened, args), **{name: widened(value) for name, value in kwargs.items()})

    patcher.patch(eager_executor, "set_mixed_precision_type", set_type)
    eager_executor.set_mixed_precision_type(MixedPrecisionType.FP32)
    patcher.patch(ops.Cast, "__call__", convert)
    for name in ("astype", "to", "type"):
        patcher.patch(ms.Tensor, name, convert)
    for name, dtype in (("half", float16), ("bfloat16", bfloat16)):
        patcher.patch(ms.Tensor, name, lambda _, tensor, dtype=dtype: tensor.astype(dtype))


def _round_as_graph(cell: Any, arguments: dict[str, Any]) -> Callable[[], None] | None:
    """In a graph a half cell's method casts its arguments and the cell's tensors, and type promotion does the rest."""
    dtype = _DTYPE_OF_TYPE.get(cell.mixed_precision_type)
    if dtype is None:
        return None

    def rounded(value: Any) -> Any:
        return ops.cast(value, dtype) if is_float(value) and value.dtype != dtype else value

    undo = ExitStack()
    for name, value in list(arguments.items()):
        arguments[name] = map_leaves(rounded, value)
    for name, value in {**cell._params, **vars(cell)}.items():
        if is_float(value) and value.dtype != dtype:
            undo.enter_context(replaced(vars(cell), name, rounded(value)))
    eager_executor.set_mixed_precision_type(MixedPrecisionType.NOTSET)
    undo.callback(eager_executor.set_mixed_precision_type, MixedPrecisionType.NOTSET, False)
    return undo.close


class _OperatorRecorder(DispatchMode):
    def __init__(self, seen: TracedPass, detailed: Container[CallSite]) -> None:
        self._seen, self._detailed = seen, detailed

    def __ms_dispatch__(self, operator: Any, args: Any, kwargs: Any = None) -> Any:
        result, site, known = operator(*args), self._seen.tracer.calls[-1].site, self._seen.operators
        tensor = next(filter(is_float, leaves_of(result)), None)
        if site in self._detailed and tensor is not None and operator.name != "Cast":
            key = (site, operator.name, sum(key[:2] == (site, operator.name) for key in known))
            known[key] = TracedTensor(key, site, [], sample_of(tensor), half_of(tensor.dtype))
        return result
