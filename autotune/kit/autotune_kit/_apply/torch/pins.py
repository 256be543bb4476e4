"""`fp32_ops` and `cpu_ops`: each kind of entry comes down to running some code within `keep_fp32` or `run_on_cpu`."""

from __future__ import annotations

from functools import partial
from typing import Any, Sequence

import torch

from autotune_kit._apply.entries import matches_module, module_pins, nearest_names, operator_pins, source_pins
from autotune_kit._apply.knobs import Knobs, PinError
from autotune_kit._apply.patcher import Patcher
from autotune_kit._apply.rewriting import Rewriter
from autotune_kit._apply.source import Site
from autotune_kit._apply.torch.edit import edit_source
from autotune_kit._apply.torch.fp32 import (
    active_pins,
    is_arithmetic,
    is_transport,
    keep_fp32,
    run_on_cpu,
    tell_listeners,
)
from autotune_kit._apply.torch.mixing import allow_mixed_dtypes, operator_owners, patch_operator
from autotune_kit._apply.torch.names import ModuleNames
from autotune_kit._apply.torch.optimizers import around_updates, update_key

OPERATOR_SYMBOLS = {"div": "truediv"}  # where Python's name for the symbol is not the operator's


def apply_pins(patcher: Patcher, knobs: Knobs) -> None:
    pins = Pins(patcher, knobs)
    if module_pins(pins.entries):
        pins.names = ModuleNames(patcher, pins.pin_modules)
    around_updates(patcher, pins.check_at_second_update)


class Pins:
    def __init__(self, patcher: Patcher, knobs: Knobs) -> None:
        self.entries = list(dict.fromkeys([*knobs.cpu_ops, *knobs.fp32_ops]))
        self.names: ModuleNames | None = None
        self._patcher, self._on_cpu = patcher, knobs.cpu_ops
        self._unmatched = module_pins(self.entries)
        self._classes: set[type] = set()
        self._updated: set[int] | None = set()
        allow_mixed_dtypes(patcher)
        for pin in operator_pins(self.entries):
            self._pin_operator(pin)
        self._rewriter = None
        if source_pins(self.entries):
            edit, header = partial(edit_source, call=self._call_text), f"from {__name__} import keep_fp32, run_on_cpu"
            self._rewriter = Rewriter(patcher, source_pins(self.entries), knobs.anchors, edit, header)

    def pin_modules(self, modules: Sequence[tuple[str, Any]]) -> None:
        """A module's parts are marked too: a list is never called, and checkpointing calls them from outside."""
        for _, module in modules:
            vars(module).pop("pinned_as", None)  # A copy or a loaded model may bring a mark with it.
        for path, module in modules:
            for pin in module_pins(self.entries):
                if matches_module(pin, path, module):
                    self._unmatched = [other for other in self._unmatched if other != pin]
                    for part in module.modules():
                        name = self._mark(part, path or type(module).__name__, pin in self._on_cpu)
                        self._patcher.note("covers", pin, name)

    def check(self, modules: dict[str, Any]) -> None:
        """Raises for a pin that names nothing."""
        if self._rewriter:
            self._rewriter.check_files()
        for pin in self._unmatched:
            near = nearest_names(pin, [*modules, *(type(module).__name__ for module in modules.values())])
            raise PinError(f"fp32_ops: {pin!r} matches no module. The nearest paths and classes are: {near}")

    def check_at_second_update(__self, __step: Any, __optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """By then a second model, as in a GAN, has had its turn."""
        result = __step(__optimizer, *args, **kwargs)
        if __self._updated is not None and update_key(__optimizer) in __self._updated:
            __self._updated = None
            __self.check(__self.names.modules() if __self.names else {})
        elif __self._updated is not None:
            __self._updated.add(update_key(__optimizer))
        return result

    def _mark(self, module: Any, name: str, on_cpu: bool) -> str:
        """Returns the name of the outermost pinned module that holds this one."""
        kind = type(module)
        if kind not in self._classes and not isinstance(module, torch.jit.ScriptModule):
            self._classes.add(kind)  # The module's hooks stay outside the pin, as engines gather weights in them.
            self._patcher.patch(kind, "forward", _pinned_forward, guarded=False)
        outer, was_on_cpu = vars(module).get("pinned_as", (name, False))
        vars(module)["pinned_as"] = outer, on_cpu or was_on_cpu
        return str(outer)

    def _pin_operator(self, pin: str) -> None:
        name = pin.partition(":")[2]
        if not (operator_owners(name) and is_arithmetic(name)):
            near = nearest_names(name, [*dir(torch.Tensor), *dir(torch.nn.functional)])
            raise PinError(f"fp32_ops: {pin!r} names no operator that computes a tensor. The nearest are: {near}")
        symbol = OPERATOR_SYMBOLS.get(name, name)
        for each in (name, f"__{symbol}__", f"__r{symbol}__"):
            patch_operator(self._patcher, each, partial(_pinned_operator, pin, pin in self._on_cpu))

    def _call_text(self, site: Site) -> str:
        return f"{'run_on_cpu' if site.pin in self._on_cpu else 'keep_fp32'}({site.pin!r})"


def _pinned_forward(__forward: Any, __module: Any, *args: Any, **kwargs: Any) -> Any:
    name, on_cpu = getattr(__module, "pinned_as", (None, False))
    kind = run_on_cpu if on_cpu else keep_fp32
    if name is None or any(type(pin) is kind and pin.names == (name,) for pin in active_pins()):
        return __forward(__module, *args, **kwargs)
    with kind(name):
        return __forward(__module, *args, **kwargs)


def _pinned_operator(__pin: str, __on_cpu: bool, __call: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("inplace") or kwargs.get("out") is not None or is_transport():
        return __call(*args, **kwargs)
    tell_listeners((__pin,))
    return (run_on_cpu if __on_cpu else keep_fp32).run(__call, args, kwargs)
