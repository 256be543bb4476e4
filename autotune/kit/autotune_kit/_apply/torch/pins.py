"""The entries of `fp32_ops` and `cpu_ops`: each puts a line, a function, a module or an operator within `keep_fp32`."""

from __future__ import annotations

from collections import Counter
from functools import partial, wraps
from typing import Any, Callable, Sequence

import torch

from autotune_kit._apply.entries import matches_module, nearest_names
from autotune_kit._apply.imports import on_import
from autotune_kit._apply.knobs import Knobs, PinError
from autotune_kit._apply.patcher import Patcher
from autotune_kit._apply.rewriting import Rewriter
from autotune_kit._apply.source import Site
from autotune_kit._apply.torch.edit import edit_source
from autotune_kit._apply.torch.fp32 import (
    active_pins,
    call_in_fp32,
    is_arithmetic,
    is_pinnable,
    keep_fp32,
    map_operands,
    tensors_among,
    while_tracing,
    widen,
)
from autotune_kit._apply.torch.fused import FUSED_EQUIVALENTS
from autotune_kit._apply.torch.mixing import allow_mixed_dtypes, operator_owners, patch_operator
from autotune_kit._apply.torch.names import ModuleNames, modules_in
from autotune_kit._apply.torch.optimizers import around_updates, on_optimizer, update_key

pin_listeners: list[Callable[[str], None]] = []
_pin_classes: dict[str, type[keep_fp32]] = {}  # for the pins that need a subclass of `keep_fp32`


@while_tracing
def note_pin(name: str) -> None:
    """Tells a study that the code of this pin is running."""
    for listener in pin_listeners:
        listener(name)


def apply_source_pins(patcher: Patcher, knobs: Knobs) -> None:
    """A pinned file is compiled with the edit that `autotune export --apply` writes, and notes each pin that runs."""

    def call(site: Site) -> str:
        return f"{'pinned_function' if site.is_function else 'pinned_line'}({site.pin!r})"

    allow_mixed_dtypes(patcher)
    header = f"from {__name__} import pinned_function, pinned_line"
    rewriter = Rewriter(patcher, knobs.source_pins, knobs.anchors, partial(edit_source, call=call), header)
    on_optimizer(patcher, lambda _: rewriter.check_files())


def pinned_line(pin: str) -> keep_fp32:
    note_pin(pin)
    return _pin_classes.get(pin, keep_fp32)()


def pinned_function(pin: str) -> Callable[..., Any]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def pinned(*args: Any, **kwargs: Any) -> Any:
            with pinned_line(pin):
                return function(*args, **kwargs)

        return pinned

    return decorate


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
        vars(module)["pinned_as"] = outermost, pin if pin in _pin_classes else earlier
        self._matched.add(pin)
        self._patcher.note("covers", pin, outermost)


def _pinned_forward(__forward: Any, __module: Any, *args: Any, **kwargs: Any) -> Any:
    name, pin = getattr(__module, "pinned_as", (None, ""))
    kind = _pin_classes.get(pin, keep_fp32)
    if name is not None:
        note_pin(name)
    if name is None or any(type(active) is kind for active in active_pins()):
        return __forward(__module, *args, **kwargs)
    with kind():
        return __forward(__module, *args, **kwargs)


def apply_operator_pins(patcher: Patcher, knobs: Knobs) -> None:
    allow_mixed_dtypes(patcher)
    for pin in knobs.operator_pins:
        on_import(patcher, "torch_npu" if pin.startswith("op:npu_") else "torch", partial(_pin_operator, patcher, pin))


def _pin_operator(patcher: Patcher, pin: str, package: Any) -> None:
    """An operator is pinned under each name and symbol by which Python code can call it."""

    def pinned(__call: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_pinnable(kwargs):
            return __call(*args, **kwargs)
        note_pin(pin)
        return _pin_classes.get(pin, keep_fp32)().run(__call, args, kwargs)

    name = pin.partition(":")[2]
    if not (operator_owners(name) and is_arithmetic(name)):
        near = nearest_names(name, [*dir(package if "npu_" in name else torch.Tensor), *dir(torch.nn.functional)])
        raise PinError(f"fp32_ops: {pin!r} names no operator that computes a tensor. The nearest are: {near}")
    symbol = "truediv" if name == "div" else name
    for each in (name, f"__{symbol}__", f"__r{symbol}__"):
        patch_operator(patcher, each, pinned)


def apply_cpu(patcher: Patcher, knobs: Knobs) -> None:
    _pin_classes.update(dict.fromkeys(knobs.cpu_ops, run_on_cpu))
    patcher.undo.callback(_pin_classes.clear)


class run_on_cpu(keep_fp32):
    """As `keep_fp32`, but each operator is computed by the CPU's kernel, and its result goes back to the device."""

    affects_fp32 = True

    def run(self, function: Any, args: Any, kwargs: Any) -> Any:
        function = FUSED_EQUIVALENTS.get(function.__name__.partition(".")[0], function)  # These have no CPU kernel.
        tensors, chip = tensors_among((args, kwargs)), getattr(torch, "emulated_chip", None)
        device = next((each.device for each in tensors if each.device.type != "cpu"), None)
        if not (device or chip) or "device" in kwargs:
            return super().run(function, args, kwargs)

        def call(move: Any = lambda x: x) -> Any:
            return call_in_fp32(function, args, kwargs, lambda x: widen(move(x) if torch.is_tensor(x) else x))

        if chip and not device:
            return chip.on_host(call, tensors)
        return map_operands(lambda x: x.to(device) if torch.is_tensor(x) else x, call(lambda x: x.cpu()))
