"""Noisy group testing: which ops must stay in fp32, and which test would say most about that.

A test passes when it pins every culprit, but any outcome may be wrong. The belief is a posterior over sets of
culprits, and the best test is the one whose outcome is hardest to guess. Each gives most of a bit, so the number
of tests grows with the logarithm of the list.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Flags = NDArray[np.bool_]

_SIZES = (0.46, 0.35, 0.11, 0.04, 0.02, 0.01, 0.005, 0.003, 0.001, 0.001)  # the prior on the number of culprits
_NEGLIGIBLE = 0.02  # beside the likeliest size: larger sets are then not looked at
_SUSPECTS = 16
_PARENTS, _KEPT = 200, 3000  # sets of one size that are extended to the next, and that enter the belief


@dataclass(frozen=True)
class Test:
    pinned: Flags
    odds: float  # of what was seen: if a culprit was left out, against if none was


def _thin(weights: Floats, count: int) -> tuple[Ints, Floats]:
    """About `count` of the entries, reweighted to stand for all. Systematic sampling, so nothing is random."""
    present = np.flatnonzero(weights)
    if len(present) <= count:
        return present, weights[present]
    total = np.cumsum(weights)
    kept, times = np.unique(np.searchsorted(total, (np.arange(count) + 0.5) * total[-1] / count), return_counts=True)
    return kept, times * total[-1] / count


def _extended(sets: Ints, weights: Floats, count: int) -> tuple[Ints, Floats]:
    """`weights[i, j]` is that of set i with op j added."""
    kept, shares = _thin(weights.ravel(), count)
    parent, op = np.divmod(kept, weights.shape[1])
    rows = np.sort(np.column_stack([sets[parent], op]), axis=1)
    # A set is reached once for each order of its members.
    keys = rows.view(np.dtype((np.void, rows.itemsize * rows.shape[1]))).ravel()
    _, first, which = np.unique(keys, return_index=True, return_inverse=True)
    return rows[first], np.bincount(which, shares).astype(np.float64)


def _entropy(shares: Floats) -> float:
    shares = shares[shares > 0]
    return float(-(shares * np.log(shares)).sum())


class Belief:
    """`ancestry[j, i]` says that pinning op i pins op j too. `hopeless` is the prior that no list is enough."""

    def __init__(self, prior: Floats, ancestry: Flags, tests: Sequence[Test], hopeless: float) -> None:
        count = len(prior)
        self._ancestry, self._count = ancestry, count
        prior = prior / prior.sum()
        left_out = ~np.array([test.pinned for test in tests], dtype=bool).reshape(len(tests), count)
        evidence = np.log([test.odds for test in tests])
        # A failure may yet be explained by a later member, so a set is extended as if that were half likely.
        promise = np.where(evidence > 0, np.minimum(evidence, np.log(3)), evidence)
        sets, weights = np.zeros((1, 0), dtype=np.intp), np.ones(1)
        largest, ways = min(count, len(_SIZES)), np.ones(count + 1)
        levels = []
        for size in range(1, largest + 1):
            ways = np.concatenate([[0], np.cumsum(prior * ways[:-1])])  # the total prior weight of sets of this size
            missed = left_out[:, sets].any(axis=2).T
            grown = weights[:, None] * prior / size
            np.put_along_axis(grown, sets, 0, axis=1)
            fit, hope = (np.exp((missed @ e)[:, None] + (~missed * e) @ left_out) for e in (evidence, promise))
            members, mass = _extended(sets, grown * fit, _KEPT // size)
            padded = np.pad(members, ((0, 0), (0, largest - size)), mode="edge")
            levels.append((padded, mass * _SIZES[size - 1] / ways[-1]))
            if size > 2 and levels[-1][1].sum() < _NEGLIGIBLE * max(mass.sum() for _, mass in levels):
                break
            sets, weights = _extended(sets, grown * hope, _PARENTS)
            weights = weights / np.exp(left_out[:, sets].any(axis=2).T @ promise)
        self._sets = np.concatenate([members for members, _ in levels])
        masses = np.concatenate([mass for _, mass in levels]) * (1 - hopeless)
        nothing = hopeless * np.exp(evidence.sum())
        self._shares, self.hopeless = masses / (masses.sum() + nothing), float(nothing / (masses.sum() + nothing))
        holds = np.zeros((len(self._sets), count), dtype=bool)
        np.put_along_axis(holds, self._sets, True, axis=1)
        self.blame: Floats = np.array([self._shares[column].sum() for column in holds.T])
        self.likeliest: Flags = holds[self._shares.argmax()]
        self.exact = float(self._shares.max())
        # That every member is needed, though more may be.
        self.needed = float(self._shares[holds[:, self.likeliest].all(axis=1)].sum())

    def with_children(self, pinned: Flags) -> Flags:
        return np.asarray(self._ancestry[:, pinned].any(axis=1))

    def _passes(self, pinned: Flags) -> Flags:
        return np.asarray(pinned[self._sets].all(axis=1))

    def _options(self) -> list[Flags]:
        order = np.argsort(-self.blame, kind="stable")
        rank = np.where(self._ancestry, np.argsort(order), self._count).min(axis=1)
        enough = np.cumsum(np.bincount(rank[self._sets].max(axis=1), self._shares, self._count))
        cuts = np.searchsorted(enough, np.linspace(0.15, 0.85, 9))
        options = [self.with_children(self.likeliest), *(rank <= cut for cut in np.unique([*cuts, *(cuts - 1)]))]
        for op in order[:4]:  # whether one suspect is needed: among the other suspects, and among all the rest
            for around in (options[0], rank <= cuts[-1], np.ones(self._count, dtype=bool)):
                options.append(around & ~self._ancestry[op])
        options += [self._even_split(order[:_SUSPECTS]), self._even_split(order[:_SUSPECTS][::-1])]
        return [option for option in options if option.any()]

    def _even_split(self, suspects: Ints) -> Flags:
        """Pins all, then leaves out each suspect that brings the chance of a pass nearer to a half."""
        pinned, passing = np.ones(self._count, dtype=bool), self._shares
        for op in suspects:
            fewer = pinned & ~self._ancestry[op]
            rest = passing * self._passes(fewer)
            if abs(rest.sum() - 0.5) < abs(passing.sum() - 0.5):
                pinned, passing = fewer, rest
        return pinned

    def tests(self, running: Sequence[Flags]) -> list[Flags]:
        """Lists to pin, the most telling first, given the tests whose outcomes are still to come."""
        pattern = np.zeros(len(self._sets), dtype=np.intp)
        for pinned in running[-8:]:
            pattern = 2 * pattern + self._passes(pinned)

        def information(pinned: Flags) -> float:
            shares = np.bincount(2 * pattern + self._passes(pinned), self._shares).astype(np.float64)
            shares[0] += self.hopeless
            return round(_entropy(shares), 3)

        return sorted(self._options(), key=lambda pinned: (-information(pinned), pinned.sum()))
