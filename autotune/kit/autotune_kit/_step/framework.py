"""The interface between a framework's adapter and the listener that examines the script's steps."""

from __future__ import annotations

import gc
import sys
from abc import ABC, abstractmethod
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Callable, ContextManager, Hashable, Sequence

import numpy as np

from autotune_kit._events import number
from autotune_kit._frameworks import world_size
from autotune_kit._nested import leaves_of, map_leaves
from autotune_kit._probe.sites import Sites

STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_variance")
MADE_AT = "_autotune_line"  # It is an attribute of modules and optimizers, so that their copies keep it.

Function = Callable[..., Any]


@dataclass
class Step:
    """One forward pass of the script, as a function that can be called again on another batch."""

    batch: list[Any]
    names: list[str]  # of the tensors in the batch, where they have any
    forward: Callable[[Sequence[Any]], Any]  # It returns the loss.
    numbers: list[float] = field(default_factory=list)  # that `forward` uses, and that may be replaced
    weights: Sequence[Any] = ()  # that it differentiates or, if it has no gradients, that its model holds
    # It calls its first argument in place of `forward`, and returns the gradients by the ids of the weights.
    differentiate: Callable[[Function, Sequence[Any]], dict[int, Any]] | None = None
    loose: Sequence[Any] = ()  # the weights that the script uses outside every module
    counts: Sequence[float] = ()  # whole numbers from outside the step, among which may be a count of its labels
    loss_scale: float = 1.0  # that is known to be in the loss
    loss_is_whole: bool = True  # No part of the loss is left over from the script's own pass.


class StepListener(ABC):
    has_begun = False  # It has seen a backward pass.
    is_busy = False  # It is running the script's code itself, so the adapter passes every call on.
    ends_epoch = False  # The script's loader is to say that it has no more batches.

    @abstractmethod
    def backward(self, framework: Framework, key: Hashable, step: Step) -> dict[int, Any] | None:
        """Returns the gradients that stand in for the script's own, if any. `key` tells kinds of pass apart."""

    @abstractmethod
    def update(self, key: int, make_optimizer: Function) -> None:
        """Stands in for an optimizer's step."""

    @abstractmethod
    def inference(self, key: Hashable, step: Step, run: Callable[[], Any]) -> Any:
        """Stands in for a model's call outside the training step, which `run` makes."""


class Framework(ABC):
    """An adapter patches its framework to run eagerly in fp32, and tells the listener what the script does."""

    name: str
    module_type: type
    tensor_type: Any
    weight_type: type
    is_unsharded = False  # The script shards its model, and was kept from it.

    def __init__(self, listener: StepListener, folder: str) -> None:
        self.listener, self._sites = listener, Sites([folder])
        self.tracer: Any = None  # that gets every call of a module, or of one of `layers.FUNCTION`
        self.is_in_own_types = False  # A pass runs in the types that the script asked for.
        self.loaded: set[int] = set()  # the ids of the weights that came from a checkpoint
        self.starts: dict[int, tuple[float, float]] = {}  # each weight's mean and spread before any was replaced

    @abstractmethod
    def to_numpy(self, tensor: Any) -> Any:
        """Returns a copy, with floats as fp32."""

    @abstractmethod
    def from_numpy(self, array: Any, like: Any) -> Any:
        """Returns a tensor of the type and on the device of `like`."""

    @abstractmethod
    def overwrite(self, tensor: Any, array: Any) -> None:
        """Writes in place and unseen by autograd, so that all who hold the tensor or a view of it see the change."""

    @abstractmethod
    def children(self, module: Any) -> dict[str, Any]: ...

    @abstractmethod
    def own_state(self, module: Any) -> dict[str, Any]:
        """Returns its weights and running statistics, without its children's."""

    @abstractmethod
    def gradient_of(self, weight: Any) -> Any:
        """Returns the one that the optimizer is given at this update, or None."""

    @abstractmethod
    def products(self, a: Any, b: Any) -> list[Any]:
        """Multiplies two fp32 matrices on the device, as a dense layer would and as a convolution would."""

    @abstractmethod
    def own_types(self) -> dict[str, str]:
        """Returns the types that the script asked for, as `Side.types` has them."""

    def tracing(self, *, gradients: bool) -> ContextManager[Any]:
        """The context of a traced forward pass."""
        return nullcontext()

    def processes(self) -> int:
        return world_size(sys.modules[self.name])

    def buffers(self, module: Any) -> dict[str, Any]:
        """Returns the floats that it holds beside `own_state`."""
        return {}

    def is_loaded(self, weight: Any) -> bool:
        return id(weight) in self.loaded

    def type_of(self, tensor: Any) -> str:
        """The type in which the script keeps a tensor that may have been widened."""
        return str(getattr(tensor, "autotune_dtype", tensor.dtype)).lower().replace("torch.", "")

    def line(self, *, own: bool = False) -> str | None:
        """The line that is running, outside the framework and, if `own`, outside every library."""
        site = self._sites.here(None)
        return site.called_from if own and site.called_from else vars(self).get("taped_line") or site.line

    def tensors_in(self, value: Any) -> list[Any]:
        return [leaf for leaf in leaves_of(value) if isinstance(leaf, self.tensor_type)]

    def first_tensor(self, value: Any) -> Any:
        return next(iter(self.tensors_in(value)), None)

    def is_number(self, leaf: Any) -> bool:
        is_scalar = type(leaf) is self.tensor_type and not leaf.ndim and "float" in self.type_of(leaf)
        return isinstance(leaf, float) or (is_scalar and not getattr(leaf, "requires_grad", False))

    def number_like(self, value: float, like: Any) -> Any:
        return value if isinstance(like, float) else self.from_numpy(np.array(value), like)

    def _step_of(self, function: Function, args: Any, kwargs: Any) -> Step:
        tensors = self.tensors_in((args, kwargs))
        batch = batch_among([each for each in tensors if not isinstance(each, self.weight_type)])
        keywords = {id(value): name for name, value in kwargs.items()}
        scalars = list(filter(self.is_number, leaves_of((args, kwargs))))
        numbers = list(map(number, scalars))

        def forward(tensors: Sequence[Any]) -> Any:
            given = [*tensors, *map(self.number_like, numbers, scalars)]
            fed_args, fed_kwargs = with_leaves((args, kwargs), batch + scalars, given)
            return function(*fed_args, **fed_kwargs)

        return Step(batch, [keywords.get(id(each), "") for each in batch], forward, numbers)

    def _infer(self, __model: Any, __weights: list[Any], __run: Function, *args: Any, **kwargs: Any) -> Any:
        step = replace(self._step_of(__model, args, kwargs), weights=__weights)
        return self.listener.inference((id(__model), __model.training), step, lambda: __run(*args, **kwargs))

    def _next_batch(self, take: Function, loader: Any) -> Any:
        if self.listener.ends_epoch:
            self.listener.ends_epoch = False
            raise StopIteration
        return take(loader)

    def _construct(self, __init: Function, __made: Any, *args: Any, **kwargs: Any) -> None:
        """Stands in for `__init__`, and notes the line that makes the object."""
        __init(__made, *args, **kwargs)
        frame = sys._getframe(2)
        while frame.f_back and frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is __made:
            frame = frame.f_back
        vars(__made)[MADE_AT] = self._sites.here(None, frame=frame).line


def with_leaves(value: Any, old: Sequence[Any], new: Sequence[Any]) -> Any:
    replacements = dict(zip(map(id, old), new))
    return map_leaves(lambda leaf: replacements.get(id(leaf), leaf), value)


def batch_among(tensors: Sequence[Any]) -> list[Any]:
    """Keeps those with a row for each sample, as most have. Labels may come flattened, or beside a time-first input."""
    shaped = list({id(tensor): tensor for tensor in tensors if tensor.ndim and all(tensor.shape)}.values())
    size = max((each.shape[0] for each in shaped), key=[each.shape[0] for each in shaped].count, default=0)
    rows = [each for each in shaped if each.shape[0] == size]
    labels = (each for each in shaped if each.ndim == 1 and len(each) != size and "int" in str(each.dtype).lower())
    return rows + [each for each in labels if not len(each) % size or (len(each),) == tuple(rows[0].shape[1:2])]


def instances_of(is_wanted: Callable[[type], Any]) -> list[Any]:
    """Searches the heap, since a script hands us neither its model nor its scheduler."""
    objects = gc.get_objects()
    kinds = set(filter(is_wanted, set(map(type, objects))))
    return [each for each in objects if type(each) in kinds]
