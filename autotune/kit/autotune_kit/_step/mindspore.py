"""MindSpore, made to run in PyNative mode and in fp32. Every kind of training loop takes its gradients in one place."""

from __future__ import annotations

import logging
import os
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Callable, Hashable, Iterable, Iterator, Sequence

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.experimental import optim

from autotune_kit._apply.patcher import Patcher
from autotune_kit._events import number
from autotune_kit._nested import map_leaves, replaced
from autotune_kit._step.framework import Framework, Function, StepListener, with_leaves
from autotune_kit._step.layers import DRAW, FUNCTION, family_of
from autotune_kit._step.optimizers import TRIAL_RATE, GroupedOptimizer, Optimizer, settings_in, until_decayed

FUNCTION_MODULES = ("mindspore.ops", "mindspore.ops.functional", "mindspore.mint", "mindspore.mint.nn.functional")
AMP_MODULES = ("mindspore.amp", "mindspore.train.amp")
OPTIMIZERS = (nn.Optimizer, optim.Optimizer)
PRODUCTS = ("linear", "conv")
OPERATORS = ("ReLU", "ReLU6", "GeLU", "Sigmoid", "Tanh", "Softmax", "LogSoftmax", "MaxPool", "AvgPool", "Dropout")


class MindSporeAdapter(Framework):
    name, module_type, tensor_type, weight_type = "mindspore", nn.Cell, ms.Tensor, ms.Parameter

    def __init__(self, patcher: Patcher, listener: StepListener) -> None:
        super().__init__(listener, str(Path(ms.__file__).parent))
        self._outputs: dict[int, Any] = {}  # the latest, by the id of a function that was differentiated
        self._results: dict[Hashable, tuple[Any, Any]] = {}  # of each gradient function, with the batch's shapes
        self._gradients: dict[int, Any] = {}
        self._length: int | None = None
        self._casts: dict[Any, Any] = {}  # the half type that the script asked for, by cell
        self._is_in_cell = self._is_training = False
        os.environ["MS_JIT"] = "0"
        patcher.undo.enter_context(replaced(ms.context._Context.setters, "mode", lambda *_: None))  # It is PyNative.
        patcher.patch(nn.Cell, "to_float", self._to_float)
        for name in ("set_grad", "recompute"):  # neither is needed, and both keep a pass for later
            patcher.patch(nn.Cell, name, lambda _, cell, *__, **___: cell)
        for module in map(sys.modules.get, AMP_MODULES):
            for name in ("auto_mixed_precision", "custom_mixed_precision", "_auto_mixed_precision_process"):
                if hasattr(module, name):
                    patcher.patch(module, name, self._mixed_precision)
        for module in (ms, ms.train.serialization):
            patcher.patch(module, "load_param_into_net", self._load)
        patcher.patch(ms.train.Model, "_train", self._train)
        patcher.patch(ms.dataset.engine.iterators.Iterator, "__next__", self._next_batch)
        patcher.patch(nn.Cell, "__call__", self._cell)
        patcher.patch(nn.Cell, "__init__", self._construct)
        for operation in (ops.GradOperation, ops.composite.base._Grad):
            patcher.patch(operation, "__call__", self._gradient_function)
        for module in filter(None, map(sys.modules.get, FUNCTION_MODULES)):
            for name in (each for each in dir(module) if FUNCTION.fullmatch(each) or DRAW.fullmatch(each)):
                patcher.patch(module, name, partial(self._function, name))
        for name in OPERATORS:
            patcher.patch(getattr(ops, name), "__call__", partial(self._function, name))

    def to_numpy(self, tensor: Any) -> Any:
        array = (tensor.astype(ms.float32) if tensor.dtype == ms.bfloat16 else tensor).asnumpy()
        return np.array(array, np.float32 if array.dtype.kind == "f" else array.dtype)

    def from_numpy(self, array: Any, like: Any) -> Any:
        return ms.Tensor(np.array(array, order="C"), like.dtype)

    def overwrite(self, tensor: Any, array: Any) -> None:
        if isinstance(tensor, ms.Parameter):
            tensor.set_data(self.from_numpy(array, tensor))
        else:
            tensor.data.copy_(self.from_numpy(array, tensor))

    def children(self, module: Any) -> dict[str, Any]:
        cells = vars(module).get("_cells", {})
        return {name: child for name, child in cells.items() if child is not None and child is not module}

    def own_state(self, module: Any) -> dict[str, Any]:
        state = {name: each for name, each in module._params.items() if isinstance(each, ms.Parameter)}
        return {name: each for name, each in state.items() if ops.is_floating_point(each)}

    def gradient_of(self, weight: Any) -> Any:
        return self._gradients[id(weight)]

    def products(self, a: Any, b: Any) -> list[Any]:
        if "emulated_chip" in vars(ms):
            vars(ms)["emulated_chip"].allow_hf32 = False
        convolved = ops.Conv2D(len(b), 1)(ms.Tensor(a[:, :, None, None]), ms.Tensor(b.T[:, :, None, None].copy()))
        return [ops.matmul(ms.Tensor(a), ms.Tensor(b)).asnumpy(), convolved.asnumpy()[:, :, 0, 0]]

    def own_types(self) -> dict[str, str]:
        half = next((dtype for dtype in self._casts.values() if dtype != ms.float32), ms.float32)
        return {"activations": str(half).lower(), "gradients": "float32"}

    def _to_float(self, to_float: Function, cell: Any, dst_type: Any) -> Any:
        self._casts.update((each, dst_type) for _, each in cell.cells_and_names())
        return to_float(cell, ms.float32)

    def _mixed_precision(self, _: Any, network: Any, *args: Any, **kwargs: Any) -> Any:
        """Notes only the dense and convolution layers, which every level but O0 runs in half precision."""
        if "O0" not in (*args, *kwargs.values()) and isinstance(network, nn.Cell):
            dtype = ms.bfloat16 if ms.bfloat16 in (*args, *kwargs.values()) else ms.float16
            cells = (cell for _, cell in network.cells_and_names() if family_of(type(cell).__name__) in PRODUCTS)
            self._casts.update(dict.fromkeys(cells, dtype))
        return network

    def _load(self, load: Function, net: Any, parameter_dict: Any, *args: Any, **kwargs: Any) -> Any:
        self.loaded.update(id(each) for each in net.get_parameters() if each.name in parameter_dict)
        return load(net, parameter_dict, *args, **kwargs)

    def _train(self, train: Function, model: Any, epochs: int, dataset: Any, **options: Any) -> Any:
        """In sink mode the batches never pass through Python."""
        sink_size = options.get("sink_size", -1) if options.get("dataset_sink_mode") else -1
        self._length = epochs * (sink_size if sink_size > 0 else dataset.get_dataset_size())
        return train(model, epochs, dataset, **{**options, "dataset_sink_mode": False})

    def _function(self, name: str, function: Function, *args: Any, **kwargs: Any) -> Any:
        if self.tracer and DRAW.fullmatch(name):
            return self.tracer.draw(function(*args, **kwargs), is_normal="randn" in name)
        return self.tracer.function(name, function, args, kwargs) if self.tracer else function(*args, **kwargs)

    def _cell(self, __call: Function, __cell: Any, *args: Any, **kwargs: Any) -> Any:
        cell, run = __cell, partial(__call, __cell)
        if self.tracer:
            if self.is_in_own_types and self._casts.get(cell, ms.float32) != ms.float32 and not self.children(cell):
                run = partial(self._in_half, cell, run)
            if isinstance(cell, nn.Dense) and cell.activation_flag:  # two layers, anywhere else
                with replaced(vars(cell), "activation_flag", False):
                    output = self.tracer.module(cell, run, args, kwargs)
                return cell.activation(output)
            return self.tracer.module(cell, run, args, kwargs)
        if self.listener.is_busy:
            return run(*args, **kwargs)
        if self.listener.has_begun and isinstance(cell, OPTIMIZERS):
            return self._update(cell, *args, *kwargs.values())
        if isinstance(cell, nn.TrainOneStepCell) and not self.listener.has_begun and "_loss_fn" in cell.network._cells:
            self._outputs[id(cell.network)] = ms.Tensor(0.0)  # It runs the batch once more, only for the log.
        if self._is_training and id(cell) in self._outputs:
            return self._outputs[id(cell)]
        if any(isinstance(each, OPTIMIZERS) for _, each in cell.cells_and_names()):
            with replaced(vars(self), "_is_training", True):
                return run(*args, **kwargs)
        if not (self._is_training or self._is_in_cell):
            run = partial(self._infer, cell, list(cell.get_parameters()), run)
        with replaced(vars(self), "_is_in_cell", True):
            return run(*args, **kwargs)

    def _in_half(self, cell: Any, run: Function, *args: Any, **kwargs: Any) -> Any:
        """Runs one layer on casts of its inputs and weights, and widens its result."""

        def cast(dtype: Any, leaf: Any) -> Any:
            return leaf.astype(dtype) if isinstance(leaf, ms.Tensor) and ops.is_floating_point(leaf) else leaf

        with ExitStack() as undo:
            for name, weight in self.own_state(cell).items():
                undo.enter_context(replaced(vars(cell), name, cast(self._casts[cell], weight)))
            output = run(*map_leaves(partial(cast, self._casts[cell]), args), **kwargs)
        return map_leaves(partial(cast, ms.float32), output)

    def _gradient_function(self, make: Function, operation: Any, fn: Any, weights: Any = None, *rest: Any) -> Any:
        plain = make(operation, fn, weights, *rest)
        if weights is None or operation.pynative_:  # an operation calls a copy of itself
            return plain
        trained = list(weights) if isinstance(weights, (tuple, list)) else [weights]
        key = id(getattr(fn, "__code__", fn)), *map(id, trained)

        def forward(*args: Any, **kwargs: Any) -> Any:
            self._outputs[id(fn)] = fn(*args, **kwargs)
            return self._outputs[id(fn)]

        def gradients(*args: Any, **kwargs: Any) -> Any:
            if self.listener.is_busy:
                return plain(*args, **kwargs)
            if hasattr(ms, "runtime"):  # Every call is read at once, and a queue would cost more than the call.
                ms.runtime.launch_blocking()
            named = dict(kwargs)
            sens = [named.pop("sens")] if "sens" in named and operation.sens_param else []
            given, sens = (args[:-1], [args[-1]]) if operation.sens_param and not sens else (args, sens)

            def differentiate(traced: Function, tensors: Sequence[Any]) -> dict[int, Any]:
                old, like = self.tensors_in(sens), self.tensors_in(self._outputs[id(fn)])
                filled = [self.from_numpy(np.resize(self.to_numpy(a), b.shape), b) for a, b in zip(old, like)]
                function = make(operation, lambda *batch: traced(batch), weights, *rest)
                result = function(*tensors, *with_leaves(sens, old, filled))
                self._results.setdefault(key, (result, [each.shape for each in tensors]))
                return dict(zip(map(id, trained), self._gradients_in(result, trained)))

            step = replace(self._step_of(forward, given, named), weights=trained, differentiate=differentiate)
            found = self.listener.backward(self, key, step)
            if found is None:
                return plain(*args, **kwargs)
            result, shapes = self._results[key]
            result = with_leaves(result, self._gradients_in(result, trained), list(found.values()))
            if getattr(operation, "get_value", False) and operation.has_aux and shapes != [x.shape for x in step.batch]:
                with replaced(vars(self), "_is_in_cell", True):  # The script uses the outputs with its own labels.
                    return fn(*given, **named), result[1]
            return result

        return gradients

    def _gradients_in(self, result: Any, weights: Sequence[Any]) -> list[Any]:
        """A gradient function may also return the loss, other outputs, and the gradients of its inputs."""
        tensors, shapes = self.tensors_in(result), [weight.shape for weight in weights]
        runs = (tensors[start : start + len(weights)] for start in reversed(range(len(tensors))))
        return next(run for run in runs if [each.shape for each in run] == shapes)

    def _update(self, cell: Any, gradients: Any) -> Any:
        kind = ClassicOptimizer if isinstance(cell, nn.Optimizer) else ExperimentalOptimizer
        self._gradients = dict(zip(map(id, cell.parameters), gradients))
        self.listener.update(id(cell), lambda: kind(self, cell, self._length if kind is ClassicOptimizer else None))
        if isinstance(cell, nn.Optimizer):
            ops.assign_add(cell.global_step, cell.global_step_increase_tensor)
        return ms.Tensor(True)


class ClassicOptimizer(Optimizer):
    """One of `mindspore.nn`, which holds its schedule."""

    def __init__(self, framework: Framework, optimizer: Any, length: int | None) -> None:
        super().__init__(framework, optimizer)
        count = len(optimizer.parameters)
        rates = list(optimizer.learning_rate) if optimizer.is_group_lr else [optimizer.learning_rate] * count
        decays = optimizer.weight_decay if optimizer.is_group else [optimizer.weight_decay] * count
        self.loss_scale = float(optimizer.loss_scale)
        groups: dict[tuple[int, float], tuple[Any, list[Any]]] = {}
        for weight, rate, decay, decays_it in zip(optimizer.parameters, rates, decays, optimizer.decay_flags):
            decay = _at(decay, 0) / self.loss_scale if decays_it else 0.0
            groups.setdefault((id(rate), decay), (rate, []))[1].append(weight)
        self._rates, self.weights = (list(each) for each in zip(*groups.values()))
        shared = settings_in(lambda name: getattr(optimizer, name, None))
        self.settings = [{**shared, "weight_decay": float(f"{decay:.6g}")} for _, decay in groups]
        tables = [len(rate.learning_rate) for rate in self._rates if _is_table(rate)]
        self._start = int(number(optimizer.global_step))
        self._is_table, self.is_scheduled = bool(tables), optimizer.dynamic_lr
        self.length = min(tables) - self._start if tables else length if length and optimizer.dynamic_lr else None

    def rates(self) -> list[float]:
        return self._rates_at(int(number(self._optimizer.global_step)))

    def _rates_at(self, step: int) -> list[float]:
        return [_at(rate, step) for rate in self._rates]

    def rates_ahead(self, steps: Sequence[int], accumulation: int) -> Iterable[list[float]]:
        rates = (self._rates_at(self._start + step) for step in steps if self.is_scheduled)
        return rates if self._is_table else until_decayed(rates, self.seen)

    def apply(self, gradient_for: Callable[[Any], Any]) -> None:
        optimizer, fixed = self._optimizer, ms.Tensor(TRIAL_RATE, ms.float32)
        rates = (fixed,) * len(optimizer.parameters) if optimizer.is_group_lr else fixed
        with replaced(vars(optimizer), "get_lr", lambda: rates), ExitStack() as undo:
            undo.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.WARNING)  # Outside a graph, MindSpore warns of its own code for every weight.
            _hold(self._rates, undo)
            optimizer(tuple(map(gradient_for, optimizer.parameters)))

    @contextmanager
    def _undone(self, *, from_ones: bool) -> Iterator[None]:
        step = self._framework.to_numpy(self._optimizer.global_step)
        with super()._undone(from_ones=from_ones):
            yield
        self._framework.overwrite(self._optimizer.global_step, step)


class ExperimentalOptimizer(GroupedOptimizer):
    """One of `mindspore.experimental.optim` or `mint.optim`."""

    def apply(self, gradient_for: Callable[[Any], Any]) -> None:
        with ExitStack() as undo:
            _hold(self._optimizer.lrs, undo)
            for group in self._optimizer.param_groups:
                if isinstance(group["lr"], float):
                    undo.enter_context(replaced(group, "lr", TRIAL_RATE))
            self._optimizer(tuple(map(gradient_for, self._optimizer.parameters)))


def _at(value: Any, step: int) -> float:
    """Returns the value of a number or a schedule at this step. A table keeps its last value."""
    if _is_table(value):
        table = next(iter(value.get_parameters())).asnumpy()
        return float(table[min(step, len(table) - 1)])
    return number(value(ms.Tensor([step], ms.int32)) if isinstance(value, nn.Cell) else value)


def _hold(rates: Sequence[Any], undo: ExitStack) -> None:
    for rate in (each for each in rates if isinstance(each, ms.Parameter)):
        undo.callback(rate.set_data, ms.Tensor(number(rate), ms.float32))
        rate.set_data(ms.Tensor(TRIAL_RATE, ms.float32))


def _is_table(value: Any) -> bool:
    return type(value).__name__ in ("_IteratorLearningRate", "_IteratorWeightDecay")


ADAPTER = MindSporeAdapter
