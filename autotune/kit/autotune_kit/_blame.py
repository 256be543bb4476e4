"""From two traces of one batch to the modules where a fault starts."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Iterator, Sequence

import numpy as np

from autotune_kit._settings import Half
from autotune_kit._trace import MENDED, NOISE, Call, Look, Trace, error, paired, worst_error

FAULT = 1.0  # the least score of a fault that was seen
REMARK = 0.5  # and of a module that is merely near a limit
GRADIENT_NOISE = 0.15  # a few ReLUs that flip already move a gradient by some percent
FP32_NOISE = 2.0**-21
LITTLE_HEADROOM = 8  # times below the largest value
SCALE_HEADROOM = 64  # gradients inside a module are larger than those that we see at its edges


@dataclass(frozen=True)
class Suspect:
    name: str
    score: float
    evidence: str


def blame(half: Trace, exact: Trace, kind: Half) -> list[Suspect]:
    pairs = [(call, exact.calls[key]) for key, call in half.calls.items() if key in exact.calls]
    loss_is_off = _loss_is_off(half, exact)
    suspects = [*_forward(pairs, kind, loss_is_off), *_headroom(pairs, kind)]
    if not loss_is_off:  # or else every gradient is wrong, and none by its own fault
        suspects += _backward(pairs, half, exact, kind)
    return suspects


def suggest_scale(exact: Trace, kind: Half, largest: float) -> float:
    """The largest power of two that leaves room above every gradient."""
    room = kind.largest / SCALE_HEADROOM / (_peak(_gradients(exact)) or 1.0)
    return min(largest, 2.0 ** max(0, round(math.log2(room))))


def gradient_error(half: Trace, exact: Trace) -> float:
    """The mean over the modules, since an adaptive optimizer moves those with small gradients as far as the others."""
    if _loss_is_off(half, exact):
        return 0.0  # it would say nothing of the backward pass
    paths = [path for path in exact.weight_gradients if path in half.weight_gradients]
    errors = [min(1.0, error(half.weight_gradients[path], exact.weight_gradients[path])) for path in paths]
    return sum(errors) / max(1, len(errors))


def _gradients(trace: Trace) -> list[Look]:
    looks = [look for looks in trace.weight_gradients.values() for look in looks]
    for call in trace.calls.values():
        looks += [*call.output_gradients.values(), *call.input_gradients.values()]
    return looks


def _loss_is_off(half: Trace, exact: Trace) -> bool:
    return worst_error(half.result, exact.result) > GRADIENT_NOISE


def _forward(pairs: list[tuple[Call, Call]], kind: Half, loss_is_off: bool) -> Iterator[Suspect]:
    for call, expected in pairs:
        if not call.starts_here:
            continue
        score = 1 + math.log10(call.error / (NOISE * kind.epsilon))
        what = f"its output {_fault(call.outputs, expected.outputs, kind)}"
        span = next((outer for outer in _callers(call) if outer.mended), None)
        if call.mended:
            yield Suspect(call.path, score, f"{what}; run in fp32, it is right")
            yield from _around(call, score / 10)
        elif span:
            below_span = 0.9 * (1 + math.log10(span.error / (NOISE * kind.epsilon)))
            yield Suspect(call.path, below_span, f"{what}; the pin must also cover what reads it, as {span.path} does")
        else:
            yield Suspect(call.path, score if loss_is_off else 0.3, f"{what}; what reads it must be in fp32 too")


def _headroom(pairs: list[tuple[Call, Call]], kind: Half) -> Iterator[Suspect]:
    highest = 0.0
    for call, expected in pairs:
        peak = _peak(expected.outputs)
        if kind.largest / LITTLE_HEADROOM < peak <= kind.largest and peak > 2 * highest:  # it grew here
            evidence = f"its output reaches {peak:.3g}, a headroom of {kind.largest / peak:.1f} times in {kind.name}"
            yield Suspect(call.path, 0.5 + 0.4 * peak / kind.largest, evidence)
            yield from _around(call, 0.4)
        highest = max(highest, peak)


def _backward(pairs: list[tuple[Call, Call]], half: Trace, exact: Trace, kind: Half) -> Iterator[Suspect]:
    received = {id(call): paired(call.output_gradients, expected.output_gradients) for call, expected in pairs}
    arriving = {key: worst_error(*looks) for key, looks in received.items()}
    worst_arriving: dict[str, float] = {}  # a weight's gradient sums over all the calls of its module
    passed_on: dict[int, list[tuple[list[Look], list[Look]]]] = {}
    for call, expected in pairs:
        worst_arriving[call.path] = max(worst_arriving.get(call.path, 0.0), arriving[id(call)])
        passed_on.setdefault(id(call), []).append(paired(call.input_gradients, expected.input_gradients))
        passed_on.setdefault(id(call.parent), []).append(received[id(call)])
    explained: set[int] = set()
    for call, _ in pairs:  # children end before their parents
        if id(call) in explained or call.mended or not call.output_gradients:
            continue
        produced = passed_on[id(call)]
        if worst_arriving[call.path] <= max(arriving[id(call)], GRADIENT_NOISE / MENDED):
            produced.append((half.weight_gradients.get(call.path, []), exact.weight_gradients.get(call.path, [])))
        seen, wanted = max(produced, key=lambda looks: error(*looks))
        wrong = error(seen, wanted)
        if wrong > max(GRADIENT_NOISE, NOISE * kind.epsilon * MENDED, arriving[id(call)] * MENDED):
            is_fault = _size_is_off(seen, wanted) and not _is_rounded_zero(seen, wanted, received[id(call)][1], kind)
            score = FAULT + math.log10(wrong / GRADIENT_NOISE) if is_fault else 0.45
            yield Suspect(call.path, score, f"it receives a sound gradient, and its own {_fault(seen, wanted, kind)}")
            yield from _around(call, score / 2)  # a gradient out of range is lost again as it leaves the pin
            explained.update(map(id, [call, *_callers(call)]))
    last = next((call for call, _ in reversed(pairs) if arriving[id(call)] > GRADIENT_NOISE), None)
    if last and not explained:
        yield Suspect(last.path, 0.5, f"the gradient that it receives {_fault(*received[id(last)], kind)}")


def _size_is_off(seen: Sequence[Look], expected: Sequence[Look]) -> bool:
    """A ReLU or a router that flips gives other values of the same size, in any precision."""
    sizes = ((_peak(seen), _peak(expected)), (_norm(seen), _norm(expected)))
    return not (_is_finite(seen) and all(wanted / 2 <= size <= wanted * 2 for size, wanted in sizes))


def _is_rounded_zero(seen: Sequence[Look], expected: Sequence[Look], received: Sequence[Look], kind: Half) -> bool:
    """Where a gradient's terms cancel, each pass leaves only its own rounding."""
    is_small = _is_finite(seen) and _peak(seen) < NOISE * kind.epsilon * _peak(received)
    return is_small and _peak(expected) < max(_peak(seen), FP32_NOISE * _peak(received))


def _is_finite(looks: Sequence[Look]) -> bool:
    return all(math.isfinite(look.peak) for look in looks)


def _norm(looks: Sequence[Look]) -> float:
    return math.sqrt(sum(look.sample @ look.sample for look in looks))


def _around(call: Call, score: float) -> Iterator[Suspect]:
    for depth, outer in enumerate(_callers(call), start=1):
        yield Suspect(outer.path, score / depth, f"it contains {call.path}")


def _callers(call: Call) -> Iterator[Call]:
    while call.parent:
        call = call.parent
        yield call


def _peak(looks: Sequence[Look]) -> float:
    return max((look.peak for look in looks if math.isfinite(look.peak)), default=0.0)


def _fault(seen: Sequence[Look], expected: Sequence[Look], kind: Half) -> str:
    if _peak(expected) > kind.largest:
        return f"overflows: it reaches {_peak(expected):.3g}, and {kind.name} ends at {kind.largest:g}"
    if not _is_finite(seen):
        return f"is inf or NaN in {kind.name}"
    alike = [(a.sample, b.sample) for a, b in zip(seen, expected) if a.sample.shape == b.sample.shape]
    lost = sum(np.count_nonzero((a == 0) & (b != 0)) for a, b in alike)
    share = lost / max(1, sum(np.count_nonzero(b) for _, b in alike))
    if share > 0.25 and _peak(expected) < kind.smallest / kind.epsilon:
        return f"underflows: {share:.0%} of it becomes 0 in {kind.name}"
    wrong = worst_error(seen, expected)
    return f"is off by {'over 100%' if wrong > 1 else format(wrong, '.0%')} in {kind.name}"
