"""One forward and backward pass, as statistics of every module call. Knows no framework.

The half-precision pass tries each pin as it goes: a module whose result is off is run again in fp32, and if that
mends it the pass goes on from the mended result. So what lies downstream is not blamed, and a second fault is not
hidden behind the first.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, Callable, Mapping, Sequence

import numpy as np

from autotune_kit._nested import leaves_of, map_leaves, replaced
from autotune_kit._settings import Half

SAMPLE = 512  # elements kept of a tensor, until the batch is judged
WORST = 2.0  # a result of inf is as wrong as one that saturated
NOISE = 10  # epsilons of error that rounding alone explains
DRIFT = 0.15  # the most error that the rounding in a deep model adds up to
MENDED = 4  # times smaller that an error must become


@dataclass(frozen=True)
class Look:
    peak: float  # the largest magnitude in the whole tensor
    sample: Any


@dataclass
class Call:
    path: str
    parent: Call | None
    outputs: list[Look] = field(default_factory=list)
    output_gradients: dict[int, Look] = field(default_factory=dict)
    input_gradients: dict[int, Look] = field(default_factory=dict)
    error: float = 0.0  # of the outputs, against the fp32 pass
    inner_error: float = 0.0  # the largest that a module in it has passed on
    starts_here: bool = False  # in fp32 the same inputs give the right result
    mended: bool = False  # and that result survives the way back to half precision


class Subject(ABC):
    """A network, as the probe needs it from a framework."""

    paths: Sequence[str]  # the candidates
    classes: Mapping[str, str] = {}  # their names, by path
    notes: Sequence[str] = ()  # on what could not be checked
    largest_scale = 2.0**24  # that may be suggested

    def shrink(self, batch: Any) -> bool:
        """After a pass that failed, as for lack of memory: do less from now on, if that is possible."""
        return False

    def rewind_point(self, args: Any, kwargs: Any) -> Callable[[], tuple[Any, Any]]:
        """Taken before a module's call. What it returns gives the arguments with which to repeat that call."""
        return lambda: (args, kwargs)

    @abstractmethod
    def run(self, batch: Any, trace: Trace, *, half: bool, scale: float) -> None:
        """Pass every module call through `trace.watching`, and leave the training's state as it was."""

    @abstractmethod
    def is_float(self, value: Any) -> bool:
        """Whether this is a floating-point tensor with at least one element."""

    @abstractmethod
    def look(self, tensor: Any) -> Look: ...

    @abstractmethod
    def tap(self, tensor: Any, see: Callable[[Any], None], *, alias: bool) -> Any:
        """Show `see` the tensor's gradient; with `alias`, only the part that flows through the returned tensor."""

    @abstractmethod
    def in_fp32(self, path: str, args: Any, kwargs: Any) -> Any:
        """The module's result if it were pinned."""

    @abstractmethod
    def hand_back(self, output: Any) -> Any:
        """What a pinned module's caller would receive."""


class Trace:
    def __init__(self, subject: Subject, half: Half, reference: Trace | None = None, scale: float = 1.0) -> None:
        self.calls: dict[tuple[str, int], Call] = {}  # by path and turn, in the order in which they ended
        self.weight_gradients: dict[str, list[Look]] = {}
        self.result: list[Look] = []  # the loss, or the outputs from which the script computes it
        self._subject, self._half, self._reference, self._scale = subject, half, reference, scale
        self._turns: Counter[str] = Counter()
        self._open: Call | None = None
        self._muted = False
        self._has_ended = False

    def watching(self, path: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._call(path, forward, args, kwargs)

    def _call(self, path: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._muted:
            return forward(*args, **kwargs)
        if self._has_ended:  # activation checkpointing calls modules again during the backward pass
            output = forward(*args, **kwargs)
            is_mended = any(call.mended and call.path == path for call in self.calls.values())
            return self._subject.hand_back(self._in_fp32(path, args, kwargs)) if is_mended else output
        self._turns[path] += 1
        key, call = (path, self._turns[path]), Call(path, self._open)
        args, kwargs = self._tap((args, kwargs), call.input_gradients, alias=True)
        expected = self._reference.calls.get(key) if self._reference else None
        rewind = self._subject.rewind_point(args, kwargs) if expected else None
        self._open = call
        output = forward(*args, **kwargs)
        self._open = call.parent
        call.outputs = self._looks(output)
        if expected and rewind:
            call.error = worst_error(call.outputs, expected.outputs)
            is_drift = call.error < min(DRIFT, MENDED * call.inner_error)
            if call.error > NOISE * self._half.epsilon and not is_drift:
                output = self._try_pin(call, expected, *rewind(), output)
            if call.parent and not call.mended:
                call.parent.inner_error = max(call.parent.inner_error, call.error)
        self.calls[key] = call
        return self._tap(output, call.output_gradients, alias=False)

    @property
    def is_all_nan(self) -> bool:
        return all(math.isnan(look.peak) for look in self.result)

    def end_forward(self, result: Any) -> None:
        self.result = self._looks(result)
        self._has_ended = True

    def see_weights(self, gradients: Sequence[tuple[str, Any]]) -> None:
        """Each gradient, or a look at it, with the path of the module that owns its weight."""
        for path, gradient in gradients:
            if isinstance(gradient, Look) or self._subject.is_float(gradient):
                self.weight_gradients.setdefault(path, []).append(self._unscaled(gradient))

    def _in_fp32(self, path: str, args: Any, kwargs: Any) -> Any:
        with replaced(vars(self), "_muted", True):
            return self._subject.in_fp32(path, args, kwargs)

    def _try_pin(self, call: Call, expected: Call, args: Any, kwargs: Any, output: Any) -> Any:
        exact = self._in_fp32(call.path, args, kwargs)
        call.starts_here = worst_error(self._looks(exact), expected.outputs) < call.error / MENDED
        if not call.starts_here:
            return output
        handed = self._subject.hand_back(exact)
        call.mended = worst_error(self._looks(handed), expected.outputs) < call.error / MENDED
        return handed if call.mended else output

    def _looks(self, value: Any) -> list[Look]:
        return [self._subject.look(leaf) for leaf in leaves_of(value) if self._subject.is_float(leaf)]

    def _tap(self, value: Any, into: dict[int, Look], *, alias: bool) -> Any:
        tapped: dict[int, Any] = {}  # attention asks whether `query is key`

        def see(index: int, gradient: Any) -> None:
            if self._subject.is_float(gradient):
                into[index] = self._unscaled(gradient)

        def tap(leaf: Any) -> Any:
            if self._subject.is_float(leaf) and id(leaf) not in tapped:
                tapped[id(leaf)] = self._subject.tap(leaf, partial(see, len(tapped)), alias=alias)
            return tapped.get(id(leaf), leaf)

        return map_leaves(tap, value)

    def _unscaled(self, gradient: Any) -> Look:
        look = gradient if isinstance(gradient, Look) else self._subject.look(gradient)
        return look if self._scale == 1 else Look(look.peak / self._scale, look.sample / self._scale)


@lru_cache(maxsize=256)
def sample_indices(size: int) -> Any:
    """Spread by the golden ratio, since an even stride can fall on one channel every time."""
    if size <= SAMPLE:
        return np.arange(size)
    return np.sort((np.arange(SAMPLE) * 0.6180339887498949 % 1 * size).astype(np.int64))


def error(seen: Sequence[Look], expected: Sequence[Look]) -> float:
    """Relative, over all these tensors together. It needs no inf: a saturated value is just a wrong one."""
    pairs = [(a, b) for a, b in zip(seen, expected) if math.isfinite(b.peak) and a.sample.shape == b.sample.shape]
    if not all(math.isfinite(a.peak) for a, _ in pairs):
        return WORST
    peak = max((b.peak for _, b in pairs), default=0.0)
    if not peak:
        return 0.0
    of_peak = abs(max(a.peak for a, _ in pairs) - peak) / peak
    wrong = math.sqrt(sum(gap @ gap for gap in (a.sample - b.sample for a, b in pairs)))
    size = math.sqrt(sum(b.sample @ b.sample for _, b in pairs))
    return min(WORST, max(of_peak, wrong / size if size else 0.0))


def worst_error(seen: Sequence[Look], expected: Sequence[Look]) -> float:
    return max((error([a], [b]) for a, b in zip(seen, expected)), default=0.0)


def paired(seen: Mapping[int, Look], expected: Mapping[int, Look]) -> tuple[list[Look], list[Look]]:
    both = [index for index in seen if index in expected]
    return [seen[index] for index in both], [expected[index] for index in both]
