"""What an update tells the search: the script's own recipe, the curve, and the proof of what was in force."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from autotune_kit import _events
from autotune_kit._frameworks import world_size
from autotune_kit._watch.run import Run
from autotune_kit._watch.torch.backward import Backward
from autotune_kit._watch.torch.forward import Forward, digest_of
from autotune_kit._watch.torch.readings import Readings
from autotune_kit._watch.torch.setups import Setups
from autotune_kit.torch._precision import HALF_DTYPES
from autotune_kit.torch._scaler import weights_of

HALF_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
LEVELS = {"O0": ["O0"], "O1": ["O0", "O1"], "O3": ["O0", "O1", "O3"]}  # that can be applied, by the script's own


def loaded_step(optimizer: Any) -> int | None:
    """The updates that its state has seen. None if it has state but no count, as SGD with momentum does."""
    states = [state for state in getattr(optimizer, "state", {}).values() if isinstance(state, dict) and state]
    return next((int(state["step"]) for state in states if "step" in state), None if states else 0)


class Reporter:
    def __init__(self, run: Run, setups: Setups, forward: Forward, backward: Backward) -> None:
        self._run, self._setups, self._forward, self._backward = run, setups, forward, backward
        self.steps = 0
        self._has_met = False
        self._first_weights: str | None = None
        self._loaded_step: int | None = 0
        self._level, self._levels = "O0", LEVELS["O0"]
        self._is_listened_to = False
        self._readings = Readings()

    def meet(self, optimizer: Any) -> None:
        """Before its first update."""
        if not self._has_met:
            self._has_met = True
            self._first_weights, self._loaded_step = digest_of(weights_of(optimizer)), loaded_step(optimizer)

    def step(self, optimizer: Any, lr_factor: float, values: dict[str, Any]) -> None:
        self.steps += 1
        script_lr = optimizer.param_groups[0].get("lr")
        if self.steps == 1:
            self._is_listened_to = _events.listening()
            self._observe(weights_of(optimizer), script_lr)
        self._setups.report()
        if self.steps == 2 and not self._setups.hides_modules:  # by now a second model has had its turn
            self._forward.names.check_pins()
        values = {**values, "script_lr": script_lr} if self._is_listened_to else {}
        self._readings.add(values, partial(self._write, self.steps, _events.clock.now(), lr_factor))
        if self.steps == self._run.request.updates:
            self.flush()

    def flush(self) -> None:
        self._readings.flush()

    def _observe(self, weights: list[Any], script_lr: Any) -> None:
        narrow = self._forward.weights_dtype or next((w.dtype for w in weights if w.dtype in HALF_DTYPES), None)
        dtype = narrow or self._forward.autocast.script_dtype
        self._level = "O3" if narrow else "O1" if dtype else "O0"
        ranks = world_size(torch)
        is_fixed = narrow and (ranks > 1 or self._setups.hides_modules)  # DDP's buckets are made for half gradients
        self._levels = [self._level] if is_fixed else LEVELS[self._level]
        self._run.observed(
            framework="torch",
            version=str(torch.__version__),
            device=weights[0].device.type,
            ranks=ranks,
            amp_level=self._level,
            amp_dtype=HALF_NAMES.get(dtype),
            half_weights=self._forward.has_half_weights,
            levels=self._levels,
            loss_scale=self._backward.script_scale,
            lr=None if script_lr is None else float(script_lr),
            resumed=self._loaded_step != 0,
            optimizer_step=self._loaded_step,
        )

    def _write(self, step: int, time: float, lr_factor: float, script_lr: float | None = None, **values: Any) -> None:
        lr = None if script_lr is None else script_lr * lr_factor
        if step & (step - 1) == 0:
            self._prove(step=step, lr=lr, script_lr=script_lr, loss_scale=values.get("loss_scale"))
        self._run.step(step=step, time=time, lr=lr, **values)

    def _prove(self, **facts: Any) -> None:
        level, pinned, not_applied = self._run.request.knobs.amp_level or self._level, self._forward.pinned, {}
        if level not in self._levels:
            not_applied["amp_level"] = f"this script can run at {' or '.join(self._levels)}, not at {level}"
            level = self._level
        idle = self._forward.names.pins_outside(pinned)
        if idle:
            not_applied["fp32_ops"] = f"no module that {', '.join(idle)} names has been called, unless as `.forward()`"
        if self._forward.undone_pins:
            not_applied["fp32_ops"] = f"{', '.join(self._forward.undone_pins)} turns autocast on again"
        digests = {"weights": self._first_weights, "batch": self._forward.batch_digest}
        self._run.in_force(amp_level=level, pins=pinned, not_applied=not_applied, **digests, **facts)
