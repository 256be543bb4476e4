"""The amp level and the pins. The model is changed only for the length of a `with`, and its weights stay fp32."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import nn

from autotune_kit._nested import map_leaves, replaced
from autotune_kit._pins import resolve
from autotune_kit._settings import Half

LEVELS = ("O0", "O1", "O2", "O3")
BATCH_NORMS = (nn.modules.batchnorm._NormBase,)  # their kernels take half inputs with fp32 weights and statistics
O2_KEEPS = (*BATCH_NORMS, nn.LayerNorm, nn.GroupNorm)


def unwrapped(model: Any) -> Any:
    """Names mean the same on one card as on eight, and compiled or not."""
    if isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if hasattr(model, "_orig_mod") else model


def modules_of(model: Any) -> dict[str, Any]:
    return dict(unwrapped(model).named_modules(remove_duplicate=False))


def cast(value: Any, dtype: torch.dtype, *, scalars: bool = True) -> Any:
    def change(leaf: Any) -> Any:
        is_float = isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
        return leaf.to(dtype) if is_float and (scalars or leaf.ndim) else leaf

    return map_leaves(change, value)


class Precision:
    def __init__(self, model: Any, level: str, half: Half, pins: Sequence[str]) -> None:
        self.modules = modules_of(model)
        paths = resolve(pins, self.modules)
        self.level = "O0" if "" in paths else level
        self.dtype = torch.float16 if half.name == "fp16" else torch.bfloat16
        self._casts_all = self.level in ("O2", "O3")
        if self.level == "O2":
            paths += [path for path, module in self.modules.items() if isinstance(module, O2_KEEPS)]
        self._pinned = _outermost([member for path in paths for member in _callable(self.modules[path])])
        wide = {id(inner) for module in self._pinned for inner in module.modules()}
        inner = (module for module in self.modules[""].modules() if id(module) not in wide)
        self._narrow = [module for module in inner if self._casts_all and not isinstance(module, BATCH_NORMS)]
        self._masters: dict[int, list[tuple[dict[str, Any], str, Any]]] = {}

    @property
    def device(self) -> torch.device:
        return next(self.modules[""].parameters(), torch.empty(0)).device

    @contextmanager
    def applied(self) -> Iterator[None]:
        with self.installed(), self.autocast():
            yield

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Also for the backward pass, in which activation checkpointing runs modules again."""
        if self.level == "O0":
            yield
            return
        with ExitStack() as undo:
            for module in self._narrow:
                self._narrow_tensors(module, undo)
                # Inputs are cast where weights meet them: a parent may have made fp32 tensors of its own.
                if module._parameters or module is self.modules[""]:
                    undo.enter_context(replaced(vars(module), "forward", partial(self._in_half, module.forward)))
            for module in self._pinned:
                undo.enter_context(replaced(vars(module), "forward", partial(self._as_pinned, module.forward)))
            undo.callback(self._masters.clear)
            yield

    def autocast(self) -> Any:
        return torch.autocast(self.device.type, self.dtype) if self.level == "O1" else ExitStack()

    def in_fp32(self, module: Any, args: Any, kwargs: Any) -> Any:
        """Run any module as if it were pinned, while the rest stays as installed."""
        with ExitStack() as undo:
            for inner in module.modules():
                for holder, name, master in self._masters.get(id(inner), ()):
                    undo.enter_context(replaced(holder, name, master))
                if "forward" in vars(inner):
                    undo.enter_context(replaced(vars(inner), "forward", partial(type(inner).forward, inner)))
            return self._widened(module, args, kwargs)

    def hand_back(self, output: Any) -> Any:
        """The caller's matrix products refuse fp32. A scalar, such as a loss, never meets one and stays wide."""
        return cast(output, self.dtype, scalars=False) if self._casts_all else output

    def _narrow_tensors(self, module: Any, undo: ExitStack) -> None:
        for holder in (module._parameters, module._buffers):
            for name, master in list(holder.items()):
                if master is None or master.dtype != torch.float32:
                    continue
                narrow = master.to(self.dtype)
                self._masters.setdefault(id(module), []).append((holder, name, master))
                holder[name] = narrow
                undo.callback(_restore, holder, name, master, narrow, narrow._version)

    def _in_half(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        args, kwargs = cast((args, kwargs), self.dtype)
        return forward(*args, **kwargs)

    def _as_pinned(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.hand_back(self._widened(forward, args, kwargs))

    def _widened(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        args, kwargs = cast((args, kwargs), torch.float32)
        with torch.autocast(self.device.type, enabled=False):  # `module.float()` alone does nothing under autocast
            return forward(*args, **kwargs)


def _restore(holder: dict[str, Any], name: str, master: Any, narrow: Any, version: int) -> None:
    """Keeps what the module wrote meanwhile, such as a running mean."""
    written = holder[name]
    if written is not narrow:
        holder[name] = cast(written, torch.float32)
        return
    if narrow._version != version and not master.requires_grad:
        master.copy_(narrow.detach())
    holder[name] = master


def _callable(module: Any) -> list[Any]:
    if isinstance(module, (nn.ModuleList, nn.ModuleDict)):
        return [member for child in module.children() for member in _callable(child)]
    return [module]


def _outermost(modules: list[Any]) -> list[Any]:
    inside = {id(inner) for module in modules for inner in module.modules() if inner is not module}
    return list({id(module): module for module in modules if id(module) not in inside}.values())
