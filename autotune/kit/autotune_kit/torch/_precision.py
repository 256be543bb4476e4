"""The amp level and the pins. The model is changed only for the length of a `with`, and its weights stay fp32."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Any, Callable, Dict, Iterator, Sequence, Tuple

import torch
from torch import nn

from autotune_kit._nested import leaves_of, map_leaves, replaced
from autotune_kit._pins import resolve
from autotune_kit._settings import Half

Slot = Tuple[Dict[str, Any], str, Any]  # where a module keeps a weight or buffer, under which name, and the tensor

LEVELS = ("O0", "O1", "O2", "O3")
HALF_DTYPES = (torch.float16, torch.bfloat16)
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


def widen(value: Any) -> Any:
    return map_leaves(lambda leaf: leaf.float() if torch.is_tensor(leaf) and leaf.dtype in HALF_DTYPES else leaf, value)


def tensors_in(value: Any) -> list[Any]:
    return [leaf for leaf in leaves_of(value) if torch.is_tensor(leaf)]


def device_of(module: Any, arguments: Any) -> torch.device:
    devices = [tensor.device for tensor in (*islice(module.parameters(), 1), *tensors_in(arguments))]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def autocast_dtype(device: torch.device) -> Any:
    """None where autocast is off."""
    kind = device.type
    if not hasattr(torch, kind):  # such as "meta"
        return None
    if hasattr(torch, "get_autocast_dtype"):  # since PyTorch 2.4
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    if kind == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    if kind == "cuda":
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    backend = getattr(torch, kind)
    return backend.get_autocast_dtype() if backend.is_autocast_enabled() else None


def enter_disabled(enter: Callable[[Any], Any], region: Any) -> Any:
    """`enter` is `torch.autocast.__enter__`. A region that decorates a function is entered again, so it is kept."""
    with replaced(vars(region), "_enabled", False):
        return enter(region)


def run_in_fp32(module: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """What a pin does: `call` runs with wide inputs and weights, and without autocast."""
    with ExitStack() as undo:
        for inner in module.modules():
            _cast_tensors(inner, HALF_DTYPES, torch.float32, undo)
        device = device_of(module, (args, kwargs))
        if autocast_dtype(device):  # `module.float()` alone does nothing under autocast
            undo.enter_context(torch.autocast(device.type, enabled=False))
        return call(*widen(args), **widen(kwargs))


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
        self._masters: dict[int, list[Slot]] = {}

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
                self._masters[id(module)] = _cast_tensors(module, (torch.float32,), self.dtype, undo)
                # Inputs are cast where weights meet them: a parent may have made fp32 tensors of its own.
                if module._parameters or module is self.modules[""]:
                    undo.enter_context(replaced(vars(module), "forward", partial(self._in_half, module.forward)))
            for module in self._pinned:
                undo.enter_context(replaced(vars(module), "forward", partial(self._as_pinned, module, module.forward)))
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
            return run_in_fp32(module, module, args, kwargs)

    def hand_back(self, output: Any) -> Any:
        """The caller's matrix products refuse fp32. A scalar, such as a loss, never meets one and stays wide."""
        return cast(output, self.dtype, scalars=False) if self._casts_all else output

    def _in_half(self, __forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        args, kwargs = cast((args, kwargs), self.dtype)
        return __forward(*args, **kwargs)

    def _as_pinned(self, __module: Any, __forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.hand_back(run_in_fp32(__module, __forward, args, kwargs))


def _cast_tensors(module: Any, sources: Sequence[torch.dtype], dtype: torch.dtype, undo: ExitStack) -> list[Slot]:
    """Puts copies in the place of the module's own weights and buffers, and returns those."""
    slots = [(holder, *item) for holder in (module._parameters, module._buffers) for item in holder.items()]
    slots = [(holder, name, master) for holder, name, master in slots if master is not None and master.dtype in sources]
    for holder, name, master in slots:
        holder[name] = copy = master.to(dtype)
        undo.callback(_restore, holder, name, master, copy, None if copy.is_inference() else copy._version)
    return slots


def _restore(holder: dict[str, Any], name: str, master: Any, copy: Any, version: int | None) -> None:
    """Keeps what the module wrote meanwhile, such as a running mean."""
    written = holder[name]
    if written is not copy:
        holder[name] = cast(written, master.dtype)
        return
    is_running_statistic = copy.dtype == torch.float32 and name.startswith("running_")  # written with no new version
    if version is not None and not master.requires_grad and (is_running_statistic or copy._version != version):
        master.copy_(copy.detach())
    holder[name] = master


def _callable(module: Any) -> list[Any]:
    if isinstance(module, (nn.ModuleList, nn.ModuleDict)):
        return [member for child in module.children() for member in _callable(child)]
    return [module]


def _outermost(modules: list[Any]) -> list[Any]:
    inside = {id(inner) for module in modules for inner in module.modules() if inner is not module}
    return list({id(module): module for module in modules if id(module) not in inside}.values())
