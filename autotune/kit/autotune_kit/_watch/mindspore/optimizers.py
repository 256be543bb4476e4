"""Counts each optimizer's calls, and notes the learning rate and the size of the gradients that an update had."""

from __future__ import annotations

import math
import os
from functools import partial
from types import MethodType
from typing import Any

import mindspore as ms
from mindspore import nn, ops

from autotune_kit._apply.mindspore.attributes import on_optimizer, put, put_update, variable
from autotune_kit._apply.mindspore.fp32 import is_compiling
from autotune_kit._apply.mindspore.gradients import is_optimizer
from autotune_kit._watch.mindspore.gradients import Gradients, peak_of
from autotune_kit._watch.mindspore.steps import Steps, StopRehearsal
from autotune_kit._watch.run import Run


class Optimizers:
    def __init__(self, run: Run, steps: Steps, gradients: Gradients) -> None:
        self.first: Any = None  # Its calls are the steps, with those of any later one for the same weights.
        self.calls: Any = None  # leaves out a call after a failed check, whose step that check has counted
        self.script_rate: Any = None
        self.rate: Any = None
        self.shrinkage: Any = None  # by which the step has divided the gradients before the optimizer gets them
        self.own_divisor = 1.0
        self._run, self._steps, self._gradients = run, steps, gradients
        run.listen("divisor", self._note_divisor)
        on_optimizer(run, self._watch)

    def _note_divisor(self, divisor: float) -> None:
        self.own_divisor = max(self.own_divisor, divisor)

    def _watch(self, optimizer: Any) -> None:
        self._note_divisor(getattr(optimizer, "loss_scale", 1.0))
        self._gradients.has_divisor = self.own_divisor > 1
        self._steps.watch(optimizer)
        self._steps.pending.append(partial(self._adopt, optimizer))

    def _adopt(self, optimizer: Any) -> None:
        if any(map(is_optimizer, optimizer.cells())):  # as LARS, which goes on to call the one that it holds
            return
        if self.first is None:
            self.first, self.calls = optimizer, variable("calls", 0, ms.int32)
            self.rate, self.shrinkage = variable("rate", math.nan), variable("shrinkage", math.nan)
            is_adjusted = self._run.request.knobs.lr_factor != 1 or self._run.request.knobs.warmup
            self.script_rate = variable("script_rate", math.nan) if is_adjusted else self.rate
        is_counted = not {id(each) for each in self.first.parameters}.isdisjoint(map(id, optimizer.parameters))
        update = self._counting(optimizer) if is_counted else optimizer.construct
        own_update, mark, steps = MethodType(type(optimizer).construct, optimizer), self._steps.mark, self._steps
        # `jit` compiles a method by its name, and so compiles ours in its place, which must then count only once.
        is_jitted = hasattr(own_update, "__wrapped_by_jit__") and os.environ.get("MS_JIT") != "0"

        def end_rehearsal() -> None:
            if steps.is_probing:
                raise StopRehearsal

        def construct(self: Any, *args: Any, **kwargs: Any) -> Any:
            mark()
            if not is_compiling():
                end_rehearsal()
                if is_jitted:
                    return own_update(*args, **kwargs)
            return update(*args, **kwargs)

        put_update(self._run, optimizer, construct)
        if not isinstance(optimizer, nn.Optimizer):
            self._run.unsupported(["lr_factor", "warmup"], f"{type(optimizer).__name__} is no `nn.Optimizer`")

    def _counting(self, optimizer: Any) -> Any:
        update = self._noting_rates(optimizer) if isinstance(optimizer, nn.Optimizer) else optimizer.construct
        calls, shrinkage, has_failed, peak = (
            self.calls,
            self.shrinkage,
            self._gradients.has_failed,
            self._gradients.peak,
        )

        def counting(*args: Any, **kwargs: Any) -> Any:
            ops.assign_add(calls, 1 if has_failed is None else 1 - has_failed)
            if has_failed is not None:
                ops.assign(has_failed, ops.zeros_like(has_failed))
            if peak is not None and args:
                ops.assign(shrinkage, peak / peak_of(args[0]))
            return update(*args, **kwargs)

        return counting

    def _noting_rates(self, optimizer: Any) -> Any:
        """Under a factor, `get_lr` gives the script's own rate outside an update, and the recipe's inside one."""
        update, get_rate, is_per_group = optimizer.construct, optimizer.get_lr, optimizer.is_group_lr
        rate, script_rate = self.rate, self.script_rate
        asked = rate if rate is script_rate else variable("asked_rate", math.nan)

        def get_lr() -> Any:
            rates = get_rate()
            ops.assign(asked, ops.cast(rates[0] if is_per_group else rates, ms.float32).reshape(()))
            return rates

        def noting(*args: Any, **kwargs: Any) -> Any:
            get_lr()
            own = asked + 0
            ops.assign(asked, own * math.nan)
            result = update(*args, **kwargs)
            ops.assign(script_rate, ops.where(ops.isnan(asked), script_rate, own))
            ops.assign(rate, ops.where(ops.isnan(asked), rate, asked))
            return result

        put(self._run, optimizer, "get_lr", get_lr)
        return update if asked is rate else noting
