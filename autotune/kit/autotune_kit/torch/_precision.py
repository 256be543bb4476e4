"""The kit's amp levels. The model is changed only for the length of a `with`, and its weights stay fp32."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Iterator

import torch
from torch import nn

from autotune_kit._apply.knobs import Knobs
from autotune_kit._apply.patcher import Patcher
from autotune_kit._apply.torch.module_pins import ModulePins
from autotune_kit._apply.torch.names import named_modules
from autotune_kit._apply.torch.operator_pins import apply_operator_pins
from autotune_kit._apply.torch.precision import HALF_TYPES
from autotune_kit._apply.torch.source_pins import apply_source_pins
from autotune_kit._nested import map_leaves, replaced

LEVELS = ("O0", "O1", "O2", "O3")
BATCH_NORMS = (nn.modules.batchnorm._NormBase,)  # Their kernels take half inputs with fp32 weights and statistics.
FP32_LAYERS = {"O2": (*BATCH_NORMS, nn.LayerNorm, nn.GroupNorm), "O3": BATCH_NORMS}
PATCHER = Patcher()


def cast(value: Any, dtype: torch.dtype) -> Any:
    return map_leaves(
        lambda leaf: leaf.to(dtype) if torch.is_tensor(leaf) and leaf.is_floating_point() else leaf, value
    )


class Precision:
    def __init__(self, model: Any, knobs: Knobs) -> None:
        self.level, self._dtype = str(knobs.amp_level), HALF_TYPES[str(knobs.amp_dtype)]
        modules = named_modules(model)
        self.modules, self._model = dict(modules), modules[0][1]
        if knobs.fp32_ops or self.level in FP32_LAYERS:
            pins = ModulePins(PATCHER, knobs)
            pins.mark(modules)
            pins.check(self.modules)
            apply_operator_pins(PATCHER, knobs)
        if knobs.source_pins:
            apply_source_pins(PATCHER, knobs)
        inner = self._model.modules() if self.level in FP32_LAYERS else ()
        self._half = [
            each for each in inner if not (isinstance(each, FP32_LAYERS[self.level]) or "pinned_as" in vars(each))
        ]

    @contextmanager
    def applied(self) -> Iterator[None]:
        with self.half_weights(), self.autocast():
            yield

    @contextmanager
    def half_weights(self) -> Iterator[None]:
        """It must span the backward pass too, in which activation checkpointing runs modules again."""
        with ExitStack() as undo:
            for module in self._half:
                _cast_tensors(module, self._dtype, undo)
                # Inputs are cast where weights meet them, since a parent may have made fp32 tensors of its own.
                if module._parameters or module is self._model:
                    undo.enter_context(replaced(vars(module), "forward", partial(self._in_half, module.forward)))
            yield

    def autocast(self) -> Any:
        device = next(self._model.parameters(), torch.empty(0)).device
        return torch.autocast(device.type, self._dtype) if self.level == "O1" else ExitStack()

    def _in_half(self, __forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        args, kwargs = cast((args, kwargs), self._dtype)
        return __forward(*args, **kwargs)


def _cast_tensors(module: Any, dtype: torch.dtype, undo: ExitStack) -> None:
    """Puts copies in the place of the module's own weights and buffers."""
    for holder in (module._parameters, module._buffers):
        for name, master in list(holder.items()):
            if master is not None and master.dtype == torch.float32:
                holder[name] = copy = master.to(dtype)
                undo.callback(_restore, holder, name, master, copy, None if copy.is_inference() else copy._version)


def _restore(holder: dict[str, Any], name: str, master: Any, copy: Any, version: int | None) -> None:
    """Keeps what the module wrote meanwhile, such as a running mean."""
    written = holder[name]
    if written is copy and version is not None and not master.requires_grad and copy._version != version:
        master.copy_(copy.detach())
    holder[name] = master if written is copy else cast(written, master.dtype)
