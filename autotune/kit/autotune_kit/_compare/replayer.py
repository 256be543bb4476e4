"""The port's side: finds out how the reference's batch and weights fit it, and then replays the update."""

from __future__ import annotations

import json
from dataclasses import asdict, replace
from itertools import permutations
from pathlib import Path
from typing import Any, Callable, Sequence

import numpy as np

from autotune_kit._compare import batch
from autotune_kit._compare.arrays import error
from autotune_kit._compare.comparer import Comparer
from autotune_kit._compare.framework import Step
from autotune_kit._compare.layers import PASSIVE
from autotune_kit._compare.model import HEADER, Difference, Replay, Side
from autotune_kit._compare.pairing import pair, sibling_groups
from autotune_kit._compare.plan import Plan
from autotune_kit._compare.session import Session
from autotune_kit._compare.tracer import Tracer
from autotune_kit._trace import sample_indices

EXACT_TOLERANCE = 5e-5
ROUGH_TOLERANCE = 1e-2  # where either side has half-precision arithmetic


class Replaying(Session):
    _plan: Plan
    _result: Replay

    def __init__(self, recording: str, path: str, on_end: Callable[[Session, BaseException | None], None]) -> None:
        super().__init__(on_end)
        self._recording, self._path = recording, path
        self._undisturbed_from = 0

    def examine(self, step: Step, own: Sequence[Any]) -> None:
        with np.load(self._recording, allow_pickle=False) as archive:
            self._arrays = dict(archive)
        self._reference = Side.from_json(self._arrays[HEADER].tobytes())
        fed, arrays = self._choose_batch(step, own)
        # Whatever depends on an input that is still the port's own then differs between the rehearsal and the replay.
        shifted = [np.roll(array, 1, axis=0) if j is None else array for array, j in zip(arrays, fed)]
        rehearsal = self._choose_order(step, shifted) if self._has_choices() else None
        self._load_weights()
        replay = Comparer(self._plan)
        replay.trace(step, self.tensors(step, arrays), gradients=True)
        self._undisturbed_from = replay.undisturbed_from
        is_in_doubt = replay.differences or self._faults(replay)[1]  # a pass is slow, and only doubt needs a second
        rehearsal = rehearsal or (self.required(self._rehearse(step, shifted)) if is_in_doubt else replay)
        is_steady = error(np.array([replay.loss]), np.array([rehearsal.loss])) <= self._plan.tolerance
        self.side.loss = replay.loss if is_steady and replay.has_their_loss_inputs and step.loss_is_whole else None
        pairing = self._plan.pairing
        sources = [pairing.sources.get(number) for number in range(len(self.side.weights))]
        self._result = Replay(
            port=self.side,
            fed=fed,
            pairs=sorted({**pairing.calls, **pairing.fused}.items()),
            sources=[source.weights if source else [] for source in sources],
            parts=[source.parts if source else 1 for source in sources],
            differences=[self._unless_random(each, replay, rehearsal) for each in replay.differences],
            before_loss=replay.before_loss,
            compared=replay.compared,
            loss_calls_agree=replay.loss_calls_agree,
            gradients={},
        )

    def _choose_batch(self, step: Step, own: Sequence[Any]) -> tuple[list[int | None], list[Any]]:
        """As much of the reference's as makes the calls fit best. Failing that, the port's own."""
        side, reference = self.side, self._reference
        if side.inputs and reference.inputs and batch.is_transposed(side.inputs[0].own, reference.inputs[0].own):
            reference.samples = reference.samples * side.batch_size // reference.batch_size
        options = []
        for fed in batch.likely_matches(side.inputs, own, reference.inputs):
            arrays = [self._input(array, number, j) for number, (array, j) in enumerate(zip(own, fed))]
            tracer = self.survey(step, arrays) if own else None
            if tracer:
                options.append((self._planned(tracer, fed), list(fed), arrays, reference.samples))
        if not options:
            survey = self.required(self.survey(step, own))
            options.append((self._planned(survey, [None] * len(own)), [None] * len(own), list(own), side.batch_size))
        self._plan, fed_best, arrays, side.samples = max(options, key=lambda option: option[0].pairing.score)
        side.calls = self._plan.survey.calls
        return fed_best, arrays

    def _input(self, own: Any, number: int, j: int | None) -> Any:
        resized = batch.resized(own, self.side.batch_size, self._reference.samples)
        if j is None:
            return resized
        their = self._reference.inputs[j]
        return batch.converted(self._arrays[their.array or ""], their.own, self.side.inputs[number].own, len(resized))

    def _planned(self, survey: Tracer, fed: Sequence[int | None]) -> Plan:
        pairing = pair(replace(self.side, calls=survey.calls), self._reference)
        tolerance = EXACT_TOLERANCE if self.side.exact and self._reference.exact else ROUGH_TOLERANCE
        is_fed = any(j is not None for j in fed)
        return Plan(survey, self._reference, self._arrays, pairing, tolerance, is_fed, is_fed and None not in fed)

    def _has_choices(self) -> bool:
        """Of the order of siblings, or of how to go on from an output of another size."""
        calls = ((self.side.calls[i], self._reference.calls[j]) for i, j in self._plan.pairing.calls.items())
        outputs = ((ours.output, theirs.output) for ours, theirs in calls if ours.family not in PASSIVE)
        is_resized = any(a and b and a.size != b.size for a, b in outputs)
        return is_resized or any(map(sibling_groups, (self.side, self._reference)))

    def _choose_order(self, step: Step, arrays: Sequence[Any]) -> Comparer:
        """One side may compute q, k and v in another order than the other, which only their use shows."""
        best = self._rehearse(step, arrays)
        if best is None:
            self._plan = replace(self._plan, resizes=False)
            best = self.required(self._rehearse(step, arrays))
        lengths = {len(group) for side in (self.side, self._reference) for group in sibling_groups(side)}
        chosen: list[Sequence[int]] = []
        for length in sorted(lengths & {2, 3}):
            earlier = chosen
            for order in list(permutations(range(length)))[1:]:
                if self._faults(best) == (0, False):
                    break
                kept = self._plan
                self._plan = replace(kept, pairing=pair(self.side, self._reference, [*earlier, order]))
                other = self._rehearse(step, arrays)
                if other and self._faults(other) < self._faults(best):
                    best, chosen = other, [*earlier, order]
                else:
                    self._plan = kept
        return best

    def _faults(self, comparer: Comparer) -> tuple[int, bool]:
        losses = [np.array([loss or 0.0]) for loss in (comparer.loss, self._reference.loss)]
        return sum(each.kind == "wiring" for each in comparer.differences), error(*losses) > self._plan.tolerance

    def _rehearse(self, step: Step, arrays: Sequence[Any]) -> Comparer | None:
        self._load_weights()
        return self.attempt(Comparer(self._plan), step, arrays)

    def _load_weights(self) -> None:
        self._plan.load(list(self._plan.pairing.sources))

    def _unless_random(self, difference: Difference, replay: Comparer, rehearsal: Comparer) -> Difference:
        pairs = zip(replay.samples[difference.seen_at], rehearsal.samples.get(difference.seen_at, ()))
        is_random = any(a.shape != b.shape or error(a, b) > self._plan.tolerance for a, b in pairs)
        return replace(difference, kind="unchecked") if is_random else difference

    def see_gradient(self, number: int, gradient: Any) -> None:
        source = self._plan.pairing.sources.get(number)
        theirs = [self._reference.weights[other] for other in source.weights] if source else []
        if not source or self.side.weights[number].position < self._undisturbed_from:
            return
        if not self._plan.can_load(number) or not all(weight.gradient for weight in theirs):
            return
        sampled = [np.full(weight.shape, np.nan, np.float32) for weight in theirs]
        for array, weight in zip(sampled, theirs):
            array.flat[sample_indices(array.size)] = self._arrays[weight.gradient or ""]
        expected = source.build(sampled, gradient.shape)
        known = ~np.isnan(expected)
        if known.any():
            ours, expected = np.nan_to_num(gradient[known]).astype(np.float64), expected[known].astype(np.float64)
            products = ours * ours, expected * expected, ours * expected
            self._result.gradients[number] = [float(each.mean()) for each in products]

    def wants_more_updates(self) -> bool:
        """A rate that the script sets by hand cannot be read ahead: go on to where the reference's changes."""
        is_constant = all(each.seen[-1] == each.seen[0] and not each.is_scheduled for each in self.optimizers.values())
        changes = (
            step
            for group in self._reference.groups[:1]
            for step, rate in zip(group.steps, group.rates)
            if abs(rate - group.rates[0]) > 0.02 * group.rates[0]
        )
        return super().wants_more_updates() or (is_constant and self.updates <= 1.1 * next(changes, 0) + 3)

    def write(self) -> None:
        Path(self._path).write_text(json.dumps(asdict(self._result)))
