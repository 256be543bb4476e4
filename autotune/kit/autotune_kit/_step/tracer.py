"""One forward pass, as the list of its leaf calls. Dropout is measured and then left out, on both sides alike."""

from __future__ import annotations

import inspect
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any, Hashable, Iterator, Sequence

import numpy as np

from autotune_kit._nested import replaced
from autotune_kit._step.framework import MADE_AT, STATISTICS, Framework, Function, Step, instances_of, with_leaves
from autotune_kit._step.layers import family_of, settings_in
from autotune_kit._step.schema import Call, StoredTensor, Weight, size_of

DROPOUT_ROWS = 20_000  # on which a share is measured to 0.004
ROUNDING = {"float16": 2e-4, "bfloat16": 1.7e-3}  # the relative error that a cast leaves
WRAPPERS = ("module", "_orig_mod", "_backbone")  # DDP, `torch.compile` and MindSpore's amp hold a model as these.


class Weights:
    """The weights that a step's modules hold, numbered in the order of first use."""

    def __init__(self, framework: Framework) -> None:
        self.described: list[Weight] = []
        self.tensors: list[Any] = []
        self.owners: list[Any] = []
        self.numbers: dict[int, int] = {}  # by id
        self.framework = framework

    def of(self, module: Any, position: int) -> list[int]:
        state = self.framework.own_state(module)
        return [self.add(module, name, each, position) for name, each in state.items() if name not in STATISTICS]

    def add(self, owner: Any, name: str, tensor: Any, position: int) -> int:
        framework, key = self.framework, id(tensor)
        if key not in self.numbers:
            self.numbers[key] = len(self.tensors)
            if key not in framework.starts:
                array = framework.to_numpy(tensor)
                framework.starts[key] = float(array.mean(dtype=np.float64)), float(array.std(dtype=np.float64))
            weight = Weight("", name, list(tensor.shape), tensor.requires_grad, position, *framework.starts[key])
            weight.dtype, weight.is_loaded = framework.type_of(tensor), framework.is_loaded(tensor)
            self.described.append(weight)
            self.tensors.append(tensor)
            self.owners.append(owner)
        return self.numbers[key]


class CallTracer:
    """By itself it only lists the calls. Subclasses look at their values, in `run_call`."""

    def __init__(self, weights: Weights) -> None:
        self.framework, self.weights = weights.framework, weights
        self.calls: list[Call] = []
        self.keys: list[Hashable] = []  # by which another pass knows the same call
        self.modules: list[Any] = []  # for a function, its caller
        self.buffers: dict[str, Any] = {}  # by path
        self.loss: float | None = None
        self.gradients: dict[int, Any] = {}
        self.noise = 0.0  # from the script's own casts to half precision
        self.label_count: float | None = None  # the script's own
        self.labels = 0  # that the loss functions took
        self.seed = 0  # of the random values that the pass draws
        self._counts: Sequence[float] = ()
        self._turns: Counter[Hashable] = Counter()
        self._open: list[Any] = []
        self._leaf: Call | None = None
        self._parents: dict[int, tuple[Any, int]] = {}  # with the position of the first call inside
        self._return_loss: set[int] = set()
        self._inputs: list[tuple[int, Any]] = []  # of calls with weights: the latest, and all indices, which are small
        self._after_random = False

    def trace(self, step: Step, arrays: Sequence[Any], *, gradients: bool = False) -> None:
        framework, differentiate = self.framework, step.differentiate if gradients else None

        def forward(tensors: Sequence[Any]) -> Any:
            with replaced(vars(framework), "tracer", self), framework.tracing(gradients=bool(differentiate)):
                loss = step.forward(tensors)
            self.loss = float(framework.to_numpy(framework.first_tensor(loss)).sum(dtype=np.float64)) / step.loss_scale
            return loss

        self._counts = step.counts
        batch = list(map(framework.from_numpy, arrays, step.batch))  # A pass may write to its tensors.
        if differentiate:
            self.gradients = differentiate(forward, batch)
        else:
            forward(batch)
        for parent, position in reversed(list(self._parents.values())):  # It may use a child that it never calls.
            for _, part in self._walk(parent):
                self.weights.of(part, position)
        for tensor in step.loose:
            self.weights.add(None, "weight", tensor, 0)

    def run_call(self, call: Call, run: Function, args: Any, kwargs: Any) -> Any:
        return run(*args, **kwargs)

    def module(self, module: Any, run: Function, args: Any, kwargs: Any) -> Any:
        if self._leaf:
            return run(*args, **kwargs)
        if not self._is_leaf(module):
            self._parents.setdefault(id(module), (module, len(self.calls)))
            self.weights.of(module, len(self.calls))
            self._open.append(module)
            output = run(*args, **kwargs)
            self._open.pop()
            if any(not tensor.ndim for tensor in self.framework.tensors_in(output)):
                self._return_loss.add(id(module))
            return output
        weights = [number for _, part in self._walk(module) for number in self.weights.of(part, len(self.calls))]
        name = type(module).__name__
        origins = (kind.__module__.split(".")[:2] for kind in type(module).__mro__)
        library = ".".join(next(origin for origin in origins if origin[0] == self.framework.name))
        call = Call("", name, family_of(name), True, settings_in(vars(module)), weights, library)
        call.made_at = vars(module).get(MADE_AT)
        with ExitStack() as undo:
            share = vars(module).get("dropout")
            if isinstance(share, float) and share:  # attention and recurrent layers drop by themselves
                call.dropped += [share] if module.training else []
                undo.enter_context(replaced(vars(module), "dropout", 0.0))
            return self._call(call, module, run, args, kwargs)

    def function(self, name: str, run: Function, args: Any, kwargs: Any) -> Any:
        family = family_of(name)
        if not self._leaf:
            call = Call("", name, family, False, settings_in(_arguments(run, args, kwargs)), [])
            return self._call(call, self._open[-1] if self._open else None, run, args, kwargs)
        if family == "dropout" and self._leaf.family != "dropout":
            return self._without_dropout(run, *args, **kwargs)
        return run(*args, **kwargs)

    def note_dropout(self, share: float) -> None:
        """A fused operator is no call of its own, so its dropout goes to the call before it."""
        for call in self.calls[-1:]:
            call.dropped.append(share)

    def note_random(self) -> None:
        if not self._leaf:
            self._after_random = True
        elif self._leaf.family != "dropout":
            self._leaf.after_random = self._after_random = True

    def draw(self, drawn: Any, is_normal: bool) -> Any:
        """Replaces random values by those that the other side gets too, in any framework and on any device."""
        self.note_random()
        if self._leaf and self._leaf.family == "dropout":
            return drawn
        self._turns["draws"] += 1
        random = np.random.RandomState([self.seed, self._turns["draws"]])
        return self.framework.from_numpy((random.standard_normal if is_normal else random.random)(drawn.shape), drawn)

    def divisor(self, value: Any) -> float | None:
        """A count of labels that the script hands in belongs to its own batches. Returns that of this batch."""
        if not self._counts or float(value) not in self._counts:
            return None
        self.label_count = float(value)
        return self.labels or size_of(next(call.input.shape for call in self.calls if call.input))

    def statistics_of(self, call: Call) -> list[Any]:
        """The running mean and variance of the call that is open."""
        state = self.framework.own_state(self.modules[-1]) if call.is_module else {}
        return [state[name] for name in STATISTICS if name in state]

    def _call(self, call: Call, module: Any, run: Function, args: Any, kwargs: Any) -> Any:
        site = id(module), call.name
        self._turns[site] += 1
        self.keys.append((site, self._turns[site]))
        self.calls.append(call)
        self.modules.append(module)
        call.line = self.framework.line()
        if call.family == "loss":
            self._return_loss.update(map(id, self._open[-1:]))
            for labels in map(self.framework.to_numpy, self.framework.tensors_in((args, kwargs))[1:2]):
                self.labels += int(np.sum((labels >= 0) & (labels != call.settings.get("ignore_index"))))
        call.after_random, self._after_random, self._leaf = self._after_random, False, call
        given = self.framework.first_tensor((args, kwargs))
        if given is not None:
            call.input = StoredTensor(list(given.shape))
            if call.weights:
                self._note_input(call, given)
        if call.family == "dropout" and not call.weights and given is not None:
            run = partial(self._without_dropout, run)
        output = self.run_call(call, run, args, kwargs)
        result = self.framework.first_tensor(output)
        if result is not None:
            call.output = call.output or StoredTensor(list(result.shape))
        kinds = (self.framework.type_of(each) for each in (given, result) if each is not None)
        self.noise = max([self.noise, *(ROUNDING.get(kind, 0.0) for kind in kinds)])
        self._leaf = None
        return output

    def _note_input(self, call: Call, given: Any) -> None:
        call.shares_input_with = next((first for first, each in self._inputs if each is given), None)
        if call.shares_input_with is None:
            indices = [each for each in self._inputs if "int" in self.framework.type_of(each[1])]
            self._inputs = [*indices, (len(self.calls) - 1, given)]

    def _without_dropout(self, __run: Function, *args: Any, **kwargs: Any) -> Any:
        given = self.framework.first_tensor((args, kwargs))
        ones = self.framework.from_numpy(np.ones([DROPOUT_ROWS] + [1] * (given.ndim - 1), np.float32), given)
        args, kwargs = with_leaves((args, kwargs), [given], [ones])
        output = __run(*args, **kwargs)
        result = self.framework.first_tensor(output)
        kept = self.framework.to_numpy(result)
        share = float(np.mean(kept == 0))
        from_scale = 1 - 1 / float(kept.max()) if kept.max() > 1 else 0.0  # exact, where the rest is scaled up
        if share or from_scale:
            self.note_dropout(from_scale if abs(from_scale - share) < 0.02 else share)
        return with_leaves(output, [result], [given])

    def _is_leaf(self, module: Any) -> bool:
        if not set(self.framework.children(module)) - {"parametrizations"}:
            return True
        if family_of(type(module).__name__) == "dropout":
            return not any(self.framework.own_state(part) for _, part in self._walk(module))
        return type(module).__module__.startswith(self.framework.name + ".") and bool(self.framework.own_state(module))

    def _walk(self, module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
        yield path, module
        for name, child in self.framework.children(module).items():
            yield from self._walk(child, f"{path}.{name}" if path else name)

    def name_paths(self) -> None:
        """Gives calls and weights the paths of the user's own model, without the wrappers of a trainer or a loss."""
        called = {id(module) for module, call in zip(self.modules, self.calls) if call.weights}
        trees = [list(self._walk(module)) for module in self._outermost()]
        paths: dict[int, str] = {}
        for tree in sorted(trees, key=lambda tree: -len(called.intersection(id(part) for _, part in tree))):
            for path, part in (*self._walk(self._unwrapped(tree[0][1], called)), *tree):
                paths.setdefault(id(part), ".".join(name for name in path.split(".") if name not in WRAPPERS))
        for call, module in zip(self.calls, self.modules):
            call.path = paths.get(id(module)) or (call.name if call.is_module else "")
        for weight, owner in zip(self.weights.described, self.weights.owners):
            weight.path = paths.get(id(owner), "")
        for module in {id(each): each for each in (*self.modules, *self.weights.owners) if each is not None}.values():
            for _, part in self._walk(module):
                self.buffers.update((f"{paths.get(id(part))}.{n}", x) for n, x in self.framework.buffers(part).items())

    def _outermost(self) -> list[Any]:
        modules = instances_of(lambda kind: issubclass(kind, self.framework.module_type))
        inner = {id(child) for module in modules for child in self.framework.children(module).values()}
        return [module for module in modules if id(module) not in inner]

    def _unwrapped(self, module: Any, called: set[int]) -> Any:
        only_wraps = id(module) in self._return_loss or id(module) not in self._parents
        for name, child in self.framework.children(module).items():
            holds_all = called <= {id(part) for _, part in self._walk(child)} and not self._is_leaf(child)
            if holds_all and (only_wraps or name in WRAPPERS):
                return self._unwrapped(child, called)
        return module


def _arguments(function: Function, args: Any, kwargs: Any) -> dict[str, Any]:
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError):  # a built-in function has no signature
        return dict(kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)
