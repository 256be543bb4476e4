"""`lr_factor` and `warmup`. The rate is changed only for the length of an update, so no schedule ever reads it."""

from __future__ import annotations

import weakref
from contextlib import contextmanager
from typing import Any, Iterator

from autotune_kit._apply.knobs import Knobs
from autotune_kit._apply.patcher import Patcher
from autotune_kit._apply.torch.optimizers import around_updates, loaded_updates, update_key, weights_of


def apply_rate(patcher: Patcher, knobs: Knobs) -> None:
    updates: dict[int, int] = {}
    refused: set[type] = set()

    def step(__step: Any, __optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        key, kind = update_key(__optimizer), type(__optimizer)
        if key not in updates:
            updates[key] = loaded_updates(__optimizer) or 0
            for weight in weights_of(__optimizer)[:1]:  # A later model's weight may get the same key.
                weakref.finalize(weight, updates.pop, key, None)
        factor = 1.0 if kind in refused else knobs.lr_multiplier(updates[key] + 1)
        patcher.note("lr_factor", factor)
        with lr_multiplied(__optimizer, factor) as held:
            result = __step(__optimizer, *args, **kwargs)
        updates[key] += 1
        if not all(held) and kind not in refused:
            refused.add(kind)
            patcher.unsupported(["lr_factor", "warmup"], f"the learning rate is set within the step of {kind.__name__}")
        return result

    around_updates(patcher, step)


@contextmanager
def lr_multiplied(optimizer: Any, factor: float) -> Iterator[list[bool]]:
    """Multiplies the rates for a while. Afterwards the list tells, for each group, whether its rate held."""
    own = [(group, group.get("lr")) for group in optimizer.param_groups]
    for group, rate in own:
        if rate is not None and factor != 1:
            group["lr"] = rate * factor
    given = [group.get("lr") for group, _ in own]
    held: list[bool] = []
    try:
        yield held
    finally:
        for (group, before), rate in zip(own, given):
            held.append(rate is not None and (group["lr"] is rate or bool(group["lr"] == rate)))
            if held[-1]:
                group["lr"] = before
