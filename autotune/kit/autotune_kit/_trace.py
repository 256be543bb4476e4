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

from autotune_kit._nested import map_leaves
from autotune_kit._settings import Half

SAMPLE = 512  # elements kept of a tensor, until the batch is judged
WORST = 2.0  # a result of inf is as wrong as one that saturated
NOISE = 10  # epsilons of error that rounding alone explains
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
    starts_here: bool = False  # in fp32 the same inputs give the right result
    mended: bool = False  # and that result survives the way back to half precision


class Subject(ABC):
    """A network, as the probe needs it from a framework."""

    paths: Sequence[str]  # the candidates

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
        self.loss = math.nan
        self._subject, self._half, self._reference, self._scale = subject, half, reference, scale
        self._turns: Counter[str] = Counter()
        self._open: Call | None = None
        self._muted = False

    def watching(self, path: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: self._call(path, forward, args, kwargs)

    def _call(self, path: str, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._muted:
            return forward(*args, **kwargs)
        self._turns[path] += 1
        key, call = (path, self._turns[path]), Call(path, self._open)
        args, kwargs = self._tap((args, kwargs), call.input_gradients, alias=True)
        self._open = call
        output = forward(*args, **kwargs)
        self._open = call.parent
        call.outputs = self._looks(output)
        expected = self._reference.calls.get(key) if self._reference else None
        if expected:
            call.error = worst_error(call.outputs, expected.outputs)
            if call.error > NOISE * self._half.epsilon:
                output = self._try_pin(call, expected, args, kwargs, output)
        self.calls[key] = call
        return self._tap(output, call.output_gradients, alias=False)

    def end_forward(self, loss: Any) -> None:
        self.loss = float(self._subject.look(loss).sample.mean())
        self._muted = True  # activation checkpointing calls modules again during the backward pass

    def see_weights(self, gradients: Sequence[tuple[str, Any]]) -> None:
        """Each gradient with the path of the module that owns its weight."""
        for path, gradient in gradients:
            if self._subject.is_float(gradient):
                self.weight_gradients.setdefault(path, []).append(self._unscaled(gradient))

    def _try_pin(self, call: Call, expected: Call, args: Any, kwargs: Any, output: Any) -> Any:
        self._muted = True
        exact = self._subject.in_fp32(call.path, args, kwargs)
        self._muted = False
        call.starts_here = worst_error(self._looks(exact), expected.outputs) < call.error / MENDED
        if not call.starts_here:
            return output
        handed = self._subject.hand_back(exact)
        call.mended = worst_error(self._looks(handed), expected.outputs) < call.error / MENDED
        return handed if call.mended else output

    def _looks(self, value: Any) -> list[Look]:
        leaves: list[Any] = []

        def note(leaf: Any) -> Any:
            leaves.append(leaf)
            return leaf

        map_leaves(note, value)
        return [self._subject.look(leaf) for leaf in leaves if self._subject.is_float(leaf)]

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
        look = self._subject.look(gradient)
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
