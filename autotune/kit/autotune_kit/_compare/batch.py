"""Describes a script's own batches, and puts the reference's into the form in which the port takes its own."""

from __future__ import annotations

from contextlib import suppress
from itertools import combinations, product
from typing import Any, Sequence

import numpy as np

from autotune_kit._step.arrays import error, sample, sample_indices, squeezed, summary, with_shape
from autotune_kit._step.framework import Framework, Function, Step
from autotune_kit._step.schema import LEAST_TOLERANCE, Call, Input, Summary, size_of
from autotune_kit._step.tracer import CallTracer, Weights

ANOTHER_SHAPE = 20  # the cost of feeding an input of another length or resolution
MOMENT_SAMPLES = 512
FEWEST_SAMPLES = 16  # whose standard error can be trusted


class Moments:
    """How the tensors of a batch relate to each other, which shows how the script made them.

    The key "i j" has the correlation of two tensors of one shape, as of a noised image and its target. The key "i j k"
    has how that changes with a third, such as the time step. Each value is an estimate and its standard error.
    """

    def __init__(self) -> None:
        self.wants_more, self._count = True, 0
        self._pairs: list[tuple[int, int]] = []
        self._feature_errors: list[float] = []  # Data that is made up anew for each run differs by about these.
        self._samples: dict[tuple[float, ...], Any] = {}  # each pair's product, by the means of a sample's tensors

    def add(self, framework: Framework, batch: Sequence[Any]) -> None:
        wide = [i for i, each in enumerate(batch) if size_of(each.shape[1:]) > 1]
        floats = [i for i in wide if "float" in framework.type_of(batch[i])]
        pairs = [(i, j) for i, j in combinations(floats, 2) if batch[i].shape == batch[j].shape]
        self._pairs = self._pairs or pairs
        self.wants_more = bool(pairs) and pairs == self._pairs and self._count < MOMENT_SAMPLES
        if self.wants_more:
            rows = [np.nan_to_num(framework.to_numpy(each)).reshape(len(each), -1) for each in batch]
            rows = [each[:, sample_indices(each.shape[1])].astype(np.float64) for each in rows]
            products = [_standardised(rows[i]) * _standardised(rows[j]) for i, j in pairs]
            means = (np.resize(each.mean(axis=1), len(products[0])) for each in rows)
            self._samples.update(zip(zip(*means), zip(*(each.mean(axis=1) for each in products))))
            self._feature_errors = self._feature_errors or [_standard_error(each.mean(axis=0)) for each in products]
            self._count += len(products[0])

    def estimates(self) -> dict[str, list[float]]:
        found, columns = {}, np.transpose([*self._samples.values()]) if len(self._samples) >= FEWEST_SAMPLES else ()
        for (i, j), least, products in zip(self._pairs, self._feature_errors, columns):
            found[f"{i} {j}"] = [products.mean(), max(_standard_error(products), least)]
            for k, means in enumerate(zip(*self._samples)):
                terms = (products - products.mean()) * _standardised(np.array(means))
                found.update({} if k in (i, j) else {f"{i} {j} {k}": [terms.mean(), _standard_error(terms)]})
        return found


def _standard_error(array: Any) -> float:
    return float(array.std() / len(array) ** 0.5)


def _standardised(array: Any) -> Any:
    return (array - array.mean()) / (array.std() or 1.0)


class _ReachedError(Exception):
    pass


class _ToFirstLayer(CallTracer):
    def run_call(self, call: Call, run: Function, args: Any, kwargs: Any) -> Any:
        if call.weights and call.input:
            raise _ReachedError(self.framework.to_numpy(self.framework.first_tensor((args, kwargs))))
        return run(*args, **kwargs)


def first_layer_input(framework: Framework, step: Step, arrays: Sequence[Any]) -> Summary | None:
    """The pass ends at the first layer with weights, as a whole batch is slow."""
    try:
        _ToFirstLayer(Weights(framework)).trace(step, arrays)
    except _ReachedError as reached:
        return summary(reached.args[0])
    return None


def resized(array: Any, batch_size: int, samples: int) -> Any:
    """Returns its first samples, repeated if there are too few."""
    return array[np.arange(len(array) * samples // batch_size) % len(array)]


def likely_matches(ours: Sequence[Input], own: Sequence[Any], theirs: Sequence[Input]) -> list[tuple[int | None, ...]]:
    """Returns the likeliest first. Inputs of one shape, such as two ids, go by their order or else by their range."""
    options = product((ANOTHER_SHAPE / 2, np.inf), (False, True))
    return list(dict.fromkeys(tuple(_match(ours, own, theirs, *each)) for each in options))


def _match(
    ours: Sequence[Input], own: Sequence[Any], theirs: Sequence[Input], limit: float, by_range: bool
) -> list[int | None]:
    """Finds for each of the port's inputs the reference's that can take its place at a cost under `limit`."""
    has_rows = ours and theirs and not ours[0].own.is_transposed(theirs[0].own)
    sizes = (ours[0].own.shape[0], theirs[0].own.shape[0]) if has_rows else (1, 1)
    costs = [
        (_cost(our, their, sizes) + (_range_gap(our.own, their.own) if by_range else i != j) / 100, i, j)
        for i, our in enumerate(ours)
        for j, their in enumerate(theirs)
        if their.array and not _is_thresholded(own[i], their.own)
    ]
    matches: list[int | None] = [None] * len(ours)
    for cost, i, j in sorted(costs):
        if cost < limit and matches[i] is None and j not in matches:
            for twin, array in enumerate(own):  # an autoencoder's labels are its input
                if twin == i or (matches[twin] is None and array.ndim > 1 and np.array_equal(array, own[i])):
                    matches[twin] = j
    return matches


def _is_thresholded(own: Any, their: Summary) -> bool:
    """Whether the port's labels are 0 or 1, and the reference makes its own from scores within the step."""
    return own.size == len(own) and bool(np.isin(own, (0, 1)).all()) and their.is_float and their.high % 1 != 0


def _range_gap(a: Summary, b: Summary) -> float:
    return abs(a.high - b.high) / (abs(a.high) + abs(b.high) + 1)


def _cost(our: Input, their: Input, batch_sizes: tuple[int, int]) -> float:
    a, b = our.own, their.own
    if a.shape[1:] == b.shape[1:] and a.shape[0] * batch_sizes[1] == b.shape[0] * batch_sizes[0]:
        cost = 0
    elif a.size * batch_sizes[1] == b.size * batch_sizes[0]:
        cost = 1
    elif _is_one_hot_of(a, b) or _is_one_hot_of(b, a):
        return 8
    elif len(a.shape) == len(b.shape) > 1 and a.is_float == b.is_float:
        cost = ANOTHER_SHAPE
    else:
        return np.inf
    if not (a.is_float and b.is_float):  # tokens, masks and labels of one shape differ in range
        cost += (a.high <= 1) != (b.high <= 1)
        cost += not 0.5 <= (abs(a.high) + 1) / (abs(b.high) + 1) <= 2
    return cost + 2 * (a.is_float != b.is_float) - 3 * (our.name == their.name != "")


def _is_one_hot_of(wide: Summary, labels: Summary) -> bool:
    fits = len(wide.shape) > 1 and squeezed(wide.shape[1:-1]) == squeezed(labels.shape[1:]) and not labels.is_float
    return fits and (wide.low, wide.high) == (0, 1) and abs(wide.mean * wide.shape[-1] - 1) < 1e-3


def has_same_samples(own: Any, theirs: Any) -> bool:
    """Whether each row is far more like the reference's row than like its next one, which padding cannot cause."""
    rows = min(len(own), len(theirs))
    if own.ndim == theirs.ndim == 2 and own.dtype.kind == "i":  # A token more or less shifts the others.
        a, b = ([set(zip(row, row[1:])) for row in each[:rows].tolist()] for each in (own, theirs))
        same, other = (sum(len(x & y) for x, y in zip(a, each)) for each in (b, b[1:] + b[:1]))
        count = sum(map(len, a))
    elif own.shape[1:] == theirs.shape[1:]:
        same, other = (np.isclose(own[:rows], np.roll(theirs[:rows], by, 0)).sum() for by in (0, 1))
        count = own[:rows].size
    else:
        return False
    is_telling = len(np.unique(own.flat[:9999])) > 2 or (same == count and own.dtype.kind == "f")  # unlike a mask
    return bool(is_telling and same - other > max(3 * count**0.5, (count - other) / 4))


def differing_part(own: Any, theirs: Any, is_padded_alike: bool) -> str:
    """Says where two forms of the same samples differ, unless random masks or augmentation could explain it."""
    if own.ndim != theirs.ndim or not (is_padded_alike or own.shape[1:] == theirs.shape[1:]):
        return ""
    common = tuple(map(slice, np.minimum(own.shape, theirs.shape)))
    a, b = own[common].astype(np.float64), theirs[common].astype(np.float64)
    differs = _differs(own[common], theirs[common])
    if not differs.any():
        return ""
    places = [np.unique(each) for each in np.nonzero(differs)]
    is_one_value = differs.sum() > 1 and not all(map(np.ptp, (a[differs], b[differs], (a - b)[differs])))
    is_one_place = any(len(each) < length for each, length in zip(places[1:], a.shape[1:]))
    is_one_place &= differs[np.ix_(np.arange(len(a)), *places[1:])].mean() > 0.9 and len(a) > 1
    is_tokens = a.ndim == 2 and own.dtype.kind == "i" and own.shape[1:] != theirs.shape[1:]
    if not (is_one_value or is_one_place or is_tokens):
        return ""
    where = ", ".join([":", *(f"{each[0]}:{each[-1] + 1}" for each in places[1:])])
    first = f"{a[differs][0]:.6g} against {b[differs][0]:.6g}"
    return f"{differs.mean():.0%} of its values differ, all within [{where}], and the first is {first}"


def _differs(own: Any, theirs: Any) -> Any:
    """Floats may have been rounded to half precision."""
    return ~np.isclose(own, theirs, 1e-2 * (own.dtype.kind == theirs.dtype.kind == "f"), 1e-5, equal_nan=True)


class _Uses(CallTracer):
    """Samples what one pass gives to its layers with weights, and to its loss functions."""

    def __init__(self, framework: Framework, step: Step, arrays: Sequence[Any]) -> None:
        super().__init__(Weights(framework))
        self.given: list[tuple[str, Any]] = []
        self.trace(step, arrays)

    def run_call(self, call: Call, run: Function, args: Any, kwargs: Any) -> Any:
        uses = ("outputs", "labels") if call.family == "loss" else ("layers",) * 3 * bool(call.weights)
        tensors = self.framework.tensors_in((args, kwargs))
        self.given += ((use, sample(self.framework.to_numpy(each))) for use, each in zip(uses, tensors))
        return run(*args, **kwargs)


def _are_targets(framework: Framework, step: Step, own: dict[int, Any], theirs: Sequence[Any]) -> bool:
    """Whether none of `own` can be a fresh draw. Noise reaches the layers, and a mask or an index is no label."""
    with suppress(Exception):
        before = _Uses(framework, step, theirs).given
        for i, array in own.items():
            after = _Uses(framework, step, [*theirs[:i], array, *theirs[i + 1 :]]).given
            changed = (a.shape != b.shape or error(a, b) > LEAST_TOLERANCE for (_, a), (_, b) in zip(before, after))
            uses = {use for (use, _), is_changed in zip(before, changed) if is_changed}
            has_other_target = len(theirs) > 2 or array.shape == theirs[0].shape  # An autoencoder's is its input.
            may_select = has_other_target and not (array % 1.0).any() and uses != {"labels"}
            is_smoothed = len(np.unique(array)) > 2 and np.abs(array - 1.0).max() <= 0.3  # as a GAN's noisy labels
            others = (each for j, each in enumerate(theirs) if j not in own and each.shape == array.shape)
            is_shuffled = any(np.array_equal(np.sort(array, 0), np.sort(each, 0)) for each in others)  # as by mixup
            if "layers" in uses or may_select or is_smoothed or is_shuffled:
                return False
        return True
    return False


def unequal_tensors(framework: Framework, step: Step, own: dict[int, Any], theirs: Sequence[Any]) -> dict[int, str]:
    """Says how each tensor differs, in a batch of the same samples. The text is empty if it may be a random draw."""
    rows = {i: min(len(array), len(theirs[i])) for i, array in own.items()}
    pairs = {i: (own[i][:count], theirs[i][:count]) for i, count in rows.items()}
    found = {i: "" for i, (a, b) in pairs.items() if a.shape != b.shape or _differs(a, b).any()}
    alike = {i: np.concatenate([a, theirs[i][len(a) :]]) for i, (a, b) in pairs.items() if a.shape == b.shape}
    is_whole = bool(found) and len(alike) == len(theirs)
    are_targets = is_whole and _are_targets(framework, step, {i: alike[i] for i in found}, theirs)
    for i in found.keys() & alike.keys():
        a, b = pairs[i]
        differs = _differs(a, b)
        how = f"{differs.mean():.0%} of its values differ, and the first is {a[differs][0]:.6g}"
        how += f" against {b[differs][0]:.6g}"
        is_varied = len(np.unique(b[1:-1])) >= FEWEST_SAMPLES and np.ptp(b * 1.0, axis=0).any()
        if is_varied and not (_differs(a[1:], b[:-1]).any() and _differs(a[:-1], b[1:]).any()):
            found[i] = "its rows are off by one"
        elif are_targets or (is_varied and not _differs(a, -b).any()):
            found[i] = how
    return found


def converted(array: Any, their: Summary, our: Summary, rows: int) -> Any:
    """`rows` is how many the port's input has for this many samples."""
    shape = [rows, *our.shape[1:]]
    if array.size == size_of(shape):
        permuted = with_shape(array, shape)
        array = array.reshape(shape) if permuted is None else permuted
    elif _is_one_hot_of(our, their):
        return (array.reshape(*shape[:-1], 1) == np.arange(shape[-1])).astype(np.float32)
    elif _is_one_hot_of(their, our):
        return array.argmax(-1).reshape(shape)
    are_masks = len(shape) > 1 and all((each.low, each.high) == (0, 1) for each in (our, their))
    if are_masks and np.isin(array, (0, 1)).all() and abs(our.mean - their.mean) > 0.3 > abs(our.mean + their.mean - 1):
        return array == 0  # one marks what to keep, the other what to hide
    return array
