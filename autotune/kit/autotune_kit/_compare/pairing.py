"""Finds which call and weight of the port stands for which of the reference's, by sizes and order, and loads it."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, Callable, Hashable, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from autotune_kit._step.arrays import are_two_draws, arranged_like, error, squeezed, with_shape
from autotune_kit._step.layers import PASSIVE
from autotune_kit._step.schema import Call, Side, StoredTensor, Weight, size_of
from autotune_kit._step.tracer import CallTracer

ALIKE = 20  # the least score of two calls whose main weights have one shape


class Signature(NamedTuple):
    family: str
    weights: tuple[tuple[int, ...], ...]  # the main one first
    input: int
    output: int
    has_siblings: bool


@dataclass
class Source:
    """The reference's weights that make one of the port's: joined along the first axis, or one part of one."""

    weights: list[int]
    part: int = 0
    parts: int = 1
    transposed: bool = False

    def build(self, arrays: Sequence[Any], shape: Sequence[int]) -> Any:
        if len(arrays) > 1:
            arrays = [np.concatenate(arrays)]
        array = np.split(arrays[0], self.parts)[self.part] if self.parts > 1 else arrays[0]
        array = with_shape(array, shape)
        return array.T if self.transposed else array


@dataclass
class Pairing:
    calls: dict[int, int] = field(default_factory=dict)  # the port's to the reference's
    fused: dict[int, int] = field(default_factory=dict)  # they share an input, and one does the work of several
    sources: dict[int, Source] = field(default_factory=dict)
    score: int = 0


def sibling_groups(side: Side) -> list[list[int]]:
    """Returns the calls with weights of one shape that take the same input, so that their order tells nothing."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, call in enumerate(side.calls):
        if call.weights:
            first = index if call.shares_input_with is None else call.shares_input_with
            groups[first, _shapes(side, call)[0]].append(index)
    return [group for group in groups.values() if len(group) > 1]


def pair(port: Side, reference: Side, orders: Sequence[Sequence[int]] = ()) -> Pairing:
    """Each of `orders` rearranges the groups of siblings of its length."""
    sides = port, reference
    order = [list(range(len(side.calls))) for side in sides]
    for permutation in orders:
        groups = [[group for group in sibling_groups(side) if len(group) == len(permutation)] for side in sides]
        which = 0 if groups[0] else 1
        for group in groups[which]:
            for slot, source in zip(group, permutation):
                order[which][slot] = group[source]
    ours, theirs = _signatures(port), _signatures(reference)
    pairing = Pairing()

    def align(score: Callable[[Signature, Signature], int], free: Sequence[Sequence[int]]) -> bool:
        found = _align([ours[index] for index in free[0]], [theirs[index] for index in free[1]], score)
        pairing.calls.update((free[0][i], free[1][j]) for i, j in found)
        return bool(found)

    def unpaired() -> list[list[int]]:
        taken = {*pairing.calls, *pairing.fused}, {*pairing.calls.values(), *pairing.fused.values()}
        return [[index for index in order[side] if index not in taken[side]] for side in (0, 1)]

    align(_score, order)
    if not orders:
        _follow_names(port, reference, pairing)
    while align(_score_if_equal, unpaired()):  # branches that the two sides run in another order
        pass
    taken = set(pairing.calls.values())
    for i, j in sorted(pairing.calls.items()):  # and the activations on those branches
        while ours[i + 1 : i + 2] == theirs[j + 1 : j + 2] != [] and i + 1 not in pairing.calls and j + 1 not in taken:
            i, j = i + 1, j + 1
            pairing.calls[i] = j
            taken.add(j)
    _match_weights(port, reference, pairing, order)
    sourced = set(pairing.sources), {number for source in pairing.sources.values() for number in source.weights}
    unmatched = [
        [index for index in free if not sourced[side].issuperset(sides[side].calls[index].weights)]
        for side, free in enumerate(unpaired())
    ]
    align(_score_if_related, unmatched)
    pairing.score = sum(_score(ours[i], theirs[j]) for i, j in pairing.calls.items())
    return pairing


def _shape(weight: Weight) -> tuple[int, ...]:
    return tuple(sorted(squeezed(weight.shape)))


def _shapes(side: Side, call: Call) -> tuple[tuple[int, ...], ...]:
    return tuple(sorted((_shape(side.weights[number]) for number in call.weights), key=size_of, reverse=True))


def _signatures(side: Side) -> list[Signature]:
    siblings = {index for group in sibling_groups(side) for index in group}
    sizes = [(call.input.size if call.input else 0, call.output.size if call.output else 0) for call in side.calls]
    return [Signature(call.family, _shapes(side, call), *sizes[i], i in siblings) for i, call in enumerate(side.calls)]


def _score(a: Signature, b: Signature) -> int:
    related, sizes = a.family == b.family, (a.input == b.input) + (a.output == b.output)
    if a.weights and b.weights:
        if a.weights == b.weights or (related and a.weights[0] == b.weights[0]):
            return ALIKE + 4 * ((a.weights == b.weights) + related) + 2 * sizes + 3 * (a.has_siblings == b.has_siblings)
        return 0
    if a.weights or b.weights:
        return 3 if related and sizes == 2 else 0  # a norm without its scale and shift
    if related:
        return 2 + sizes
    return int(sizes == 2 and not {a.family, b.family} & {*PASSIVE, "loss"})


def _score_if_equal(a: Signature, b: Signature) -> int:
    return _score(a, b) if a.weights and a[1:4] == b[1:4] else 0


def _score_if_related(a: Signature, b: Signature) -> int:
    return 1 + (a.input == b.input) + (a.output == b.output) if a.family == b.family else 0


def _align(
    ours: Sequence[Signature], theirs: Sequence[Signature], score: Callable[[Signature, Signature], int]
) -> list[tuple[int, int]]:
    """Finds the order-keeping pairs with the highest total. `difflib` would shift equal blocks past a fault."""
    kinds = {signature: number for number, signature in enumerate(dict.fromkeys(theirs))}
    columns = [kinds[signature] for signature in theirs]
    scores = {signature: np.array([score(signature, kind) for kind in kinds], np.int32) for signature in set(ours)}
    best, choices = np.zeros(len(theirs) + 1, np.int32), []
    for signature in reversed(ours):  # from the end, so that among equals the earliest pair
        gain = scores[signature][columns]
        paired, skipped = np.where(gain > 0, best[1:] + gain, -1), best[:-1]
        row = np.maximum.accumulate(np.maximum(paired, skipped)[::-1])[::-1]
        choices.append((np.packbits(row == paired), np.packbits(row == skipped)))
        best = np.append(row, np.int32(0))
    pairs, j = [], 0
    for i, packed in enumerate(reversed(choices)):
        pairs_here, skips_here = (np.unpackbits(each) for each in packed)
        while j < len(theirs) and not (pairs_here[j] or skips_here[j]):
            j += 1
        if j < len(theirs) and pairs_here[j]:
            pairs.append((i, j))
            j += 1
    return pairs


def _follow_names(port: Side, reference: Side, pairing: Pairing) -> None:
    """Pairs by name if the port kept every one. Names then tell equal branches apart, and pair other shapes."""
    ours, theirs = ([(call.path, call.name) for call in side.calls] for side in (port, reference))
    if ours == theirs and port.framework == reference.framework:
        pairing.calls = dict(enumerate(range(len(ours))))
        return
    named: list[dict[Any, list[int]]] = [defaultdict(list), defaultdict(list)]
    for calls, side in zip(named, (port, reference)):
        for index, call in enumerate(side.calls):
            if call.weights:
                calls[call.path, _shapes(side, call)].append(index)
    if named[0].keys() == named[1].keys():
        by_name = {i: j for key, calls in named[0].items() for i, j in zip(calls, named[1][key])}
        taken = set(by_name.values())
        pairing.calls = {**{i: j for i, j in pairing.calls.items() if j not in taken}, **by_name}


def _match_weights(port: Side, reference: Side, pairing: Pairing, order: Sequence[Sequence[int]]) -> None:
    """Matches within each pair of calls, and then what is left: fused layers, and weights that no leaf holds."""
    held: list[set[int]] = [set(), set()]
    for i, j in pairing.calls.items():
        ours, theirs = port.calls[i].weights, reference.calls[j].weights
        _match_in_order(port, reference, ours, theirs, pairing)
        held[0].update(ours)
        held[1].update(theirs)
    left = []
    for side, calls, taken in zip((port, reference), order, held):
        in_calls = dict.fromkeys(number for index in calls for number in side.calls[index].weights)
        place = {n: slot for slot, index in reversed(list(enumerate(calls))) for n in side.calls[index].weights}
        numbers = [*(number for number in range(len(side.weights)) if number not in in_calls), *in_calls]
        free = (number for number in numbers if number not in taken)
        left.append(sorted(free, key=lambda number: place.get(number, side.weights[number].position)))
    for whole, parts in _splits(reference, port, left[1], left[0]):
        pairing.sources.update((number, Source([whole], at, len(parts))) for at, number in enumerate(parts))
    for whole, parts in _splits(port, reference, left[0], left[1]):
        pairing.sources[whole] = Source(parts)
    _match_in_order(port, reference, left[0], left[1], pairing)
    first_of = {call.weights[0]: j for j, call in enumerate(reference.calls) if call.weights}
    for i, call in enumerate(port.calls):
        source = pairing.sources.get(call.weights[0]) if call.weights and i not in pairing.calls else None
        if source and (source.parts > 1 or len(source.weights) > 1) and source.weights[0] in first_of:
            pairing.fused[i] = first_of[source.weights[0]]


def _match_in_order(port: Side, reference: Side, ours: Sequence[int], theirs: Sequence[int], pairing: Pairing) -> None:
    free = list(theirs)
    for same_name in (True, False):
        for number in ours:
            weight = port.weights[number]
            for other in free if number not in pairing.sources else ():
                candidate = reference.weights[other]
                if _shape(candidate) == _shape(weight) and _role(candidate, same_name) == _role(weight, same_name):
                    pairing.sources[number] = Source([other])
                    free.remove(other)
                    break


def _role(weight: Weight, exactly: bool) -> str:
    return {"gamma": "weight", "beta": "bias"}.get(weight.name, weight.name) if exactly else ""


def _splits(fused: Side, split: Side, wholes: list[int], parts: list[int]) -> list[tuple[int, list[int]]]:
    """Finds each weight that is two to four of the other side's, end to end, and takes them out of both lists."""
    found = []
    owners: dict[int, set[int]] = {}  # a bias is split only as its matrix was
    for number in sorted(wholes, key=lambda number: len(fused.weights[number].shape) < 2):
        whole = fused.weights[number]
        if not whole.shape or any(split.weights[each].shape == whole.shape for each in parts):
            continue
        for count in (2, 3, 4):
            shape = [whole.shape[0] / count, *whole.shape[1:]]
            run = [each for each in parts if split.weights[each].shape == shape]
            if len(shape) == 1:
                run = [each for each in run if split.weights[each].position in owners.get(whole.position, ())]
            if len(run) >= count:
                found.append((number, run[:count]))
                owners.setdefault(whole.position, {split.weights[each].position for each in run[:count]})
                wholes.remove(number)
                parts[:] = [each for each in parts if each not in run[:count]]
                break
    return found


@dataclass
class ReplayPlan:
    """What a pass of the port needs of the recording. Calls are numbered as in `survey`."""

    survey: CallTracer
    reference: Side
    arrays: Mapping[str, Any]
    pairing: Pairing
    tolerance: float
    is_fed: bool  # any input is the reference's
    is_wholly_fed: bool
    resizes: bool = True  # go on from the reference's output even where it has another shape

    def array(self, value: StoredTensor | None) -> Any:
        return self.arrays[value.array] if value and value.array else None

    def can_load(self, number: int) -> bool:
        source = self.pairing.sources.get(number)
        return source is not None and all(self.reference.weights[other].array for other in source.weights)

    def expected(self, number: int) -> Any:
        """Returns the reference's values for one of the port's weights."""
        source = self.pairing.sources[number]
        arrays = [self.arrays[self.reference.weights[other].array or ""] for other in source.weights]
        return source.build(arrays, self.survey.weights.tensors[number].shape)

    def load(self, numbers: Iterable[int]) -> None:
        for number in filter(self.can_load, numbers):
            self.survey.framework.overwrite(self.survey.weights.tensors[number], self.expected(number))

    def random_buffers(self) -> Iterator[tuple[Any, Any]]:
        """Yields the port's with the reference's values. A buffer that is computed or loaded is left to be compared."""
        framework = self.survey.framework
        for name, tensor in self.survey.buffers.items():
            ours, theirs = framework.to_numpy(tensor), self.arrays.get(self.reference.buffers.get(name) or "")
            if theirs is not None and theirs.shape == ours.shape:
                is_spectral_norm = name.endswith(("_u", "_v"))  # Each pass moves its vectors.
                if is_spectral_norm or (are_two_draws(ours, theirs) and not framework.is_loaded(tensor)):
                    yield tensor, theirs

    def transpose(self, call: Call) -> bool:
        """Transposes the call's square matrices, whose shape does not show which way round they are kept."""
        sources, described = self.pairing.sources, self.survey.weights.described
        square = [n for n in call.weights if n in sources and described[n].shape == described[n].shape[:1] * 2]
        for number in square:
            sources[number].transposed ^= True
        self.load(square)
        return bool(square)

    def has_their_weights(self, ours: Call, theirs: Call) -> bool:
        trained = [number for number in ours.weights if self.survey.weights.described[number].trainable]
        if not all(map(self.can_load, trained)):
            return False
        sources = (self.pairing.sources[number] for number in ours.weights if number in self.pairing.sources)
        loaded = {other for source in sources for other in source.weights}
        return all(number in loaded or not self.reference.weights[number].trainable for number in theirs.weights)

    def is_equal(self, seen: Any, expected: Any) -> bool:
        if expected is None or expected.size != seen.size:
            return False
        return error(seen, arranged_like(expected, seen, self.tolerance)) <= self.tolerance

    def unmatched(self) -> tuple[Counter[tuple[int, bool]], Counter[tuple[int, bool]]]:
        """Returns `_unmatched` for the port and for the reference."""
        loaded = {other for source in self.pairing.sources.values() for other in source.weights}
        ours = _unmatched(self.survey.calls, self.survey.weights.described, set(self.pairing.sources))
        return ours, _unmatched(self.reference.calls, self.reference.weights, loaded)


def _unmatched(calls: list[Call], weights: list[Weight], matched: set[int]) -> Counter[tuple[int, bool]]:
    """Counts the differences that one side's own weights explain, by the call before and whether that is unpaired."""
    gaps: Counter[tuple[int, bool]] = Counter()
    in_leaves = {number for call in calls for number in call.weights}
    for position, call in enumerate(calls):
        gaps[position, True] += any(n not in matched and weights[n].trainable for n in call.weights)
    for number, weight in enumerate(weights):
        if number not in matched and number not in in_leaves and weight.trainable:
            gaps.update([(weight.position, False), (weight.position, True)])
    return gaps
