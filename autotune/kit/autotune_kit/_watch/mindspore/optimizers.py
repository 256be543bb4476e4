"""Each optimizer gets the recipe's learning rate, skips the updates that overflow, and counts its calls."""

from __future__ import annotations

import os
from functools import partial
from types import MethodType
from typing import Any, Callable

import mindspore as ms
from mindspore import nn, ops
from mindspore.experimental import optim

from autotune_kit._watch.mindspore.gradients import Gradients, Reached
from autotune_kit._watch.mindspore.references import is_optimizer
from autotune_kit._watch.mindspore.steps import Steps
from autotune_kit._watch.run import Run
from autotune_kit.mindspore._rate import adjust_rate
from autotune_kit.mindspore._scaler import variable


class Optimizers:
    def __init__(self, run: Run, steps: Steps, gradients: Gradients) -> None:
        self.first: Any = None  # its calls are the steps, with those of any later one for the same weights
        self.calls: Any = None
        self.script_rate: Any = None
        self.rate: Any = None
        self._run, self._steps, self._gradients = run, steps, gradients
        for base in (nn.Optimizer, optim.Optimizer):
            run.patch(base, "__init__", self._made)

    def _made(self, original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        with self._run.guard():
            self._steps.watch(optimizer)
            self._steps.pending.append(partial(self._adopt, optimizer))

    def _adopt(self, optimizer: Any) -> None:
        if any(map(is_optimizer, optimizer.cells())):  # as LARS, which goes on to call the one that it holds
            return
        if self.first is None:
            self.first, self.calls = optimizer, variable("calls", 0, ms.int32)
        is_counted = not {id(each) for each in self.first.parameters}.isdisjoint(map(id, optimizer.parameters))
        self._run.replace(vars(optimizer), "construct", self._gated(optimizer, self.calls if is_counted else None))
        if not isinstance(optimizer, nn.Optimizer):
            self._run.unsupported(["lr_factor", "warmup"], f"{type(optimizer).__name__} is no `nn.Optimizer`")
            return
        knobs = self._run.request.knobs
        self._run.replace(vars(optimizer), "get_lr", optimizer.get_lr)  # so that what wraps it below is undone
        if is_counted and self.rate is None:
            self.script_rate = self.rate = variable("script_rate", float("nan"))
            if knobs.lr_factor != 1 or knobs.warmup:
                self.rate = variable("rate", float("nan"))
        if is_counted:
            _note_rate(optimizer, self.script_rate)
        adjust_rate(optimizer, knobs.lr_factor, knobs.warmup)
        if is_counted and self.rate is not self.script_rate:
            _note_rate(optimizer, self.rate)

    def _gated(self, optimizer: Any, calls: Any) -> Any:
        update, mark, steps = optimizer.construct, self._steps.mark, self._steps
        scaler = self._gradients.wanted_scaler()
        overflowed = scaler.overflowed if scaler and scaler.drops else None
        # `jit` compiles a method by its name, and so will compile ours in its place.
        is_jitted = hasattr(update, "__wrapped_by_jit__") and os.environ.get("MS_JIT") != "0"

        def end_rehearsal() -> None:
            if steps.is_probing:
                raise Reached

        def construct(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not mark():
                end_rehearsal()
                if is_jitted:
                    return update(*args, **kwargs)
            if calls is not None:
                ops.assign_add(calls, 1)
            if overflowed is None:
                return update(*args, **kwargs)
            if not overflowed:
                update(*args, **kwargs)
            return True

        return MethodType(construct, optimizer)


def _note_rate(optimizer: Any, noted: Any) -> None:
    get_rate, is_per_group = optimizer.get_lr, optimizer.is_group_lr

    def get_lr() -> Any:
        rate = get_rate()
        ops.assign(noted, ops.cast(rate[0] if is_per_group else rate, ms.float32).reshape(()))
        return rate

    optimizer.get_lr = get_lr
