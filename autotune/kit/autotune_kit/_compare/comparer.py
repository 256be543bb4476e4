"""One pass of the port on the reference's batch and weights, checked at every paired call.

Layers with weights are the fixed points. Between two of them the sides may compute one thing in different ways, so a
difference there counts only if it reaches the next. Wherever one counts, the tensor is overwritten with the
reference's values: the fault does not spread, not even along a residual connection, and a second fault still shows.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from autotune_kit._compare.pairing import ReplayPlan
from autotune_kit._step.arrays import arranged_like, broadcast_like, error, jitter, norm, sample
from autotune_kit._step.framework import Function, with_leaves
from autotune_kit._step.layers import PASSIVE
from autotune_kit._step.schema import MARGIN, Call, Difference, StoredTensor, size_of
from autotune_kit._step.tracer import CallTracer

STATISTICS_TOLERANCE = 0.02
SLIGHT = 0.01  # Errors that add up to less leave the gradients before them comparable.


class Comparer(CallTracer):
    def __init__(self, plan: ReplayPlan, *, is_perturbed: bool = False) -> None:
        """A perturbed pass draws other random values, and adds rounding noise, to show what depends on either."""
        super().__init__(plan.survey.weights)
        self.differences: list[Difference] = []
        self.samples: dict[int, list[Any]] = {}  # of each call's values: what differs between passes is random
        self.seed = int(is_perturbed)
        self.compared: set[int] = set()
        self.equivalent: set[int] = set()  # calls whose weights make up for another order of their input
        self.other_labels: list[Any] = []  # that the loss took, where they are not the reference's
        self.loss_calls_agree: bool | None = None
        self._errors: list[tuple[int, float]] = []  # each with the first call whose gradients it cannot change
        self._plan, self._reference = plan, plan.reference
        self._numbers = {key: number for number, key in enumerate(plan.survey.keys)}
        self._their_paired = {*plan.pairing.calls.values(), *plan.pairing.fused.values()}
        self._our_gaps, self._their_gaps = plan.unmatched()
        self._their_next = 0
        self._has_labels = plan.is_fed
        self._excused = int(not plan.is_fed)  # differences to come whose cause is known already
        self._is_on_track = True  # the latest layer with weights gave the reference's output, or was made to
        self._agreed: int | None = None
        # Since the last fixed point:
        self._suspect: tuple[Difference, Any, Any] | None = None  # a call of another kind with another output
        self._lead: Difference | None = None  # the first input that differed
        self._ours_alone: list[tuple[int, Any]] = []
        self._theirs_alone: list[int] = []
        self._was_random = False

    @property
    def before_loss(self) -> Difference | None:
        """What differs after the last layer with weights. It counts if the loss differs."""
        return self._suspect[0] if self._suspect else self._lead

    @property
    def undisturbed_from(self) -> int:
        """The first call whose weights' gradients no difference can have changed by much."""
        errors = sorted(self._errors, reverse=True)
        return next((i for (i, _), total in zip(errors, np.cumsum([e for _, e in errors])) if total > SLIGHT), 0)

    @property
    def has_their_loss_inputs(self) -> bool:
        return self._has_labels and (self._is_on_track or not self._excused)

    def run_call(self, call: Call, run: Function, args: Any, kwargs: Any) -> Any:
        pairing, i = self._plan.pairing, self._numbers.get(self.keys[-1])
        given = self.framework.first_tensor((args, kwargs))
        if i is None or given is None:
            return run(*args, **kwargs)
        seen, j = self.framework.to_numpy(given), pairing.calls.get(i, pairing.fused.get(i))
        self.samples[i] = [sample(seen)]
        if j is None:
            self._ours_alone.append((i, seen))
            output = run(*args, **kwargs)
        else:

            def run_on(tensor: Any = given) -> Any:
                new_args, new_kwargs = with_leaves((args, kwargs), [given], [tensor])
                return run(*new_args, **new_kwargs)

            self._pass_reference_calls(j)
            output = self._paired_call(i, j, given, seen, run_on, (args, kwargs))
        self._excused += self._our_gaps[i, j is None]
        return output

    def _pass_reference_calls(self, j: int) -> None:
        for passed in range(self._their_next, j + 1):
            self._was_random |= self._reference.calls[passed].after_random
            self._excused += self._their_gaps[passed - 1, passed - 1 not in self._their_paired]
            if passed not in self._their_paired:
                self._theirs_alone.append(passed)
        self._their_next = max(self._their_next, j + 1)

    def _paired_call(self, i: int, j: int, given: Any, seen: Any, run: Function, arguments: Any) -> Any:
        ours, theirs = self.calls[-1], self._reference.calls[j]
        is_fixed = bool(ours.weights or theirs.weights)
        expected, difference = self._compare(i, j, seen, theirs.input)
        is_equal = expected is not None and difference is None
        if difference:
            difference = self._explained(difference, seen)
            if is_fixed and expected is not None:
                self._count(difference, i)
                # An index of the reference's may be too large for a table of another size.
                if seen.dtype.kind == "f" or self._plan.has_their_weights(ours, theirs):
                    self.framework.overwrite(given, expected)
                is_equal, difference = True, None
            elif expected is not None or difference.kind == "structure":
                self._note_lead(difference)
        if ours.family == "loss":
            return self._loss_call(theirs, run, arguments)
        if i in self._plan.pairing.fused:
            output = run()
            self.compared.update([i] * is_equal)
        elif is_fixed:
            output = self._layer_with_weights(i, j, run, is_equal, difference)
        elif ours.family in PASSIVE:
            output = run()
        elif difference and expected is not None and _is_same_layer(ours, theirs):
            self._check_aside(i, j, run(self.framework.from_numpy(expected, given)))
            output = run()
        else:
            output = self._layer_without_weights(i, j, run(), is_equal)
        if is_fixed and (is_equal or self._is_on_track):
            self._suspect, self._lead, self._ours_alone, self._theirs_alone = None, None, [], []
        if is_equal and ours.is_module:
            self._agreed = i
        return output

    def _compare(self, i: int, j: int, seen: Any, value: StoredTensor | None) -> tuple[Any, Difference | None]:
        """Returns the reference's values in the port's layout, if they are there and as many, and how they differ."""
        difference = Difference("wiring", i, j, after=self._agreed, seen_at=i)
        expected = self._plan.array(value)
        if expected is None:
            return None, None
        if expected.size != seen.size:
            expected = broadcast_like(expected, seen)
            if expected is None:
                return None, difference
        expected = arranged_like(expected, seen, self._plan.tolerance)
        distance = error(seen, expected)
        if distance <= self._plan.tolerance:
            return expected, None
        is_finite = bool(np.isfinite(seen).all() or not np.isfinite(expected).all())
        ratio = norm(seen.astype(np.float32)) / (norm(expected.astype(np.float32)) or 1.0)
        reordered = abs(ratio - 1) < 1e-3 and self._plan.is_equal(np.sort(seen, None), np.sort(expected, None))
        return expected, replace(difference, error=distance, ratio=ratio, reordered=reordered, is_finite=is_finite)

    def _explained(self, difference: Difference, seen: Any) -> Difference:
        """An input differs. If leaving out a call that one side alone makes would mend it, that call is the cause."""
        assert difference.reference is not None
        calls, j = self._reference.calls, difference.reference
        wanted = self._plan.array(calls[j].input)
        for i, its_input in self._ours_alone:
            if self._plan.survey.calls[i].family not in PASSIVE and self._plan.is_equal(its_input, wanted):
                return replace(difference, kind="structure", port=i, reference=None)
        for other in self._theirs_alone:
            if calls[other].family not in PASSIVE and self._plan.is_equal(seen, self._plan.array(calls[other].input)):
                return replace(difference, kind="structure", port=None, reference=other)
        if difference.reordered and self.calls[-1].family == "linear" and self._is_flattened_differently(j, seen):
            return replace(difference, kind="equivalent")
        return difference

    def _is_flattened_differently(self, j: int, seen: Any) -> bool:
        """Whether only one side flattens with the channels first, which a dense layer's weights make up for."""
        values = (each for call in self._reference.calls[max(j - 4, 0) : j] for each in (call.input, call.output))
        maps = (each for each in values if each and len(each.shape) > 2)
        return seen.ndim == 2 and any(self._plan.is_equal(seen, self._plan.array(each)) for each in maps)

    def _note_lead(self, difference: Difference) -> None:
        calls = self.calls[-1], *(self._plan.survey.calls[i] for i, _ in self._ours_alone)
        families = {call.family for call in (*calls, *(self._reference.calls[j] for j in self._theirs_alone))}
        if difference.kind == "wiring" and calls[0].family == "loss":
            is_place = not families & {"softmax", "logsoftmax", "sigmoid"}  # which the other side's loss may hold
        else:
            is_place = difference.kind == "structure" or calls[0].is_module
        if is_place and not self._lead:
            self._lead = difference

    def _count(self, difference: Difference, i: int) -> None:
        """Notes the cause of a difference that has reached a fixed point."""
        self._errors.append((i, difference.error or 1.0))
        if self._suspect and self._suspect[2] is not None:
            self.framework.overwrite(*self._suspect[1:])  # a skip connection may hold it
        cause = replace(difference if difference.kind == "equivalent" else self.before_loss or difference, seen_at=i)
        if self._excused:
            self._excused -= 1
        elif cause.kind == "equivalent":
            self.equivalent.add(i)
        else:
            self.differences.append(replace(cause, kind="unchecked") if self._was_random else cause)
        self._suspect, self._lead, self._was_random = None, None, False

    def _layer_with_weights(self, i: int, j: int, run: Function, is_equal: bool, of_input: Difference | None) -> Any:
        """`of_input` is there if the inputs have different sizes, as when one side pads in a layer of its own."""
        ours, theirs = self.calls[-1], self._reference.calls[j]
        statistics = self._load_statistics(ours, theirs)
        output = run()
        result, expected, difference = self._compare_output(i, j, output)
        is_checked = self._plan.has_their_weights(ours, theirs) and (expected is not None or difference is not None)
        if is_checked and difference and is_equal and self._plan.transpose(ours):
            output = run()
            result, expected, difference = self._compare_output(i, j, output)
            if difference:
                self._plan.transpose(ours)
        self.compared.update([i] * (is_checked and (is_equal or not difference)))
        if difference and of_input and expected is None:
            # As when one side picks the class token before its last norm. It counts if it reaches a fixed point.
            self._lead, self._is_on_track = self._lead or of_input, False
            self.compared.update([i] * is_checked)
            return output
        if difference and of_input:
            self._count(replace(difference, kind="layer"), i)
        elif difference and is_checked and is_equal:
            kind = "unchecked" if theirs.after_random and self._was_random else "layer"
            self.differences.append(replace(difference, kind=kind))
        elif is_equal and not difference:
            self._check_statistics(i, j, statistics)
        if difference or not is_checked:
            self._errors.append((i + 1, (difference.error or 1.0) if difference and is_checked else 1.0))
        return self._go_on_from(expected, output, result, theirs)

    def _check_aside(self, i: int, j: int, output: Any) -> None:
        """Checks a call on the reference's input, as a second fault may come before the next fixed point."""
        result, theirs = self.framework.first_tensor(output), self._reference.calls[j]
        if result is not None and not theirs.after_random:
            _, difference = self._compare(i, j, self.framework.to_numpy(result), theirs.output)
            if difference:
                self.differences.append(replace(difference, kind="layer"))
                self._errors.append((i + 1, difference.error or 1.0))

    def _layer_without_weights(self, i: int, j: int, output: Any, is_equal: bool) -> Any:
        ours, theirs = self.calls[-1], self._reference.calls[j]
        if self._lead:
            return output
        result, expected, difference = self._compare_output(i, j, output)
        if difference is None or theirs.after_random:
            return output
        difference = replace(difference, kind="layer")
        if is_equal and ours.family == theirs.family:
            self.differences.append(difference)
            self._errors.append((i + 1, difference.error or 1.0))
            return self._go_on_from(expected, output, result, theirs)
        pads_apart = ours.input and theirs.input and ours.input.size != theirs.input.size
        if (is_equal or pads_apart) and not self._suspect:
            self._suspect = difference, result, expected
        return output

    def _compare_output(self, i: int, j: int, output: Any) -> tuple[Any, Any, Difference | None]:
        result = self.framework.first_tensor(output)
        if result is None:
            return None, None, None
        seen = self.framework.to_numpy(result)
        self.samples[i][1:] = [sample(seen)]
        return (result, *self._compare(i, j, seen, self._reference.calls[j].output))

    def _go_on_from(self, expected: Any, output: Any, result: Any, theirs: Call) -> Any:
        self._is_on_track = True
        if expected is not None:
            noise = jitter(expected.shape, self._plan.tolerance / MARGIN) if self.seed else 1
            self.framework.overwrite(result, expected * noise if expected.dtype.kind == "f" else expected)
            return output
        whole = self._plan.array(theirs.output)
        if whole is not None and result is not None and self._plan.resizes and whole.ndim == result.ndim:
            connected = self.framework.from_numpy(whole, result) + 0 * result.sum()
            return with_leaves(output, [result], [connected])
        self._excused, self._is_on_track = max(self._excused, 1), False
        return output

    def _load_statistics(self, ours: Call, theirs: Call) -> list[Any]:
        tensors, arrays = self.statistics_of(ours), [self._plan.array(value) for value in theirs.statistics]
        if len(arrays) != 2 * len(tensors) or any(each is None or each.shape != tensors[0].shape for each in arrays):
            return []
        for tensor, array in zip(tensors, arrays):
            self.framework.overwrite(tensor, array)
        return tensors

    def _check_statistics(self, i: int, j: int, tensors: list[Any]) -> None:
        theirs = self._reference.calls[j]
        if not tensors or not theirs.input:
            return
        before, after = np.split(np.stack([self._plan.array(value) for value in theirs.statistics]), 2)
        moved, expected = np.stack([self.framework.to_numpy(tensor) for tensor in tensors]) - before, after - before
        # Frameworks and devices differ in whether the variance is divided by n or n - 1, and that is harmless.
        bessel = norm(after[-1]) / max(theirs.input.size / after.shape[-1] - 1, 1)
        allowed = STATISTICS_TOLERANCE * norm(expected) + 1e-5 * norm(after)
        gaps = norm((moved - expected)[0]) - allowed, norm((moved - expected)[-1]) - allowed - bessel
        if max(gaps) > 0:
            ratio = norm(moved[0]) / norm(expected[0]) if norm(expected[0]) else None
            self.differences.append(Difference("statistics", i, j, error(moved, expected), ratio, seen_at=i))

    def _loss_call(self, theirs: Call, run: Function, arguments: Any) -> Any:
        labels, expected = self.framework.tensors_in(arguments)[1:2], self._plan.array(theirs.labels)
        if labels and expected is not None and expected.size == size_of(labels[0].shape):
            if not self._plan.is_wholly_fed:
                self.framework.overwrite(labels[0], expected.reshape(labels[0].shape))
                self._has_labels = True
            seen = self.framework.to_numpy(labels[0])
            if not self._plan.is_equal(seen, expected) and np.ptp(seen * 1.0):
                self.other_labels.append(seen)
        output = run()
        result, value = self.framework.first_tensor(output), self._plan.array(theirs.output)
        if result is not None and value is not None and value.size == size_of(result.shape):
            agrees = self._plan.is_equal(self.framework.to_numpy(result), value)
            self.loss_calls_agree = agrees and self.loss_calls_agree is not False
        return output


def _is_same_layer(ours: Call, theirs: Call) -> bool:
    """With inputs of one shape, since unequal values do not show their layout."""
    shapes = [call.input and call.input.shape for call in (ours, theirs)]
    return ours.family == theirs.family and shapes[0] == shapes[1]
