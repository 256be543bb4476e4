"""The reference's side: every leaf call's values, within a limit on their size."""

from __future__ import annotations

import re
import zipfile
from collections import defaultdict
from typing import Any, Hashable, Sequence

import numpy as np

from autotune_kit._compare.batch import resized
from autotune_kit._compare.session import Session, StepPass
from autotune_kit._step.arrays import SAMPLE, sample
from autotune_kit._step.framework import Function, Step
from autotune_kit._step.schema import HEADER, Call, Side, StoredTensor
from autotune_kit._step.tracer import CallTracer, Weights

SLICES = (4, 2)  # samples. With fewer than two, a batch norm has nothing to work on
SLICE_BYTES = 256 << 20  # of values. A larger slice would only make the replay slower
ENTRY_BYTES = 400  # that the archive and NumPy add to an array
HEADER_BYTES = 900  # that describe a call or a weight


class Store:
    """Arrays by name. One that is stored twice, as an output and the next input, takes room once."""

    def __init__(self, room: int) -> None:
        self.arrays: dict[str, Any] = {}
        self.room = room
        self._alike: dict[Hashable, list[str]] = defaultdict(list)

    def add(self, array: Any, *, reserved: bool = False) -> str | None:
        names = self._alike[array.shape, sample(array).tobytes()]
        name = next((name for name in names if np.array_equal(self.arrays[name], array)), None)
        if name is None and (reserved or array.nbytes + ENTRY_BYTES <= self.room):
            name = str(len(self.arrays))
            names.append(name)
            self.arrays[name] = array
            self.room -= array.nbytes + ENTRY_BYTES
        return name


class Recorder(CallTracer):
    def __init__(self, weights: Weights, store: Store, left_out: set[Hashable]) -> None:
        super().__init__(weights)
        self._store, self._left_out = store, left_out

    def run_call(self, call: Call, run: Function, args: Any, kwargs: Any) -> Any:
        if self.keys[-1] in self._left_out:
            return run(*args, **kwargs)
        given, statistics = self.framework.tensors_in((args, kwargs)), self.statistics_of(call)
        call.input = self._value(given[0]) if given else None
        call.labels = self._value(given[1]) if call.family == "loss" and given[1:] else None
        call.statistics = [self._value(tensor) for tensor in statistics]
        output = run(*args, **kwargs)
        call.statistics += [self._value(tensor) for tensor in statistics]
        result = self.framework.first_tensor(output)
        call.output = None if result is None else self._value(result)
        return output

    def _value(self, tensor: Any) -> StoredTensor:
        return StoredTensor(list(tensor.shape), self._store.add(self.framework.to_numpy(tensor)))


class Recording(Session):
    def __init__(self, path: str, on_end: Function, limit: int) -> None:
        super().__init__(path, on_end)
        self._store = Store(limit)

    def examine(self, current: StepPass, step: Step, own: Sequence[Any]) -> tuple[CallTracer, Sequence[Any]]:
        side = current.side
        survey, arrays = self._choose_samples(current, step, own)
        room = self._store.room = self._room(side)
        middle = _middle_blocks([call.path for call in side.calls]) if _bytes_needed(side, set()) > room else set()
        for described, array in zip(side.inputs, arrays):
            described.array = self._store.add(array)
        self._store_weights(current, middle, room - _bytes_needed(side, middle, weights=False))
        left_out = {key for key, call in zip(survey.keys, side.calls) if _is_within(call.path, middle)}
        recorder = Recorder(current.weights, self._store, left_out)
        buffers = {name: self.framework.to_numpy(each) for name, each in survey.buffers.items()}
        recorder.trace(step, arrays, gradients=True)
        recorder.name_paths()
        side.calls, side.loss = recorder.calls, recorder.loss if step.loss_is_whole else None
        side.buffers = {name: self._store.add(array) for name, array in buffers.items()}
        if self.passes:
            self.side.later.append(side)
        return recorder, arrays

    def _choose_samples(self, current: StepPass, step: Step, own: Sequence[Any]) -> tuple[CallTracer, Sequence[Any]]:
        """Takes the whole batch if it fits. A slice of it tells that more cheaply."""
        side, chosen = current.side, None
        for samples in (count for count in SLICES if count < side.batch_size):
            sliced = [resized(array, side.batch_size, samples) for array in own]
            try:
                survey = self.survey(current, step, sliced)
            except Exception:  # The script's code counts on the size of its batch.
                break
            side.samples, side.calls, chosen = samples, survey.calls, (survey, sliced)
            values = _bytes_needed(side, set(), weights=False)
            spare = self._room(side) - _bytes_needed(side, set())
            if spare >= values * (side.batch_size / samples - 1) and side.role == "training":
                chosen = None
            if spare >= 0 and (chosen is None or values <= SLICE_BYTES):
                break
        if chosen is None:
            chosen = self.survey(current, step, own), list(own)
            side.samples, side.calls = side.batch_size, chosen[0].calls
        return chosen

    def _room(self, side: Side) -> int:
        """Returns what is left for arrays, after the header and the gradients' samples."""
        calls, weights = len(side.calls), len(side.weights)
        return self._store.room - (calls + weights) * HEADER_BYTES - weights * (4 * SAMPLE + ENTRY_BYTES)

    def _store_weights(self, current: StepPass, middle: set[str], room: int) -> None:
        """The small ones go first. They may take half of the file, as a weight is of no use without its values."""
        room = max(room, self._store.room // 2)
        for weight, tensor in sorted(zip(current.side.weights, current.weights.tensors), key=lambda w: w[0].size):
            if not _is_within(weight.path, middle) and 4 * weight.size <= room:
                room -= 4 * weight.size
                weight.array = self._store.add(self.framework.to_numpy(tensor))

    def see_gradient(self, current: StepPass, number: int, gradient: Any) -> None:
        current.side.weights[number].gradient = self._store.add(sample(gradient), reserved=True)

    def write(self) -> None:
        header = np.frombuffer(self.side.to_json().encode(), np.uint8)
        with zipfile.ZipFile(self.path, "w") as archive:
            for name, array in {HEADER: header, **self._store.arrays}.items():
                with archive.open(name + ".npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)


def _is_within(path: str, blocks: set[str]) -> bool:
    return any(f"{path}.".startswith(f"{block}.") for block in blocks)


def _bytes_needed(side: Side, middle: set[str], *, weights: bool = True) -> int:
    """Most inputs are the output of the call before. A third more is allowed for the others."""
    outputs = (call.output for call in side.calls if not _is_within(call.path, middle))
    values = sum(output.size for output in outputs if output) * 4 // 3
    values += sum(each.own.size for each in side.inputs) * side.samples // max(side.batch_size, 1)
    values += sum(weight.size for weight in side.weights if weights and not _is_within(weight.path, middle))
    return 4 * values + 2 * len(side.calls) * ENTRY_BYTES


def _middle_blocks(paths: Sequence[str]) -> set[str]:
    """Returns all but the first and the last of each list of three or more blocks with the same layers."""
    layers: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for path in paths:
        for number in re.finditer(r"\d+(?=\.)", path):
            layers[path[: number.start()]][path[: number.end()]].add(path[number.end() :])
    middle: set[str] = set()
    for blocks in layers.values():
        names = list(blocks)
        middle.update(name for name in names[1:-1] if blocks[name] in (blocks[names[0]], blocks[names[-1]]))
    return middle
