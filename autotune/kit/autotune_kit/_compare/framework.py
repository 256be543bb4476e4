"""What recording and replaying need from a framework."""

from __future__ import annotations

import gc
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Sequence

from autotune_kit._nested import leaves_of, map_leaves
from autotune_kit._probe.sites import Sites

if TYPE_CHECKING:
    from autotune_kit._compare.session import Session
    from autotune_kit._compare.tracer import Tracer

STATISTICS = ("running_mean", "running_var", "moving_mean", "moving_variance")
MADE_AT = "_autotune_line"  # an attribute of modules and optimizers, so that their copies keep it


class Framework(ABC):
    name: str
    module_type: type
    tensor_type: type
    sites: Sites
    _session: Session
    is_unsharded = False  # the script shards its model, and was kept from it
    loaded: set[int]  # the ids of the weights that came from a checkpoint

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
    def products(self, a: Any, b: Any) -> list[Any]:
        """Multiplies two fp32 matrices on the device, as a dense layer would and as a convolution would."""

    @abstractmethod
    def processes(self) -> int: ...

    @abstractmethod
    def own_types(self) -> dict[str, str]:
        """The types that the script asked for, as `Side.types` has them."""

    @abstractmethod
    def in_own_types(self) -> ContextManager[None]:
        """Lets a pass run in those types."""

    def is_loaded(self, weight: Any) -> bool:
        return id(weight) in self.loaded

    def next_batch(self, take: Callable[[Any], Any], loader: Any) -> Any:
        if self._session.ends_epoch:
            self._session.ends_epoch = False
            raise StopIteration
        return take(loader)

    def type_of(self, weight: Any) -> str:
        return str(weight.dtype).lower().rpartition(".")[2]

    def line(self, *, own: bool = False) -> str | None:
        """The line that is running, outside the framework and, if `own`, outside every library."""
        site = self.sites.here(None)
        return site.called_from if own and site.called_from else site.line

    def construct(self, __init: Callable[..., None], __made: Any, *args: Any, **kwargs: Any) -> None:
        """Stands in for `__init__`, and notes the line that makes the object."""
        __init(__made, *args, **kwargs)
        frame = sys._getframe(2)
        while frame.f_back and frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is __made:
            frame = frame.f_back
        vars(__made)[MADE_AT] = self.sites.here(None, frame=frame).line

    def tensors_in(self, value: Any) -> list[Any]:
        return [leaf for leaf in leaves_of(value) if isinstance(leaf, self.tensor_type)]

    def with_tensors(self, value: Any, old: Sequence[Any], new: Sequence[Any]) -> Any:
        replacements = {id(before): after for before, after in zip(old, new)}
        return map_leaves(lambda leaf: replacements.get(id(leaf), leaf), value)


@dataclass
class Step:
    """One forward pass of the script, as a function that can be called again on another batch."""

    batch: list[Any]
    names: list[str]  # of the tensors in the batch, where they have any
    forward: Callable[[Sequence[Any]], Any]  # It returns the loss.
    # It calls its first argument in place of `forward`, and returns the gradients. An evaluation has none.
    differentiate: Callable[[Callable[[Sequence[Any]], Any], Sequence[Any]], Any] | None = None
    trained: Sequence[Any] = ()  # the weights that it differentiates
    loose: Sequence[Any] = ()  # those that the script uses outside every module
    numbers: list[float] = field(default_factory=list)  # that `forward` uses, and that may be replaced
    counts: Sequence[float] = ()  # whole numbers from outside the step, among which may be a count of its labels
    loss_scale: float = 1.0  # that is known to be in the loss
    loss_is_whole: bool = True  # no part of it is left over from the script's own pass


def batch_among(tensors: Sequence[Any]) -> list[Any]:
    """Those with a row for each sample, as most have. Labels may come flattened, or beside a time-first input."""
    shaped = list({id(tensor): tensor for tensor in tensors if tensor.ndim and all(tensor.shape)}.values())
    size = max((each.shape[0] for each in shaped), key=[each.shape[0] for each in shaped].count, default=0)
    rows = [each for each in shaped if each.shape[0] == size]
    labels = (each for each in shaped if each.ndim == 1 and len(each) != size and "int" in str(each.dtype).lower())
    return rows + [each for each in labels if not len(each) % size or (len(each),) == tuple(rows[0].shape[1:2])]


def instances_of(is_wanted: Callable[[type], Any]) -> list[Any]:
    """A script hands us neither its model nor its scheduler."""
    objects = gc.get_objects()
    kinds = set(filter(is_wanted, set(map(type, objects))))
    return [each for each in objects if type(each) in kinds]
