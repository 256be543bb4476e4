"""MindSpore, made to run in PyNative mode and in fp32. Every kind of training loop takes its gradients in one place."""

from __future__ import annotations

import logging
import os
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterable, Iterator, Sequence

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.experimental import optim

from autotune_kit._compare.framework import Framework, Step, batch_among
from autotune_kit._compare.layers import DRAW, FUNCTION, family_of
from autotune_kit._compare.optimizers import GroupedOptimizer, Optimizer, settings_in, until_decayed
from autotune_kit._compare.session import Session
from autotune_kit._compare.tracer import Tracer
from autotune_kit._events import number
from autotune_kit._frameworks import world_size
from autotune_kit._nested import leaves_of, map_leaves, replaced
from autotune_kit._probe.sites import Sites
from autotune_kit._watch.run import Run

FUNCTION_MODULES = ("mindspore.ops", "mindspore.ops.functional", "mindspore.mint", "mindspore.mint.nn.functional")
AMP_MODULES = ("mindspore.amp", "mindspore.train.amp")
OPTIMIZERS = (nn.Optimizer, optim.Optimizer)
PRODUCTS = ("linear", "conv")
OPERATORS = ("ReLU", "ReLU6", "GeLU", "Sigmoid", "Tanh", "Softmax", "LogSoftmax", "MaxPool", "AvgPool", "Dropout")


class Hooks(Framework):
    name, module_type, tensor_type = "mindspore", nn.Cell, ms.Tensor

    def __init__(self, run: Run, session: Session) -> None:
        self.sites = Sites([str(Path(ms.__file__).parent)])
        self.start(session)
        os.environ["MS_JIT"] = "0"
        run.replace(ms.context._Context.setters, "mode", lambda *_: None)  # PyNative is the default
        run.patch(nn.Cell, "to_float", self._to_float)
        for name in ("set_grad", "recompute"):  # neither is needed, and both keep a pass for later
            run.patch(nn.Cell, name, lambda _, cell, *__, **___: cell)
        for module in map(sys.modules.get, AMP_MODULES):
            for name in ("auto_mixed_precision", "custom_mixed_precision", "_auto_mixed_precision_process"):
                if hasattr(module, name):
                    run.patch(module, name, self._mixed_precision)
        for module in (ms, ms.train.serialization):
            run.patch(module, "load_param_into_net", self._load)
        run.patch(ms.train.Model, "_train", self._train)
        run.patch(ms.dataset.engine.iterators.Iterator, "__next__", self.next_batch)
        run.patch(nn.Cell, "__call__", self._cell)
        run.patch(nn.Cell, "__init__", self.construct)
        for operation in (ops.GradOperation, ops.composite.base._Grad):
            run.patch(operation, "__call__", self._gradient_function)
        for module in filter(None, map(sys.modules.get, FUNCTION_MODULES)):
            for name in (each for each in dir(module) if FUNCTION.fullmatch(each) or DRAW.fullmatch(each)):
                run.patch(module, name, partial(self._function, name))
        for name in OPERATORS:
            run.patch(getattr(ops, name), "__call__", partial(self._function, name))

    def start(self, session: Session) -> None:
        self._session, self.loaded = session, set()
        self._tracer: Tracer | None = None
        self._own_outputs: dict[int, Any] = {}  # by the id of a function that was differentiated
        self._length: int | None = None
        self._casts: dict[Any, Any] = {}  # the half type that the script asked for, by cell
        self._is_in_own_types = self._is_in_cell = self._is_training = False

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

    def products(self, a: Any, b: Any) -> list[Any]:
        convolved = ops.Conv2D(len(b), 1)(ms.Tensor(a[:, :, None, None]), ms.Tensor(b.T[:, :, None, None].copy()))
        return [ops.matmul(ms.Tensor(a), ms.Tensor(b)).asnumpy(), convolved.asnumpy()[:, :, 0, 0]]

    def own_types(self) -> dict[str, str]:
        half = next((dtype for dtype in self._casts.values() if dtype != ms.float32), ms.float32)
        return {"activations": str(half).lower(), "gradients": "float32"}

    def in_own_types(self) -> ContextManager[None]:
        return replaced(vars(self), "_is_in_own_types", True)

    def _to_float(self, to_float: Callable[..., Any], cell: Any, dst_type: Any) -> Any:
        self._casts.update((each, dst_type) for _, each in cell.cells_and_names())
        return to_float(cell, ms.float32)

    def _mixed_precision(self, _: Any, network: Any, *args: Any, **kwargs: Any) -> Any:
        """Of all that a level casts, the products are what every level but O0 does in half precision."""
        if "O0" not in (*args, *kwargs.values()) and isinstance(network, nn.Cell):
            dtype = ms.bfloat16 if ms.bfloat16 in (*args, *kwargs.values()) else ms.float16
            cells = (cell for _, cell in network.cells_and_names() if family_of(type(cell).__name__) in PRODUCTS)
            self._casts.update(dict.fromkeys(cells, dtype))
        return network

    def _load(self, load: Callable[..., Any], net: Any, parameter_dict: Any, *args: Any, **kwargs: Any) -> Any:
        self.loaded.update(id(each) for each in net.get_parameters() if each.name in parameter_dict)
        return load(net, parameter_dict, *args, **kwargs)

    def processes(self) -> int:
        return world_size(ms)

    @contextmanager
    def tracing(self, tracer: Tracer, *, gradients: bool) -> Iterator[None]:
        with replaced(vars(self), "_tracer", tracer):
            yield

    def _train(self, train: Callable[..., Any], model: Any, epochs: int, dataset: Any, **options: Any) -> Any:
        """In sink mode the batches never pass through Python."""
        sink_size = options.get("sink_size", -1) if options.get("dataset_sink_mode") else -1
        self._length = epochs * (sink_size if sink_size > 0 else dataset.get_dataset_size())
        return train(model, epochs, dataset, **{**options, "dataset_sink_mode": False})

    def _function(self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._tracer and DRAW.fullmatch(name):
            return self._tracer.draw(function(*args, **kwargs), is_normal="randn" in name)
        return self._tracer.function(name, function, args, kwargs) if self._tracer else function(*args, **kwargs)

    def _cell(self, __call: Callable[..., Any], __cell: Any, *args: Any, **kwargs: Any) -> Any:
        cell, run = __cell, partial(__call, __cell)
        if self._tracer:
            if self._is_in_own_types and self._casts.get(cell, ms.float32) != ms.float32 and not self.children(cell):
                run = partial(self._in_half, cell, run)
            if isinstance(cell, nn.Dense) and cell.activation_flag:  # two layers, anywhere else
                with replaced(vars(cell), "activation_flag", False):
                    output = self._tracer.module(cell, run, args, kwargs)
                return cell.activation(output)
            return self._tracer.module(cell, run, args, kwargs)
        if self._session.is_busy:
            return run(*args, **kwargs)
        if self._session.has_begun and isinstance(cell, OPTIMIZERS):
            return self._update(cell, *args, *kwargs.values())
        if isinstance(cell, nn.TrainOneStepCell) and not self._session.has_begun and "_loss_fn" in cell.network._cells:
            self._own_outputs[id(cell.network)] = ms.Tensor(0.0)  # It runs the batch once more, only for the log.
        if self._is_training and id(cell) in self._own_outputs:
            return self._own_outputs[id(cell)]
        if any(isinstance(each, OPTIMIZERS) for _, each in cell.cells_and_names()):
            with replaced(vars(self), "_is_training", True):
                return run(*args, **kwargs)
        step, weights = self._step(cell, args, kwargs), list(cell.get_parameters())
        if not (self._is_training or self._is_in_cell) and self._session.is_evaluation(
            (id(cell), cell.training), weights, step.batch
        ):
            self._session.evaluation(step, weights)
        with replaced(vars(self), "_is_in_cell", True):
            return run(*args, **kwargs)

    def _in_half(self, cell: Any, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs one layer on casts of its inputs and weights, and widens its result."""

        def cast(dtype: Any, leaf: Any) -> Any:
            return leaf.astype(dtype) if isinstance(leaf, ms.Tensor) and ops.is_floating_point(leaf) else leaf

        with ExitStack() as undo:
            for name, weight in self.own_state(cell).items():
                undo.enter_context(replaced(vars(cell), name, cast(self._casts[cell], weight)))
            return map_leaves(
                partial(cast, ms.float32), run(*map_leaves(partial(cast, self._casts[cell]), args), **kwargs)
            )

    def _step(self, fn: Any, args: Any, kwargs: Any) -> Step:
        batch = batch_among([each for each in self.tensors_in((args, kwargs)) if not isinstance(each, ms.Parameter)])
        keywords = {id(value): name for name, value in kwargs.items()}
        scalars = [each for each in leaves_of((args, kwargs)) if _is_number(each)]
        numbers = list(map(number, scalars))

        def forward(tensors: Sequence[Any]) -> Any:
            given = (new if isinstance(old, float) else ms.Tensor(new, old.dtype) for old, new in zip(scalars, numbers))
            fed_args, fed_kwargs = self.with_tensors((args, kwargs), batch + scalars, [*tensors, *given])
            self._own_outputs[id(fn)] = fn(*fed_args, **fed_kwargs)
            return self._own_outputs[id(fn)]

        return Step(batch, [keywords.get(id(each), "") for each in batch], forward, numbers=numbers)

    def _gradient_function(
        self, make: Callable[..., Any], operation: Any, fn: Any, weights: Any = None, *rest: Any
    ) -> Any:
        plain = make(operation, fn, weights, *rest)
        if weights is None or operation.pynative_:  # an operation calls a copy of itself
            return plain
        trained = list(weights) if isinstance(weights, (tuple, list)) else [weights]
        key, has_value = (id(getattr(fn, "__code__", fn)), *map(id, trained)), getattr(operation, "get_value", False)

        def gradients(*args: Any, **kwargs: Any) -> Any:
            if self._session.is_busy:
                return plain(*args, **kwargs)
            if hasattr(ms, "runtime"):  # Every call is read at once, and a queue would cost more than the call.
                ms.runtime.launch_blocking()
            named = dict(kwargs)
            sens = [named.pop("sens")] if "sens" in named and operation.sens_param else []
            given, sens = (args[:-1], [args[-1]]) if operation.sens_param and not sens else (args, sens)
            step = self._step(fn, given, named)

            def differentiate(traced: Callable[[Sequence[Any]], Any], tensors: Sequence[Any]) -> Any:
                old, like = self.tensors_in(sens), self.tensors_in(self._own_outputs[id(fn)])
                filled = [self.from_numpy(np.resize(self.to_numpy(a), b.shape), b) for a, b in zip(old, like)]
                function = make(operation, lambda *batch: traced(batch), weights, *rest)
                return function(*tensors, *self.with_tensors(sens, old, filled))

            step.differentiate, step.trained = differentiate, trained
            result, factor = self._session.backward(self, key, step)
            if result is None:
                return plain(*args, **kwargs)
            scaled = map_leaves(partial(_times, factor), result[1] if has_value else result)
            if not has_value:
                return scaled
            side = self._session.passes[key].side
            # The script goes on to use the outputs with its own labels.
            is_resized = operation.has_aux and (side.samples != side.batch_size or side.shape_varies)
            with replaced(vars(self), "_is_in_cell", True):
                return fn(*given, **named) if is_resized else result[0], scaled

        return gradients

    def _update(self, cell: Any, gradients: Any) -> Any:
        kind = ClassicOptimizer if isinstance(cell, nn.Optimizer) else ExperimentalOptimizer
        self.gradients = dict(zip(map(id, cell.parameters), gradients))
        self._session.update(id(cell), lambda: kind(self, cell, self._length))
        if isinstance(cell, nn.Optimizer):
            ops.assign_add(cell.global_step, cell.global_step_increase_tensor)
        return ms.Tensor(True)


class ClassicOptimizer(Optimizer):
    """One of `mindspore.nn`, which holds its schedule."""

    def __init__(self, framework: Hooks, optimizer: Any, length: int | None) -> None:
        super().__init__(framework, optimizer)
        self._hooks, count = framework, len(optimizer.parameters)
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

    def gradient(self, weight: Any) -> Any:
        return self._hooks.gradients.pop(id(weight))

    def rates(self) -> list[float]:
        return self._rates_at(int(number(self._optimizer.global_step)))

    def _rates_at(self, step: int) -> list[float]:
        return [_at(rate, step) for rate in self._rates]

    def rates_ahead(self, steps: Sequence[int], accumulation: int) -> Iterable[list[float]]:
        rates = (self._rates_at(self._start + step) for step in steps if self.is_scheduled)
        return rates if self._is_table else until_decayed(rates, self.seen)

    def apply(self, gradient_for: Callable[[Any], Any], rate: float) -> None:
        optimizer, fixed = self._optimizer, ms.Tensor(rate, ms.float32)
        rates = (fixed,) * len(optimizer.parameters) if optimizer.is_group_lr else fixed
        with replaced(vars(optimizer), "get_lr", lambda: rates), _holding(self._rates, rate):
            optimizer(tuple(map(gradient_for, optimizer.parameters)))

    def trial_moves(self) -> dict[int, list[float]]:
        logging.disable(logging.WARNING)  # outside a graph, MindSpore warns of its own code for every weight
        moves = super().trial_moves()
        logging.disable(logging.NOTSET)
        self._framework.overwrite(self._optimizer.global_step, np.array([self._start]))
        return moves


class ExperimentalOptimizer(GroupedOptimizer):
    """One of `mindspore.experimental.optim` or `mint.optim`."""

    def __init__(self, framework: Hooks, optimizer: Any, _: int | None) -> None:
        super().__init__(framework, optimizer, None)
        self._hooks = framework

    def gradient(self, weight: Any) -> Any:
        return self._hooks.gradients.pop(id(weight))

    def apply(self, gradient_for: Callable[[Any], Any], rate: float) -> None:
        with ExitStack() as undo:
            undo.enter_context(_holding(self._optimizer.lrs, rate))
            for group in self._optimizer.param_groups:
                if isinstance(group["lr"], float):
                    undo.enter_context(replaced(group, "lr", rate))
            self._optimizer(tuple(map(gradient_for, self._optimizer.parameters)))


def _is_number(leaf: Any) -> bool:
    is_scalar = type(leaf) is ms.Tensor and not leaf.ndim and ops.is_floating_point(leaf)
    return is_scalar or isinstance(leaf, float)


def _times(factor: float, leaf: Any) -> Any:
    return leaf * factor if isinstance(leaf, ms.Tensor) and ops.is_floating_point(leaf) else leaf


def _at(value: Any, step: int) -> float:
    """Of a number or a schedule. A table keeps its last value."""
    if _is_table(value):
        table = next(iter(value.get_parameters())).asnumpy()
        return float(table[min(step, len(table) - 1)])
    return number(value(ms.Tensor([step], ms.int32)) if isinstance(value, nn.Cell) else value)


@contextmanager
def _holding(rates: Sequence[Any], rate: float) -> Iterator[None]:
    before = [(each, number(each)) for each in rates if isinstance(each, ms.Parameter)]
    for parameter, _ in before:
        parameter.set_data(ms.Tensor(rate, ms.float32))
    yield
    for parameter, value in before:
        parameter.set_data(ms.Tensor(value, ms.float32))


def _is_table(value: Any) -> bool:
    return type(value).__name__ in ("_IteratorLearningRate", "_IteratorWeightDecay")
