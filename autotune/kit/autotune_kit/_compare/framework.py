"""What recording and replaying need from a framework."""

from __future__ import annotations

import gc
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Sequence

from autotune_kit._nested import leaves_of, map_leaves

if TYPE_CHECKING:
    from autotune_kit._compare.tracer import Tracer

STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_variance")


class Framework(ABC):
    name: str
    module_type: type
    tensor_type: type

    @abstractmethod
    def to_numpy(self, tensor: Any) -> Any:
        """A copy, with floats as fp32."""

    @abstractmethod
    def from_numpy(self, array: Any, like: Any) -> Any:
        """Of the dtype and on the device of `like`."""

    @abstractmethod
    def overwrite(self, tensor: Any, array: Any) -> None:
        """In place and unseen by autograd, so that all who hold the tensor or a view of it see the new values."""

    @abstractmethod
    def children(self, module: Any) -> dict[str, Any]: ...

    @abstractmethod
    def own_state(self, module: Any) -> dict[str, Any]:
        """Its weights and running statistics, without its children's."""

    @abstractmethod
    def tracing(self, tracer: Tracer, *, gradients: bool) -> ContextManager[None]:
        """Pass every call of a module, or of one of `layers.FUNCTION`, through the tracer."""

    @abstractmethod
    def is_exact(self) -> bool:
        """Whether the device does fp32 arithmetic in fp32."""

    @abstractmethod
    def processes(self) -> int: ...

    def tensors_in(self, value: Any) -> list[Any]:
        return [leaf for leaf in leaves_of(value) if isinstance(leaf, self.tensor_type)]

    def with_tensors(self, value: Any, old: Sequence[Any], new: Sequence[Any]) -> Any:
        replacements = {id(before): after for before, after in zip(old, new)}
        return map_leaves(lambda leaf: replacements.get(id(leaf), leaf), value)


@dataclass
class Step:
    """The script's first forward pass, as a function that can be called again on another batch."""

    batch: list[Any]
    names: list[str]  # of the tensors in the batch, where they have any
    forward: Callable[[Sequence[Any]], Any]  # to the loss
    # Calls its first argument in place of `forward`, and leaves the gradients where the script expects its own.
    differentiate: Callable[[Callable[[Sequence[Any]], Any], Sequence[Any]], None]
    loss_scale: float = 1.0  # that is known to be in the loss
    loss_is_whole: bool = True  # no part of it is left over from the script's own pass


def batch_among(tensors: Sequence[Any]) -> list[Any]:
    """Those with a row for each sample, as most have. Labels may come flattened, or beside a time-first input."""
    shaped = list({id(tensor): tensor for tensor in tensors if tensor.ndim and all(tensor.shape)}.values())
    size = max((each.shape[0] for each in shaped), key=[each.shape[0] for each in shaped].count, default=0)
    rows = [each for each in shaped if each.shape[0] == size]
    labels = (each for each in shaped if each.ndim == 1 and len(each) != size and "int" in str(each.dtype).lower())
    return rows + [each for each in labels if not len(each) % size or (len(each),) == tuple(rows[0].shape[1:2])]


def instances_of(kind: type) -> list[Any]:
    """A script hands us neither its model nor its scheduler."""
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]
