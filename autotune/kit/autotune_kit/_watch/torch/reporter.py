"""What an update tells the search: the script's own recipe, the curve, and the proof of what was in force."""

from __future__ import annotations

import atexit
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from autotune_kit import _events
from autotune_kit._apply.torch.fp32 import HALF_DTYPES
from autotune_kit._apply.torch.optimizers import loaded_updates, weights_of
from autotune_kit._apply.torch.pins import pin_listeners
from autotune_kit._frameworks import world_size
from autotune_kit._watch.run import AttachedProcess
from autotune_kit._watch.torch.readings import Readings
from autotune_kit._watch.torch.script import Script, digest_of


class TorchReporter:
    def __init__(self, run: AttachedProcess) -> None:
        self._run, self._knobs = run, run.request.knobs
        self._steps = 0
        self.wants_curve = True
        self._first_weights: str | None = None
        self._loaded_updates: int | None = 0
        self._level, self._levels = "O0", ["O0"]
        self._has_half_weights = self._has_switched = False
        self._readings = Readings()
        self._source_pins = self._knobs.source_pins
        self._covered = {pin: {pin} for pin in self._knobs.operator_pins}  # the names under which each pin acts
        self._acted: set[str] = set()
        self._pin_type = "float32"
        run.listen("covers", lambda pin, name: self._covered.setdefault(pin, set()).add(name))
        run.listen("switched", partial(setattr, self, "_has_switched", True))
        pin_listeners.append(self._see_pin)
        run.undo.callback(pin_listeners.remove, self._see_pin)

    def see_optimizer(self, optimizer: Any) -> None:
        """Takes the state that training starts from, before the first update."""
        if not self._steps:
            self._first_weights, self._loaded_updates = digest_of(weights_of(optimizer)), loaded_updates(optimizer)

    def report(self, script: Script, optimizer: Any, values: dict[str, Any]) -> None:
        self._steps += 1
        script_lr, factor = optimizer.param_groups[0].get("lr"), values.pop("lr_factor", 1.0)
        if self._steps == 1:
            self._observe(script, weights_of(optimizer), script_lr)
        if script_lr is None:
            self._run.unsupported(["lr_factor", "warmup"], f"{type(optimizer).__name__} has no learning rate")
        values = {**values, "script_lr": script_lr} if self.wants_curve else {}
        self._readings.add(values, partial(self._write, script, self._steps, _events.clock.now(), factor))
        if self._steps == self._run.last_update:
            self.flush()

    def flush(self) -> None:
        self._readings.flush()

    def _flush_at_exit(self) -> None:
        """The device may be shut down by now. That loses the last readings, and says nothing of the recipe."""
        with suppress(Exception):
            self.flush()

    def _see_pin(self, name: str) -> None:
        """A module or an operator counts only in a training step, which is known by its gradients.

        A teacher runs without them in every step, so any call between the first two updates counts too.
        """
        if name not in self._acted and (name in self._source_pins or torch.is_grad_enabled() or self._steps == 1):
            self._acted.add(name)
            if name in self._source_pins:
                self._run.note("acted", name)

    def _observe(self, script: Script, weights: list[Any], script_lr: Any) -> None:
        atexit.register(self._flush_at_exit)  # Registered this late, it runs before torch_npu's own handler.
        self._run.undo.callback(atexit.unregister, self._flush_at_exit)
        self.wants_curve = _events.listening()
        self._level, half_type, self._levels = script.precision(weights)
        self._has_half_weights = any(weight.dtype in HALF_DTYPES for weight in weights)
        if self._knobs.fp32_ops and weights and _multiplies_in_fp16(weights[0].device):
            self._pin_type = "float32 with float16 products"
        if half_type is None and self._knobs.amp_dtype:
            self._run.unsupported(["amp_dtype"], "the script uses no half precision")
        elif self._knobs.amp_dtype and script.result_types - {self._knobs.amp_dtype}:
            (other,) = script.result_types - {self._knobs.amp_dtype}
            self._run.unsupported(["amp_dtype"], f"the script still computes in {other}")
        if not self._has_switched and self._knobs.switches:
            self._run.unsupported(["switches"], "the script does not use torch_npu")
        self._run.observed(
            framework="torch",
            version=str(torch.__version__),
            device=next((weight.device.type for weight in weights), ""),
            ranks=world_size(torch),
            amp_level=self._level,
            amp_dtype=half_type,
            half_weights=script.has_half_state,
            levels=self._levels,
            loss_scale=script.loss_scale,
            drop_overflow=script.drops_overflow,
            lr=None if script_lr is None else float(script_lr),
            resumed=self._loaded_updates != 0,
            optimizer_step=self._loaded_updates,
        )

    def _write(
        self, script: Script, step: int, time: float, factor: float, script_lr: Any = None, **values: Any
    ) -> None:
        lr = None if script_lr is None else script_lr * factor
        if step & (step - 1) == 0:
            self._prove(
                step=step, lr=lr, script_lr=script_lr, loss_scale=values.get("loss_scale"), batch=script.batch_digest
            )
        self._run.step(step=step, time=time, lr=lr, **values)

    def _prove(self, **facts: Any) -> None:
        level, not_applied = self._knobs.amp_level or self._level, {}
        if level not in self._levels and level != "O0":
            not_applied["amp_level"] = f"this script can run at {' or '.join(self._levels)}, not at {level}"
        elif level in ("O0", "O1") and (self._has_half_weights or level not in self._levels):
            not_applied["amp_level"] = "the script's weights stay in half precision"
        level = self._level if not_applied else level
        for knob in ("fp32_ops", "cpu_ops"):
            pins = [pin for pin in getattr(self._knobs, knob) if pin not in self._source_pins]
            idle = [pin for pin in pins if self._covered.get(pin, set()).isdisjoint(self._acted)]
            if idle:
                not_applied[knob] = f"nothing that {', '.join(idle)} names has run in a training step"
        moved = {name for pin in self._knobs.cpu_ops for name in self._covered.get(pin, [pin])}
        types = {name: "float32" if name in moved else self._pin_type for name in sorted(self._acted)}
        self._run.in_force(amp_level=level, pins=types, not_applied=not_applied, weights=self._first_weights, **facts)


def _multiplies_in_fp16(device: Any) -> bool:
    """A first-generation 910 multiplies in fp16 whatever it is given, so a pin there is not wholly fp32."""
    if device.type != "npu" and "emulated_chip" not in vars(torch):
        return False
    with torch.autocast(device.type, enabled=False):
        tiny = torch.full((16, 16), 2.0**-40, dtype=torch.float32, device=device)
        return not torch.mm(tiny, torch.ones_like(tiny)).any()
