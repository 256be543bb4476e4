"""NumPy arrays compared, whatever their layout."""

from __future__ import annotations

import math
from itertools import permutations
from typing import Any, Iterator, Sequence

import numpy as np

from autotune_kit._step.schema import Summary

SAMPLE = 512  # values that are kept of a gradient
MOST_AXES = 5  # beyond which there are too many layouts to try


def squeezed(shape: Sequence[int]) -> list[int]:
    return [length for length in shape if length != 1]


def sample_indices(size: int) -> Any:
    """The indices are spread by the golden ratio, since an even stride can fall on one channel. Recordings use them."""
    if size <= SAMPLE:
        return np.arange(size)
    return np.sort((np.arange(SAMPLE) * 0.6180339887498949 % 1 * size).astype(np.int64))


def jitter(shape: Sequence[int], noise: float) -> Any:
    """Returns random factors near 1, which do to an array what rounding with this relative error would."""
    return np.resize(1 + noise * np.random.RandomState(0).randn(4099).astype(np.float32), shape)


def sample(array: Any) -> Any:
    return array.flat[sample_indices(array.size)]


def norm(array: Any) -> float:
    flat = array.reshape(-1)
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))


def error(seen: Any, expected: Any) -> float:
    """The error is relative to the larger of the two. Masked positions, however masked, are left out."""
    seen, expected = seen.astype(np.float32, copy=False), expected.astype(np.float32, copy=False)
    scale = max(norm(seen), norm(expected))
    if not scale < 1e4:
        masked = (seen < -9e3) & (expected < -9e3)
        seen, expected = (np.nan_to_num(np.where(masked, 0, each)).clip(-1e30, 1e30) for each in (seen, expected))
        scale = max(norm(seen), norm(expected))
    return norm(seen - expected) / scale if scale else 0.0


def layouts(array: Any) -> Iterator[Any]:
    """Yields the array with each order of its axes, its own first."""
    array = array.reshape(squeezed(array.shape))
    if array.ndim > MOST_AXES:
        yield array
    else:
        yield from (array.transpose(order) for order in permutations(range(array.ndim)))


def with_shape(array: Any, shape: Sequence[int]) -> Any:
    """Returns the array in the first layout that has this shape, or None."""
    return next((each.reshape(shape) for each in layouts(array) if list(each.shape) == squeezed(shape)), None)


def arranged_like(expected: Any, seen: Any, tolerance: float) -> Any:
    """Returns `expected` in the layout in which it equals `seen`, else in the nearest. Their sizes are equal."""
    seen_sample = sample(seen)
    nearest, least = expected, math.inf
    for layout in layouts(expected):
        distance = error(seen_sample, sample(layout))
        if distance <= tolerance:
            return layout.reshape(seen.shape)
        # Among unrelated values some layout is nearest by chance: prefer one of the right shape.
        distance += 0 if list(layout.shape) == squeezed(seen.shape) else 0.3
        if distance < 0.8 * least:
            nearest, least = layout, distance
    return nearest.reshape(seen.shape)


def broadcast_like(expected: Any, seen: Any) -> Any:
    """One side may compute for every sample what the other computes once, as for positions. Returns None if not."""
    ours, theirs = squeezed(seen.shape), squeezed(expected.shape)
    if ours[1:] == theirs != []:
        return np.broadcast_to(expected.reshape(theirs), ours)
    rows = expected.reshape(theirs)
    return rows[0] if theirs[1:] == ours != [] and (rows == rows[0]).all() else None


def relation(ours: Any, theirs: Any) -> str:
    """Says how two weights of one shape stand to each other. Rounding to bf16 leaves them equal."""
    if error(ours, theirs) < 5e-3:
        return "equal"
    if error(np.sort(ours, None), np.sort(theirs, None)) < min(5e-3, 0.1 / math.sqrt(ours.size)):
        return "reordered"
    a, b = ours - ours.mean(), theirs - theirs.mean()
    return "similar" if np.vdot(a, b) > (0.2 + 6 / math.sqrt(a.size)) * norm(a) * norm(b) else "unrelated"


def are_two_draws(ours: Any, theirs: Any) -> bool:
    """Whether they are uncorrelated, of one distribution, and not the same values in another order."""
    a, b, chance = ours - ours.mean(), theirs - theirs.mean(), 4 / math.sqrt(ours.size)
    is_alike = abs(norm(a) - norm(b)) <= chance * norm(b) and abs(ours.mean() - theirs.mean()) < 2 * chance * b.std()
    return is_alike and abs(np.vdot(a, b)) < min(chance, 0.8) * norm(a) * norm(b) and relation(a, b) == "unrelated"


def summary(array: Any) -> Summary:
    rows = np.nan_to_num(array.astype(np.float32)).reshape(len(array) if array.ndim else 1, -1)
    mean, spread, root = float(rows.mean(dtype=np.float64)), float(rows.std(dtype=np.float64)), math.sqrt(len(rows))
    variances = np.square(rows - mean).mean(axis=1, dtype=np.float64)
    return Summary(
        shape=list(array.shape),
        is_float=array.dtype.kind == "f",
        low=float(rows.min()),
        high=float(rows.max()),
        mean=mean,
        spread=spread,
        mean_error=float(rows.mean(axis=1, dtype=np.float64).std()) / root,
        spread_error=float(variances.std()) / root / (2 * spread) if spread else 0.0,
    )
