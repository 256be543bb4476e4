"""The port's side: finds out how the reference's batch and weights fit each pass, and then replays it."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import permutations
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from autotune_kit._compare import batch
from autotune_kit._compare.comparer import Comparer
from autotune_kit._compare.pairing import ReplayPlan, pair, sibling_groups
from autotune_kit._compare.session import SECONDS, Session, StepPass
from autotune_kit._step.arrays import error, relation, sample_indices
from autotune_kit._step.framework import Function, Step
from autotune_kit._step.layers import PASSIVE
from autotune_kit._step.schema import HEADER, Difference, Replay, Side, parse_side
from autotune_kit._step.tracer import CallTracer

LARGEST_ROUNDING = 5e-3  # A value that changes more between two passes is random.


class Replaying(Session):
    # These four belong to the pass that is being examined.
    _current: StepPass
    _reference: Side
    _plan: ReplayPlan
    _buffers: list[tuple[Any, Any]]

    def __init__(self, path: str, on_end: Function, recording: str) -> None:
        super().__init__(path, on_end)
        self._recording = recording
        self._arrays: dict[str, Any] = {}
        self._references: list[Side] = []
        self._results: dict[StepPass, tuple[Replay, ReplayPlan, int]] = {}  # with the first call whose gradients count

    def examine(self, current: StepPass, step: Step, own: Sequence[Any]) -> tuple[CallTracer, Sequence[Any]]:
        side, partner = current.side, self._partner(current.side)
        self._current, self._reference = current, self._references[partner]
        if (side.framework, len(step.numbers)) == (self._reference.framework, len(self._reference.numbers)):
            for n in self._reference.varying:
                step.numbers[n] = self._reference.numbers[n]
        fed, arrays = self._choose_batch(step, own)
        own_batch = self._own_batch(own, fed)
        matched = {i: array for i, array in enumerate(own) if fed[i] is not None}
        unequal = batch.unequal_tensors(self.framework, step, matched, arrays) if own_batch else {}
        self._buffers = list(self._plan.random_buffers())
        replaced = {key for each in self.passes.values() for key in each.weights.numbers}
        fresh = (n for key, n in current.weights.numbers.items() if key not in replaced and self._plan.can_load(n))
        own_weights = {number: self.framework.to_numpy(current.weights.tensors[number]) for number in fresh}
        # Whatever depends on an input that is still the port's own then differs between the two passes.
        shifted = [np.roll(array, 1, axis=0) if j is None else array for array, j in zip(arrays, fed)]
        perturbed = self._choose_order(step, shifted) if self._has_choices() else None
        replay = self._replay(step, arrays)
        if replay.other_labels and self._has_labels_from_elsewhere(step, arrays, replay):
            self._plan = replace(self._plan, is_wholly_fed=False)
            replay, perturbed = self._replay(step, arrays), None
        is_steady = not self._faults(replay)[1]
        if replay.differences or not is_steady:  # A pass is slow, and only doubt needs a second.
            perturbed = perturbed or self._replay(step, shifted, is_perturbed=True)
            is_steady |= error(np.array([replay.loss]), np.array([perturbed.loss])) <= self._plan.tolerance
        is_counted_alike = replay.labels or (side.label_count is None) == (self._reference.label_count is None)
        is_whole = replay.has_their_loss_inputs and step.loss_is_whole and is_counted_alike
        side.loss = replay.loss if is_steady and is_whole else None
        plan, pairs = self._plan, sorted({**self._plan.pairing.calls, **self._plan.pairing.fused}.items())
        sources = [plan.pairing.sources.get(number) for number in range(len(side.weights))]
        reordered = {number for i in replay.equivalent for number in side.calls[i].weights}
        layers = {i for i, j in pairs if side.calls[i].weights and self._reference.calls[j].weights}
        result = Replay(
            port=side,
            partner=partner,
            fed=fed,
            pairs=pairs,
            sources=[source.weights if source else [] for source in sources],
            parts=[source.parts if source else 1 for source in sources],
            differences=[each for one in replay.differences for each in self._weighed(one, replay, perturbed)],
            before_loss=replay.before_loss,
            uncompared=sorted(layers - replay.compared),
            loss_calls_agree=replay.loss_calls_agree,
            own_weights={
                number: relation(array, plan.expected(number))
                for number, array in own_weights.items()
                if plan.can_load(number) and number not in reordered
            },
            own_batch=own_batch,
            unequal=unequal,
            labels_differ=bool(replay.other_labels),
            gradients={},
        )
        if side.role == "teacher" and set(result.own_weights.values()) != {"equal"}:
            for earlier, _, _ in self._results.values():  # Another teacher has made a part of those batches.
                earlier.own_batch = None
        current.differing = {each.seen_at for each in result.differences if each.kind != "unchecked"}
        self._results[current] = result, plan, replay.undisturbed_from
        return replay, arrays

    def _partner(self, side: Side) -> int:
        """Returns the reference's pass that trains the same weights, or else its next one."""
        if not self._references:
            with np.load(self._recording, allow_pickle=False) as archive:
                self._arrays = dict(archive)
            first = parse_side(self._arrays[HEADER].tobytes())
            self._references = [first, *first.later]
        taken, ours = {result.partner for result, _, _ in self._results.values()}, set(side.trained)
        free = [
            (each.trained != side.trained, not (ours <= set(each.trained) or ours >= set(each.trained)), number)
            for number, each in enumerate(self._references)
            if number not in taken and each.role == side.role
        ]
        if not free:
            raise LookupError("the recording has no such pass")
        return min(free)[-1]

    def _own_batch(self, own: Sequence[Any], fed: Sequence[int | None]) -> dict[int, str] | None:
        names = {i: self._reference.inputs[j].array or "" for i, j in enumerate(fed) if j is not None}
        is_padded_alike = self._current.side.batch_size == self._reference.batch_size
        if not any(batch.has_same_samples(own[i], self._arrays[name]) for i, name in names.items()):
            return None
        return {i: batch.differing_part(own[i], self._arrays[name], is_padded_alike) for i, name in names.items()}

    def _has_labels_from_elsewhere(self, step: Step, arrays: Sequence[Any], replay: Comparer) -> bool:
        """Whether the labels stay as they are when the batch changes, as those in a global variable do."""
        with suppress(Exception):
            other = self._replay(step, [np.roll(array, 1, axis=0) for array in arrays], is_perturbed=True)
            is_same = other.other_labels and np.array_equal(other.other_labels[0], replay.other_labels[0])
            return bool(is_same) and any(np.ptp(array * 1.0, axis=0).any() for array in arrays)
        return False

    def _choose_batch(self, step: Step, own: Sequence[Any]) -> tuple[list[int | None], list[Any]]:
        """Takes as much of the reference's as makes the calls fit best, or failing that the port's own."""
        side, reference = self._current.side, self._reference
        if side.inputs and reference.inputs and side.inputs[0].own.is_transposed(reference.inputs[0].own):
            reference.samples = reference.samples * side.batch_size // reference.batch_size
        options = []
        for fed in batch.likely_matches(side.inputs, own, reference.inputs) if own else ():
            arrays = [self._input(array, number, j) for number, (array, j) in enumerate(zip(own, fed))]
            with suppress(Exception):
                options.append((self._planned(step, arrays, fed), list(fed), arrays, reference.samples))
        if not options:
            options.append((self._planned(step, own, [None] * len(own)), [None] * len(own), list(own), side.batch_size))
        self._plan, fed_best, arrays, side.samples = max(options, key=lambda option: option[0].pairing.score)
        side.calls = self._plan.survey.calls
        return fed_best, arrays

    def _input(self, own: Any, number: int, j: int | None) -> Any:
        side = self._current.side
        resized = batch.resized(own, side.batch_size, self._reference.samples)
        if j is None:
            return resized
        their = self._reference.inputs[j]
        return batch.converted(self._arrays[their.array or ""], their.own, side.inputs[number].own, len(resized))

    def _planned(self, step: Step, arrays: Sequence[Any], fed: Sequence[int | None]) -> ReplayPlan:
        survey = self.survey(self._current, step, arrays)
        pairing = pair(replace(self._current.side, calls=survey.calls), self._reference)
        tolerance = max(self._current.side.tolerance, self._reference.tolerance)
        is_fed = any(j is not None for j in fed)
        return ReplayPlan(survey, self._reference, self._arrays, pairing, tolerance, is_fed, is_fed and None not in fed)

    def _has_choices(self) -> bool:
        """Whether the order of siblings is open, or how to go on from an output of another size."""
        calls = ((self._current.side.calls[i], self._reference.calls[j]) for i, j in self._plan.pairing.calls.items())
        outputs = ((ours.output, theirs.output) for ours, theirs in calls if ours.family not in PASSIVE)
        is_resized = any(a and b and a.size != b.size for a, b in outputs)
        return is_resized or any(map(sibling_groups, (self._current.side, self._reference)))

    def _choose_order(self, step: Step, arrays: Sequence[Any]) -> Comparer:
        """One side may compute q, k and v in another order than the other, which only their use shows."""
        try:
            best = self._replay(step, arrays, is_perturbed=True)
        except Exception:  # The script's code cannot go on from an output of another size.
            self._plan = replace(self._plan, resizes=False)
            best = self._replay(step, arrays, is_perturbed=True)
        lengths = {len(group) for side in (self._current.side, self._reference) for group in sibling_groups(side)}
        chosen: list[Sequence[int]] = []
        for length in sorted(lengths & {2, 3}):
            earlier = chosen
            for order in list(permutations(range(length)))[1:]:
                if self._faults(best) == (0, False):
                    break
                kept = self._plan
                self._plan = replace(kept, pairing=pair(self._current.side, self._reference, [*earlier, order]))
                with suppress(Exception):
                    other = self._replay(step, arrays, is_perturbed=True)
                    if self._faults(other) < self._faults(best):
                        best, chosen, kept = other, [*earlier, order], self._plan
                self._plan = kept
        return best

    def _faults(self, comparer: Comparer) -> tuple[int, bool]:
        losses = [np.array([loss or 0.0]) for loss in (comparer.loss, self._reference.loss)]
        return sum(each.kind == "wiring" for each in comparer.differences), error(*losses) > self._plan.tolerance

    def _replay(self, step: Step, arrays: Sequence[Any], *, is_perturbed: bool = False) -> Comparer:
        self._plan.load(self._plan.pairing.sources)
        for tensor, array in self._buffers:
            self.framework.overwrite(tensor, array)
        replay = Comparer(self._plan, is_perturbed=is_perturbed)
        replay.trace(step, arrays, gradients=not is_perturbed)
        return replay

    def _weighed(self, difference: Difference, replay: Comparer, perturbed: Comparer | None) -> list[Difference]:
        """A difference counts only if it is well above what rounding and random values change at that place."""
        pairs = zip(replay.samples[difference.seen_at], (perturbed or replay).samples.get(difference.seen_at, ()))
        spread = max((error(a, b) if a.shape == b.shape else 1.0 for a, b in pairs), default=0.0)
        if spread <= self._plan.tolerance or (difference.error or 0) > 10 * spread:
            return [difference]
        is_rounding = spread < LARGEST_ROUNDING and difference.error is not None
        return [] if is_rounding else [replace(difference, kind="unchecked")]

    def see_gradient(self, current: StepPass, number: int, gradient: Any) -> None:
        result, plan, _ = self._results[current]
        source, key = plan.pairing.sources.get(number), id(current.weights.tensors[number])
        theirs = [plan.reference.weights[other] for other in source.weights] if source else []
        if not source or not plan.can_load(number) or not all(weight.gradient for weight in theirs):
            return
        for each, (_, _, first) in self._results.items():  # An earlier pass may have added to the gradient.
            weight = each.side.weights[each.weights.numbers[key]] if key in each.weights.numbers else None
            if weight and (each is current or each.repeats) and weight.position < first:
                return
        sampled = [np.full(weight.shape, np.nan, np.float32) for weight in theirs]
        for array, weight in zip(sampled, theirs):
            array.flat[sample_indices(array.size)] = self._arrays[weight.gradient or ""]
        expected = source.build(sampled, gradient.shape)
        known = ~np.isnan(expected)
        if known.any():
            ours, expected = np.nan_to_num(gradient[known]).astype(np.float64), expected[known].astype(np.float64)
            products = ours * ours, expected * expected, ours * expected
            result.gradients[number] = [float(each.mean()) for each in products]

    def awaits_evaluation(self) -> bool:
        return super().awaits_evaluation() and any(each.role == "evaluation" for each in self._references)

    def scoring_seconds(self) -> float:
        return 8 * SECONDS if any(each.printed for each in self._references) else 0

    def wants_more_updates(self) -> bool:
        """A rate that the script may set by hand is watched for as long as the reference's is known."""
        known = max((group.steps[-1] for group in self._references[0].groups), default=0)
        awaits_rates = self.updates <= known and not all(each.is_scheduled for each in self.optimizers.values())
        lacks_a_pass = self.count("training") < sum(each.role == "training" for each in self._references)
        return super().wants_more_updates() or awaits_rates or lacks_a_pass

    def write(self) -> None:
        if any({1, 2} <= updates for updates in self._inferred_after.values()):
            for result, _, _ in self._results.values():  # A model that runs beside each step may make the targets.
                result.unequal = dict.fromkeys(result.unequal, "")
        Path(self.path).write_text(json.dumps([asdict(result) for result, _, _ in self._results.values()]))
