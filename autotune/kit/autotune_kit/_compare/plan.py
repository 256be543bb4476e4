"""How a recording is laid on a port: the pairs, and the loading of the weights."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any, Iterable, Iterator, Mapping

from autotune_kit._compare.pairing import Pairing
from autotune_kit._step.arrays import are_two_draws, arranged_like, error
from autotune_kit._step.schema import Call, Side, StoredTensor, Weight
from autotune_kit._step.tracer import CallTracer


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
