"""A factor and a warm-up on top of whatever learning rate or schedule an optimizer has."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import ops


def adjust_rate(optimizer: Any, factor: float, warmup: int) -> None:
    """A skipped step does not count, as for the schedule. `learning_rate` stays the script's to read and to set."""
    if factor == 1 and not warmup:
        return
    own_rate, step, is_per_group = optimizer.get_lr, optimizer.global_step, optimizer.is_group_lr
    length = float(max(warmup, 1))

    def get_lr() -> Any:
        share = factor * ops.minimum((ops.cast(step, ms.float32) + 1) / length, 1.0).reshape(())
        if is_per_group:
            return tuple([rate * share for rate in own_rate()])  # a graph takes no generator
        return own_rate() * share

    optimizer.get_lr = get_lr
