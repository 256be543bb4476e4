"""Pins of modules, by path, pattern or class."""

from __future__ import annotations

from collections import Counter
from typing import Any, Sequence

import torch

from autotune_kit._apply.entries import matches_module, nearest_names
from autotune_kit._apply.knobs import Knobs, PinError
from autotune_kit._apply.patcher import Patcher
from autotune_kit._apply.torch.fp32 import active_pins, keep_fp32, note_pin, pin_classes
from autotune_kit._apply.torch.mixing import allow_mixed_dtypes
from autotune_kit._apply.torch.names import ModuleNames, modules_in
from autotune_kit._apply.torch.optimizers import around_updates, update_key


def apply_module_pins(patcher: Patcher, knobs: Knobs) -> None:
    updates: Counter[int] = Counter()
    pins = ModulePins(patcher, knobs)
    names = ModuleNames(patcher, pins.mark)

    def step(__step: Any, __optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = __step(__optimizer, *args, **kwargs)
        updates[update_key(__optimizer)] += 1
        if updates[update_key(__optimizer)] == 2:  # By now every model has had its turn, also in a GAN.
            pins.check(names.modules())
        return result

    around_updates(patcher, step)


class ModulePins:
    def __init__(self, patcher: Patcher, knobs: Knobs) -> None:
        self._patcher, self._pins = patcher, knobs.module_pins
        self._matched: set[str] = set()
        self._classes: set[type] = set()
        allow_mixed_dtypes(patcher)

    def mark(self, modules: Sequence[tuple[str, Any]]) -> None:
        """A module's parts are marked too: a list is never called, and checkpointing calls them from outside."""
        for _, module in modules:
            vars(module).pop("pinned_as", None)  # A copy or a loaded model may bring a mark with it.
        for path, module in modules:
            for pin in self._pins:
                for _, part in modules_in(module) if matches_module(pin, path, module) else ():
                    self._mark(part, pin, path or type(module).__name__)

    def check(self, modules: dict[str, Any]) -> None:
        for pin in self._pins:
            if pin not in self._matched:
                near = nearest_names(pin, [*modules, *(type(module).__name__ for module in modules.values())])
                raise PinError(f"fp32_ops: {pin!r} matches no module. The nearest paths and classes are: {near}")

    def _mark(self, module: Any, pin: str, name: str) -> None:
        """Only `forward` is pinned. The module's hooks stay outside, as engines gather their weights in them."""
        if type(module) not in self._classes and not isinstance(module, torch.jit.ScriptModule):
            self._classes.add(type(module))
            self._patcher.patch(type(module), "forward", _pinned_forward, guarded=False)
        outermost, earlier = vars(module).get("pinned_as", (name, pin))
        vars(module)["pinned_as"] = outermost, pin if pin in pin_classes else earlier
        self._matched.add(pin)
        self._patcher.note("covers", pin, outermost)


def _pinned_forward(__forward: Any, __module: Any, *args: Any, **kwargs: Any) -> Any:
    name, pin = getattr(__module, "pinned_as", (None, ""))
    kind = pin_classes.get(pin, keep_fp32)
    if name is not None:
        note_pin(name)
    if name is None or any(type(active) is kind for active in active_pins()):
        return __forward(__module, *args, **kwargs)
    with kind():
        return __forward(__module, *args, **kwargs)
