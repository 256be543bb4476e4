"""A factor and a warm-up on top of an optimizer's own learning rate, and the number that it divides gradients by."""

from __future__ import annotations

from typing import Any

import mindspore as ms
from mindspore import nn, ops

from autotune_kit._apply.knobs import Knobs
from autotune_kit._apply.mindspore.hooks import on_optimizer, put, put_update, variable
from autotune_kit._apply.patcher import Patcher


def apply_rate(patcher: Patcher, knobs: Knobs) -> None:
    def adjust(optimizer: Any) -> None:
        if not isinstance(optimizer, nn.Optimizer):
            patcher.unsupported(["lr_factor", "warmup"], f"{type(optimizer).__name__} is no `nn.Optimizer`")
            return
        adjust_rate(patcher, optimizer, knobs)
        if knobs.optimizer_scale:
            patcher.note("divisor", optimizer.loss_scale)
            optimizer.loss_scale, optimizer.need_scale = float(knobs.optimizer_scale), knobs.optimizer_scale != 1
            optimizer.reciprocal_scale = ms.Tensor(1 / knobs.optimizer_scale, ms.float32)

    on_optimizer(patcher, adjust)


def adjust_rate(patcher: Patcher, optimizer: Any, knobs: Knobs) -> None:
    """The factor holds only during an update, so a script that derives its next rate from `get_lr` reads its own."""
    if knobs.lr_factor == 1 and not knobs.warmup:
        return
    own_rate, update, is_per_group = optimizer.get_lr, optimizer.construct, optimizer.is_group_lr
    factor, length, step = float(knobs.lr_factor), float(max(knobs.warmup, 1)), optimizer.global_step
    share = variable("rate_share", 1.0)

    def get_lr() -> Any:
        if is_per_group:
            return tuple([rate * share for rate in own_rate()])  # A graph takes no generator.
        return own_rate() * share

    def construct(self: Any, *args: Any, **kwargs: Any) -> Any:
        ops.assign(share, factor * ops.minimum((ops.cast(step, ms.float32) + 1) / length, 1.0).reshape(()))
        result = update(*args, **kwargs)
        ops.assign(share, ops.ones_like(share))
        return result

    put(patcher, optimizer, "get_lr", get_lr)
    put_update(patcher, optimizer, construct)
