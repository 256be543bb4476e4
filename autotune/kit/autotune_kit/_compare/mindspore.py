"""MindSpore, made to run in PyNative mode and in fp32. Every kind of training loop takes its gradients in one place."""

from __future__ import annotations

import logging
import os
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Iterable, Iterator, Sequence

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.experimental import optim

from autotune_kit._compare.framework import Framework, Step, batch_among
from autotune_kit._compare.layers import FUNCTION
from autotune_kit._compare.optimizers import GroupedOptimizer, Optimizer, settings_in, until_decayed
from autotune_kit._compare.session import Session
from autotune_kit._compare.tracer import Tracer
from autotune_kit._events import number
from autotune_kit._frameworks import world_size
from autotune_kit._nested import replaced
from autotune_kit._watch.run import Run

FUNCTION_MODULES = ("mindspore.ops", "mindspore.ops.functional", "mindspore.mint", "mindspore.mint.nn.functional")
AMP_MODULES = ("mindspore.amp", "mindspore.train.amp")
OPERATORS = ("ReLU", "ReLU6", "GeLU", "Sigmoid", "Tanh", "Softmax", "LogSoftmax", "MaxPool", "AvgPool", "Dropout")


class Hooks(Framework):
    name, module_type, tensor_type = "mindspore", nn.Cell, ms.Tensor

    def __init__(self, run: Run, session: Session) -> None:
        self.start(session)
        os.environ["MS_JIT"] = "0"
        run.replace(ms.context._Context.setters, "mode", lambda *_: None)  # PyNative is the default
        run.patch(nn.Cell, "to_float", lambda to_float, cell, *_, **__: to_float(cell, ms.float32))
        for name in ("set_grad", "recompute"):  # neither is needed, and both keep a pass for later
            run.patch(nn.Cell, name, lambda _, cell, *__, **___: cell)
        for module in map(sys.modules.get, AMP_MODULES):
            for name in ("auto_mixed_precision", "custom_mixed_precision", "_auto_mixed_precision_process"):
                if hasattr(module, name):
                    run.patch(module, name, lambda _, network, *__, **___: network)
        run.patch(ms.train.Model, "_train", self._train)
        run.patch(nn.Cell, "__call__", self._cell)
        for operation in (ops.GradOperation, ops.composite.base._Grad):
            run.patch(operation, "__call__", self._gradient_function)
        for module in filter(None, map(sys.modules.get, FUNCTION_MODULES)):
            for name in filter(FUNCTION.fullmatch, dir(module)):
                run.patch(module, name, partial(self._function, name))
        for name in OPERATORS:
            run.patch(getattr(ops, name), "__call__", partial(self._function, name))

    def start(self, session: Session) -> None:
        self._session = session
        self._tracer: Tracer | None = None
        self._first: dict[tuple[int, ...], Any] = {}  # the first step's result, by the weights that it was for
        self._own_output: tuple[Any, Any] = (None, None)  # the function that it differentiated, and what that gave
        self._length: int | None = None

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

    def is_exact(self) -> bool:
        return bool(
            ms.get_context("device_target") != "Ascend"
        )  # the first 910 multiplies in fp16 whatever it is asked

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
        return self._tracer.function(name, function, args, kwargs) if self._tracer else function(*args, **kwargs)

    def _cell(self, __call: Callable[..., Any], __cell: Any, *args: Any, **kwargs: Any) -> Any:
        cell, run = __cell, partial(__call, __cell)
        if self._tracer:
            if isinstance(cell, nn.Dense) and cell.activation_flag:  # two layers, anywhere else
                with replaced(vars(cell), "activation_flag", False):
                    output = self._tracer.module(cell, run, args, kwargs)
                return cell.activation(output)
            return self._tracer.module(cell, run, args, kwargs)
        if self._session.is_busy:
            return run(*args, **kwargs)
        if self._session.has_begun and isinstance(cell, (nn.Optimizer, optim.Optimizer)):
            return self._update(cell, *args, *kwargs.values())
        if isinstance(cell, nn.TrainOneStepCell) and not self._session.has_begun and "_loss_fn" in cell.network._cells:
            self._own_output = cell.network, ms.Tensor(0.0)  # it runs the whole batch once more, only for the log
        return self._own_output[1] if cell is self._own_output[0] else run(*args, **kwargs)

    def _gradient_function(
        self, make: Callable[..., Any], operation: Any, fn: Any, weights: Any = None, *rest: Any
    ) -> Any:
        plain = make(operation, fn, weights, *rest)
        if weights is None or operation.pynative_:  # an operation calls a copy of itself
            return plain
        key = tuple(map(id, weights if isinstance(weights, (tuple, list)) else [weights]))

        def differentiated(function: Callable[..., Any]) -> Any:
            return make(operation, function, weights, *rest)

        def gradients(*args: Any, **kwargs: Any) -> Any:
            if self._session.is_busy:
                return plain(*args, **kwargs)
            if self._session.has_begun:
                self._session.later_step(batch_among(self.tensors_in((args, kwargs))) if key in self._first else [])
                return self._first[key] if key in self._first else plain(*args, **kwargs)
            self._first[key] = self._first_step(operation, fn, differentiated, args, kwargs)
            return self._first[key]

        return gradients

    def _first_step(self, operation: Any, fn: Any, differentiated: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if hasattr(ms, "runtime"):  # every call is read at once, and waiting for a queue costs more than the call
            ms.runtime.launch_blocking()
        sens: list[Any] = []
        if operation.sens_param:
            args, sens = (args, [kwargs.pop("sens")]) if "sens" in kwargs else (args[:-1], [args[-1]])
        batch = batch_among([each for each in self.tensors_in((args, kwargs)) if not isinstance(each, ms.Parameter)])
        outputs: list[Any] = []
        results = []

        def forward(tensors: Sequence[Any]) -> Any:
            fed_args, fed_kwargs = self.with_tensors((args, kwargs), batch, tensors)
            outputs[:] = [fn(*fed_args, **fed_kwargs)]
            return outputs[-1]

        def differentiate(traced: Callable[[Sequence[Any]], Any], tensors: Sequence[Any]) -> None:
            old, like = self.tensors_in(sens), self.tensors_in(outputs[-1])
            filled = [self.from_numpy(np.resize(self.to_numpy(a), b.shape), b) for a, b in zip(old, like)]
            function = differentiated(lambda *given: traced(given))
            results.append(function(*tensors, *self.with_tensors(sens, old, filled)))

        keywords = {id(value): name for name, value in kwargs.items()}
        self._session.first_step(
            self, Step(batch, [keywords.get(id(each), "") for each in batch], forward, differentiate)
        )
        has_value = getattr(operation, "get_value", False)
        # The script goes on to use the outputs with its own labels.
        is_resized = self._session.side.samples != self._session.side.batch_size
        self._own_output = fn, fn(*args, **kwargs) if has_value and operation.has_aux and is_resized else outputs[-1]
        return (self._own_output[1], results[0][1]) if has_value else results[0]

    def _update(self, cell: Any, gradients: Any) -> Any:
        kind = ClassicOptimizer if isinstance(cell, nn.Optimizer) else ExperimentalOptimizer
        self._session.update(id(cell), lambda: kind(self, cell, gradients, self._length))
        if isinstance(cell, nn.Optimizer):
            ops.assign_add(cell.global_step, cell.global_step_increase_tensor)
        return ms.Tensor(True)


class ClassicOptimizer(Optimizer):
    """One of `mindspore.nn`, which holds its schedule."""

    def __init__(self, framework: Framework, optimizer: Any, gradients: Any, length: int | None) -> None:
        super().__init__(framework, optimizer)
        self._gradients = dict(zip(map(id, optimizer.parameters), gradients))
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

    def gradient(self, weight: Any) -> Any:
        return self._gradients.pop(id(weight))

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

    def __init__(self, framework: Framework, optimizer: Any, gradients: Any, _: int | None) -> None:
        super().__init__(framework, optimizer, sys.modules[optim.lr_scheduler.__name__].LRScheduler, None)
        self._gradients = dict(zip(map(id, optimizer.parameters), gradients))

    def gradient(self, weight: Any) -> Any:
        return self._gradients.pop(id(weight))

    def apply(self, gradient_for: Callable[[Any], Any], rate: float) -> None:
        with ExitStack() as undo:
            undo.enter_context(_holding(self._optimizer.lrs, rate))
            for group in self._optimizer.param_groups:
                if isinstance(group["lr"], float):
                    undo.enter_context(replaced(group, "lr", rate))
            self._optimizer(tuple(map(gradient_for, self._optimizer.parameters)))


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
