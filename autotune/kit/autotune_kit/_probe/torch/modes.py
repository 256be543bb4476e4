"""How the probe gets between a script and its operators."""

from __future__ import annotations

import os
from functools import partial, wraps
from inspect import isfunction
from typing import Any, Callable

import torch
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from autotune_kit._apply.patcher import Patcher


class ProbeMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, dispatch: Callable[..., Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dispatch = dispatch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        wrappers = [kind for kind in types if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__]
        if any(kind.__name__ in ("FakeTensor", "FunctionalTensor") for kind in wrappers):
            return func(*args, **(kwargs or {}))  # These only work out shapes.
        if wrappers:
            return NotImplemented  # A DTensor or the like comes back as plain tensors.
        with torch._C.DisableTorchFunction():
            return self._dispatch(func, args, kwargs or {})

    def install(self, is_wanted: bool) -> None:
        """The mode goes below the script's own, so that their `with` blocks still nest."""
        stack: Any = torch.utils._python_dispatch
        others = [stack._pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
        modes = [self] * is_wanted + [each for each in reversed(others) if each is not self]
        for mode in sorted(modes, key=lambda each: not hasattr(each, "is_device")):  # An emulated chip stays lowest.
            stack._push_mode(mode)


def before_compiled_code(patcher: Patcher, callback: Callable[[], None]) -> None:
    def compile(plain: Any, model: Any = None, **options: Any) -> Any:
        if model is None:  # It is used as a decorator.
            return partial(compile, plain, **options)
        compiled = plain(model, **options)
        if options.get("disable") or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
            return compiled
        if not isfunction(compiled):
            callback()
            return compiled

        @wraps(compiled)
        def called(*args: Any, **kwargs: Any) -> Any:  # Libraries compile functions that a job may never call.
            callback()
            return compiled(*args, **kwargs)

        return called

    patcher.patch(torch, "compile", compile)


def show_rounding_of_literals(patcher: Patcher) -> None:
    """`torch.tensor` rounds its data before any operator runs, so it is made to cast them."""

    def made(plain: Any, *args: Any, **kwargs: Any) -> Any:
        real = plain(*args, **kwargs)
        if kwargs.get("dtype") not in (torch.float16, torch.bfloat16) or not args or torch.is_tensor(args[0]):
            return real
        cast = plain(*args, **{**kwargs, "dtype": torch.float32}).detach().to(real.dtype)
        return cast.requires_grad_(real.requires_grad) if not real.is_meta and torch.equal(cast, real) else real

    _device_constructors()  # The default device applies to the functions that this sees when it is first called.
    for name in ("tensor", "as_tensor"):
        patcher.patch(torch, name, made)
        torch.jit._builtins._register_builtin(getattr(torch, name), f"aten::{name}")


def call_in_fp16(__unchecked: list[str], __call: Any, __module: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps `Module.__call__`, and puts each outermost call under fp16 autocast."""
    weight = next(__module.parameters(), None)
    if weight is None or torch._C._is_any_autocast_enabled():
        return __call(__module, *args, **kwargs)
    try:
        with torch.autocast(weight.device.type, torch.float16):
            output = __call(__module, *args, **kwargs)
    except RuntimeError:  # Its parts are then tried one by one.
        __unchecked += [f"{type(__module).__name__}, which does not run in fp16 here"] * (not __module._modules)
        return __call(__module, *args, **kwargs)
    return tree_map(lambda x: x.float() if torch.is_tensor(x) and x.dtype == torch.float16 else x, output)
