"""The fp32 shadow of each storage. A storage that has none is exact, so fp32 and frozen weights cost no memory."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from typing import Any, Callable

import numpy as np
import torch

from autotune_kit._probe.blame import HALVES, Half, Lineage, Measurement, measure

HALF_TYPES = {torch.float16: HALVES["fp16"], torch.bfloat16: HALVES["bf16"]}
SHADOWED_TYPES = {*HALF_TYPES, torch.float32, torch.float64, torch.complex64, torch.complex128}
SAMPLE = 4096  # A larger tensor is judged by this many elements.


class Phase(IntEnum):
    """What a tensor belongs to. A result takes the highest of its inputs'."""

    OTHER, EVALUATION, TRAINING = 0, 1, 2


@dataclass
class Shadow:
    dtype: Any  # the real storage's type
    nbytes: int
    born: int  # the number of updates that had been probed by then
    values: Any = None  # laid out like the real storage; None if they are the real ones
    lineage: Lineage = field(default_factory=Lineage)
    phase: Phase = Phase.OTHER
    anchors: tuple[Any, ...] = ()  # the lasting tensors of which this may be a new value
    is_overwritten: bool = False  # The training overwrites the tensor, so it starts afresh at each update.
    fingerprint: Any = None  # a sample of the real storage, from before a stretch that is not probed


def is_plain(x: Any) -> bool:
    """Whether the tensor has memory of its own to read. Autograd's zero tensors have none."""
    is_wrapper = type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return x.layout is torch.strided and not (is_wrapper or x.is_meta or x.is_nested or x._is_zerotensor())


def is_float(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype in SHADOWED_TYPES and is_plain(x)


def widened(x: Any) -> Any:
    return x.float() if x.dtype in HALF_TYPES else x


def strided_copy(x: Any, like: Any = None) -> Any:
    """A copy with the very same strides, on which a kernel's path depends. It has the type and device of `like`."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride())) if x.numel() else 0
    return x.as_strided((extent,), (1,)).to(x if like is None else like, copy=True).as_strided(x.shape, x.stride())


def sample(x: Any) -> Any:
    """Returns a flat copy on the host. Tensors with equally many elements are sampled at the same places."""
    x = x.take(_places(x.numel(), x.device)) if x.numel() > SAMPLE else x
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return x.detach().to("cpu", torch.float32).numpy().flatten()


@lru_cache(maxsize=512)
def _places(elements: int, device: Any) -> Any:
    # Multiples of the golden ratio fall evenly on every row and column, and need no random generator.
    return torch.from_numpy(np.sort(np.arange(SAMPLE) * 0.6180339887498949 % 1 * elements).astype(np.int64)).to(device)


def compare(real: Any, exact: Any, half: Half | None) -> tuple[Measurement, Any, Any]:
    """Returns the measurement and both samples. One element out of range breaks a tensor, so all are searched."""
    ours, theirs = sample(real), sample(exact)
    result, limit = measure(ours, theirs, half), half.largest if half else np.inf
    if real.numel() > SAMPLE and not (result.is_broken or real.is_complex()):
        low, high = map(float, torch.aminmax(real if real.is_contiguous() else _in_memory_order(real)))
        if -limit < low <= high < limit:
            result.peak = max(result.peak, high)
        else:
            exact = exact.to(real.device)
            is_out = ~(real.abs() < limit) & (real != exact)
            result = measure(np.append(ours, sample(real[is_out])), np.append(theirs, sample(exact[is_out])), half)
    return result, ours, theirs


def _in_memory_order(x: Any) -> Any:
    return x.permute(sorted(range(x.ndim), key=lambda dimension: -x.stride(dimension)))


class Shadows:
    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[Any, Shadow] = weakref.WeakKeyDictionary()
        self.workspaces: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # RNNs keep these.
        self.update = 0
        self.is_on_host = False  # The card has run out of memory.

    def get(self, x: Any) -> Shadow | None:
        storage = x.untyped_storage()
        shadow = self._known.get(storage)
        if shadow and shadow.values is not None:
            is_reinterpreted = shadow.dtype != x.dtype and (shadow.dtype in HALF_TYPES or x.dtype in HALF_TYPES)
            if is_reinterpreted or shadow.nbytes != storage.nbytes():
                shadow.values = None
        return shadow

    def ensure(self, x: Any) -> Shadow:
        storage = x.untyped_storage()
        return self.get(x) or self._known.setdefault(storage, Shadow(x.dtype, storage.nbytes(), self.update))

    def has_values(self, x: Any) -> bool:
        shadow = self.get(x)
        return shadow is not None and shadow.values is not None

    def exact(self, x: Any) -> Any:
        """Returns the tensor as it would be in fp32. That is a view of its shadow, if it has one."""
        shadow = self.get(x)
        if shadow is None or shadow.values is None:
            return widened(x.cpu() if self.is_on_host else x)
        values = shadow.values
        if shadow.dtype != x.dtype:  # The view may read complex numbers as pairs of real ones.
            values = values.as_strided((values.numel(),), (1,)).view(x.dtype)
        view = values.as_strided(x.shape, x.stride(), x.storage_offset())
        return view.conj() if x.is_conj() else view

    def materialize(self, x: Any) -> None:
        """Gives the storage a shadow of its own, to which an operator can write."""
        shadow = self.ensure(x)
        if shadow.values is None:
            shadow.dtype, shadow.nbytes = x.dtype, x.untyped_storage().nbytes()
            whole = x.as_strided((shadow.nbytes // x.element_size(),), (1,), 0)
            dtype = torch.float32 if x.dtype in HALF_TYPES else x.dtype
            shadow.values = whole.to("cpu" if self.is_on_host else x.device, dtype, copy=True)

    def adopt(self, x: Any, exact: Any) -> None:
        """Makes `exact` the shadow of the new tensor `x`."""
        shadow = self.ensure(x)
        is_whole = x.numel() * x.element_size() == shadow.nbytes and not exact.storage_offset()
        if is_whole and x.stride() == exact.stride():
            shadow.values = exact.cpu() if self.is_on_host else exact
        elif all(stride or size == 1 for stride, size in zip(x.stride(), x.shape)):
            self.materialize(x)
            self.exact(x).copy_(exact)

    def forget(self, x: Any) -> None:
        """Takes the real values for exact from now on."""
        shadow = self._known.get(x.untyped_storage())
        if shadow:
            _reset(shadow)

    def make_room(self, error: Exception) -> bool:
        """Moves the shadows to the host, for good, if the error says that the card is full. Returns whether it did."""
        if self.is_on_host or "out of memory" not in str(error):
            return False
        self.is_on_host = True
        for shadow in list(self._known.values()):
            shadow.values = None if shadow.values is None else shadow.values.cpu()
        return True

    def with_room(__self, __call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return __call(*args, **kwargs)
        except RuntimeError as error:
            if not __self.make_room(error):
                raise
        return __call(*args, **kwargs)

    def end_update(self) -> None:
        """What the training overwrites starts afresh. Constants, such as a table that a cast rounded, stay."""
        self.update += 1
        for shadow in list(self._known.values()):
            if shadow.is_overwritten or shadow.anchors:
                _reset(shadow)

    def drop_stale(self) -> None:
        """Call it before and after a stretch that is not probed: it forgets each storage that has changed between."""
        for storage, shadow in list(self._known.items()):
            if shadow.values is not None:
                now = sample(torch.empty(0, dtype=shadow.dtype, device=storage.device).set_(storage))
                if shadow.fingerprint is not None and not np.array_equal(now, shadow.fingerprint):
                    _reset(shadow)
                shadow.fingerprint = now if shadow.values is not None else None


def _reset(shadow: Shadow) -> None:
    shadow.values, shadow.lineage, shadow.fingerprint = None, Lineage(cast_at=shadow.lineage.cast_at), None
    shadow.phase, shadow.anchors, shadow.is_overwritten = Phase.OTHER, (), False
