"""How each lasting tensor changes in one update, whether it is written in place or replaced by a new one."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, replace
from typing import Any, Mapping

from autotune_kit._probe.state import StateChange
from autotune_kit._probe.torch.operators import OperatorCall
from autotune_kit._probe.torch.shadows import Shadows, sample

KEPT_ANCHORS = 3


@dataclass(eq=False)
class Anchor:
    """A sample of a lasting tensor, from when this update first used it."""

    storage: Any  # a weak reference
    shape: Any
    dtype: Any
    real: Any
    exact: Any
    is_old: bool  # it was seen in an earlier update
    decay: float = 1.0


class Changes:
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
        own = [self._anchors.get(_place(x))] * any(x is source for source in sources)  # it may be one view of many
        alike = dict.fromkeys(each for each in (*own, *inherited) if each and each.shape == x.shape)
        anchors = sorted(alike, key=lambda anchor: anchor.storage() is not storage)[:KEPT_ANCHORS]
        self._shadows.ensure(x).anchors = tuple(anchors)
        for anchor in anchors:
            is_itself = anchor is self._anchors.get(_place(x))  # and not another part of a flat buffer
            if is_itself if anchor.storage() is storage else anchor.is_old and anchor.dtype == x.dtype:
                made, wanted = values.made - anchor.real, values.wanted - anchor.exact
                gap = next((abs(other.exact - anchor.exact).sum() for other in anchors if other is not anchor), 0)
                anchor.decay *= values.decay
                rate = values.rate or max(0.0, 1 - anchor.decay) or (float(abs(wanted).sum() / gap) if gap else 0.0)
                change = replace(values, before=anchor.real, made=made, wanted=wanted, rate=rate, decay=anchor.decay)
                self._changes[id(storage), id(anchor)] = weakref.ref(storage), anchor, change

    def by_role(
        self, growth: Mapping[Any, float], state: Any
    ) -> tuple[list[StateChange], list[StateChange], list[StateChange]]:
        """Returns those of the weights, of the optimizer's state, and of the rest. The arguments hold storages."""
        weights, states, others = [], [], []
        for reference, anchor, change in self._changes.values():
            storage = reference()
            if storage is None or anchor.storage() not in (None, storage):
                continue  # it has not taken the anchor's place
            if storage in growth:
                weights.append(replace(change, growth=growth[storage]))
            elif storage in state:
                states.append(change)
            elif change.half and change.elements > 1 and not change.lineage.is_gradient:
                others.append(change)
        return weights, states, others


def _place(x: Any) -> tuple[int, int, Any]:
    return id(x.untyped_storage()), x.storage_offset(), x.shape
