"""What rounding does to the tensors that last from one update to the next: weights, optimizer state and averages."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, replace
from statistics import median_high
from typing import Any, Mapping, Sequence

import numpy as np

from autotune_kit._probe.blame import Half, Lineage
from autotune_kit._probe.findings import CERTAIN, Findings
from autotune_kit._probe.sites import CallSite
from autotune_kit._probe.suspects import Symptom, percent
from autotune_kit._probe.torch.operators import OperatorCall
from autotune_kit._probe.torch.shadows import Shadows, sample

# Each limit is the error at which a symptom scores 1, and so becomes a fault.
LOST_UPDATES = 0.5
WRONG_UPDATES = 0.25
STALLED_AVERAGE = 0.1  # how far from its target a moving average may come to rest
KEPT_ANCHORS = 3


@dataclass
class StateChange:
    """A sample of one lasting tensor's change in one update."""

    site: CallSite
    lineage: Lineage
    half: Half | None
    elements: int  # the size of the whole tensor
    before: Any
    made: Any  # the change that the job made
    wanted: Any  # the change that its shadow made
    rate: float = 0.0  # for a moving average, the share of the way to its target that one update covers
    decay: float = 1.0  # the number by which it was multiplied in place
    growth: float = 1.0  # the peak learning rate over that of this update, so that a warm-up is no fault

    @property
    def spacing(self) -> Any:
        """The distance from each element to the next number of its type."""
        if not self.half:
            return np.spacing(np.abs(self.before))
        powers = np.ldexp(self.half.epsilon / 2, np.frexp(self.before)[1]) * (self.before != 0)
        return np.maximum(powers, self.half.smallest)

    def share_of(self, amounts: Any) -> float:
        """Returns the amounts' sum, scaled from the sample to the whole tensor."""
        return float(np.nansum(amounts, dtype=np.float64)) * self.elements / len(self.wanted)


@dataclass(eq=False)
class Anchor:
    """A sample of a lasting tensor, from when this update first used it."""

    storage: Any  # a weak reference
    shape: Any
    dtype: Any
    real: Any
    exact: Any
    is_old: bool  # The tensor was seen in an earlier update.
    decay: float = 1.0


class Changes:
    """Follows each lasting tensor through one update, whether it is written in place or replaced by a new one."""

    def __init__(self, shadows: Shadows) -> None:
        self._shadows = shadows
        self._anchors: dict[Any, Anchor] = {}
        self._changes: dict[Any, tuple[Any, Anchor, StateChange]] = {}  # with a weak reference to the result's storage

    def anchor(self, call: OperatorCall) -> None:
        """Samples the operands that this update has not made, before the operator can change them."""
        for x in call.written if call.is_tracked else call.read:
            if not x.numel() or (call.is_tracked and x.requires_grad):
                continue
            shadow, storage = self._shadows.ensure(x), x.untyped_storage()
            anchor, is_old = self._anchors.get(_place(x)), shadow.born < self._shadows.update
            if not (anchor and anchor.storage() is storage):
                if shadow.values is not None and not is_old:
                    continue
                real = sample(x)
                exact = real if shadow.values is None else sample(self._shadows.exact(x))
                anchor = self._anchors[_place(x)] = Anchor(weakref.ref(storage), x.shape, x.dtype, real, exact, is_old)
            shadow.anchors = tuple(dict.fromkeys((anchor, *shadow.anchors)))[:KEPT_ANCHORS]

    def note(self, x: Any, sources: list[Any], values: StateChange) -> None:
        """`x` may become the new value of any lasting tensor that it is made from. `values` holds its samples."""
        storage = x.untyped_storage()
        inherited = (anchor for shadow in map(self._shadows.get, sources) if shadow for anchor in shadow.anchors)
        own = [self._anchors.get(_place(x))] * any(x is source for source in sources)  # `x` may be one view of many.
        alike = dict.fromkeys(each for each in (*own, *inherited) if each and each.shape == x.shape)
        anchors = sorted(alike, key=lambda anchor: anchor.storage() is not storage)[:KEPT_ANCHORS]
        self._shadows.ensure(x).anchors = tuple(anchors)
        for anchor in anchors:
            is_itself = anchor is self._anchors.get(_place(x))  # A flat buffer has other parts too.
            if is_itself if anchor.storage() is storage else anchor.is_old and anchor.dtype == x.dtype:
                made, wanted = values.made - anchor.real, values.wanted - anchor.exact
                gap = next((abs(other.exact - anchor.exact).sum() for other in anchors if other is not anchor), 0)
                anchor.decay *= values.decay
                rate = values.rate or max(0.0, 1 - anchor.decay) or (float(abs(wanted).sum() / gap) if gap else 0.0)
                change = replace(values, before=anchor.real, made=made, wanted=wanted, rate=rate, decay=anchor.decay)
                self._changes[id(storage), id(anchor)] = weakref.ref(storage), anchor, change

    def judge(self, findings: Findings, growth: Mapping[Any, float], state: Any, by: str) -> bool:
        """Returns whether a weight was seen to change. `by` names the optimizer.

        `growth` and `state` hold the storages of its weights and state. The state is judged by the update it gives.
        """
        weights, states, averages = [], [], []
        for reference, anchor, change in self._changes.values():
            storage = reference()
            if storage is None or anchor.storage() not in (None, storage):
                continue  # The result has not taken the anchor's place.
            if storage in growth:
                weights.append(replace(change, growth=growth[storage]))
            elif storage in state:
                states.append(change)
            elif change.half and change.elements > 1 and not change.lineage.is_gradient:
                averages.append(change)
        if weights:
            _judge_update(findings, weights, [*states, *averages], by)
        findings.covered += ["running averages"] * bool(averages)
        for line in {change.site.line for change in averages}:
            _judge_averages(findings, [change for change in averages if change.site.line == line], averages)
        return bool(weights)


def _judge_update(findings: Findings, weights: list[StateChange], others: list[StateChange], by: str) -> None:
    worst = max(weights, key=lambda change: (change.lineage.is_broken, change.lineage.error))
    lost, name = lost_share(weights, others), findings.half.name if findings.half else "half precision"
    findings.lost_updates = max(lost, findings.lost_updates or 0.0)
    evidence = f"{percent(lost)} of the update that {by} makes is rounded away, as the weights are {name}."
    _blame(findings, max(weights, key=lambda change: change.elements), lost / LOST_UPDATES, evidence)
    # The rounding of the weights themselves explains an error of up to two spacings.
    apart = (each.share_of(np.maximum(np.abs(each.made - each.wanted) - 2 * each.spacing, 0)) for each in weights)
    wrong = sum(apart) / _wanted(weights)
    effect = "is not finite" if worst.lineage.is_broken else f"is off by {percent(wrong)}"
    evidence = f"With the same gradients, the update that {by} makes {effect}, as its state is {name}."
    _blame(findings, worst, CERTAIN if worst.lineage.is_broken else wrong / WRONG_UPDATES, evidence)


def _judge_averages(findings: Findings, group: list[StateChange], averages: list[StateChange]) -> None:
    """`group` holds those of `averages` that one line updates."""
    lost, rate, half = lost_share(group, averages), median_high(each.rate for each in group), group[0].half
    if half:
        stall = half.epsilon / 2 / rate / STALLED_AVERAGE if rate else math.inf
        evidence = f"{percent(lost)} of its change to a running average or sum in {half.name} is rounded away."
        _blame(findings, group[0], min(lost / LOST_UPDATES, stall), evidence)
        if 0 < 1 - group[0].decay < half.epsilon / 2:  # Such a decay does its harm only once the average has grown.
            evidence = f"A running average's decay of {group[0].decay:g} is finer than {half.name} can hold."
            _blame(findings, group[0], min(stall, CERTAIN / 2), evidence)


def _blame(findings: Findings, change: StateChange, score: float, evidence: str) -> None:
    casts = [change.lineage.cast_at] if change.lineage.cast_at else []
    findings.add(Symptom(change.site, min(score, CERTAIN), "state", evidence, casts, score >= CERTAIN))


def lost_share(changes: Sequence[StateChange], others: Sequence[StateChange]) -> float:
    """The share of the wanted change that was too small to move its element.

    Stochastic rounding loses none, as a few elements move far. Nor does Kahan summation: one of `others` keeps it.
    """
    lost = 0.0
    for change in changes:
        if change.half and not any(_compensates(other, change) for other in others):
            is_small = np.abs(change.wanted) * change.growth < change.spacing / 2
            lost += change.share_of((np.abs(change.wanted) - change.made * np.sign(change.wanted))[is_small])
    return max(0.0, lost) / _wanted(changes)


def _wanted(changes: Sequence[StateChange]) -> float:
    return sum(change.share_of(np.abs(change.wanted)) for change in changes) or 1.0


def _compensates(other: StateChange, change: StateChange) -> bool:
    if other is change or other.elements != change.elements:
        return False
    residual, kept = np.abs(change.made - change.wanted), np.abs(other.made - other.wanted)
    return bool(np.abs(residual - kept).sum() < residual.sum() / 4 and other.lineage.error > 10 * change.lineage.error)


def _place(x: Any) -> tuple[int, int, Any]:
    return id(x.untyped_storage()), x.storage_offset(), x.shape
