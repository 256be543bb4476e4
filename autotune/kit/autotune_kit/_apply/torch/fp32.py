"""`keep_fp32`: within it, operators get fp32 operands and no autocast, and casts to half precision do nothing."""

from __future__ import annotations

import sys
from functools import wraps
from typing import Any, Callable

import torch
from torch.overrides import TorchFunctionMode

HALF_DTYPES = (torch.float16, torch.bfloat16)
CASTS = ("to", "type", "type_as", "half", "bfloat16")
CONTAINERS = (list, tuple, dict)
# Code that stores tensors or sends them between ranks needs the dtypes that it asks for.
TRANSPORT_MODULES = (
    *("torch._utils", "torch.serialization", "torch.storage", "torch.multiprocessing", "torch.distributed"),
    *("safetensors", "deepspeed.", "megatron.core.distributed", "megatron.core.tensor_parallel.mappings"),
)
# These only pass a call on. The last is this package, or the one file that it was joined into.
FORWARDING_MODULES = ("torch._tensor.", "torch.overrides.", "torch.utils._device.", f"{__name__.split('._apply')[0]}.")

is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)  # PyTorch 2.3 added it.
_arithmetic: dict[str, bool] = {}


class keep_fp32(TorchFunctionMode):
    """A context manager, or a function's decorator."""

    affects_fp32 = False  # whether `run` must also get the operators that are in fp32 already
    _widened: tuple[Any, int, Any] = (None, 0, None)  # the latest half activation, its version, and its fp32 copy

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        kind = type(self)

        @wraps(function)
        def pinned(*args: Any, **kwargs: Any) -> Any:
            with kind():
                return function(*args, **kwargs)

        return pinned

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in ("checkpoint", "tag_activation_checkpoint"):  # The compiler shows it as one operator.
            return function(self(args[0]), *args[1:], **kwargs)
        if name in CASTS and not is_transport():
            return call_in_fp32(torch.Tensor.float if name in ("half", "bfloat16") else function, args, kwargs)
        is_affected = self.affects_fp32 or is_autocast_on() or has_half(args) or (kwargs and has_half(kwargs.values()))
        if is_affected and is_arithmetic(name) and is_pinnable(kwargs):
            return self.run(function, args, kwargs)
        return function(*args, **kwargs)

    def run(self, function: Any, args: Any, kwargs: Any) -> Any:
        return call_in_fp32(function, args, kwargs, self._widen_once)

    def _widen_once(self, value: Any) -> Any:
        """An activation that a line uses several times is copied once, as an edit by hand would do it."""
        if not (isinstance(value, torch.Tensor) and value.dtype in HALF_DTYPES and torch.is_grad_enabled()):
            return widen(value)
        if self._widened[0] is not value or self._widened[1] != value._version:
            if is_compiling() or value.grad_fn is None:
                return value.float()
            self._widened = value, value._version, value.float()
        return self._widened[2]


def widen(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in HALF_DTYPES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF_DTYPES else value


def call_in_fp32(function: Any, args: Any, kwargs: Any, convert: Callable[[Any], Any] = widen) -> Any:
    wide_args, wide_kwargs = map_operands(convert, args), kwargs and map_operands(convert, kwargs)
    if is_autocast_on():
        with _autocast_off((wide_args, wide_kwargs)):
            result = function(*wide_args, **wide_kwargs)
    else:
        result = function(*wide_args, **wide_kwargs)
    if function.__name__ in ("batch_norm", "instance_norm"):  # These have updated copies of the running statistics.
        for own, copy in zip(tensors_among((args, kwargs))[1:], tensors_among((wide_args, wide_kwargs))[1:]):
            if own is not copy and not isinstance(own, torch.nn.Parameter) and not own.requires_grad:
                own.copy_(copy)
    return result


def _is_any_or_npu_autocast_on() -> bool:
    npu = vars(torch).get("npu")
    return bool(torch._C._is_any_autocast_enabled() or (npu and npu.is_autocast_enabled()))


_IS_NPU_COUNTED = hasattr(torch, "get_autocast_dtype")  # PyTorch's own, quicker test has counted NPUs since 2.4.
is_autocast_on = torch._C._is_any_autocast_enabled if _IS_NPU_COUNTED else _is_any_or_npu_autocast_on


def _autocast_off(operands: Any) -> Any:
    if not is_compiling():
        return torch._C._DisableAutocast()  # It is much quicker than the public call, but cannot be compiled.
    cards = [each.device.type for each in tensors_among(operands) if each.device.type not in ("cpu", "meta")]
    return torch.autocast(cards[0] if cards else "cpu", enabled=False)


def has_half(values: Any) -> bool:
    """Whether any of these is a half tensor or a half dtype, or a list that holds one."""
    for value in values:
        dtype = value.dtype if isinstance(value, torch.Tensor) else value
        if dtype is torch.float16 or dtype is torch.bfloat16 or (type(value) in (list, tuple) and has_half(value)):
            return True
    return False


def map_operands(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: map_operands(change, item) for key, item in value.items()}
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "n_fields")):  # as from `torch.max`
        return type(value)([map_operands(change, x) if isinstance(x, CONTAINERS) else change(x) for x in value])
    return change(value)


def tensors_among(value: Any) -> list[Any]:
    tensors = []
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, CONTAINERS) else [value]:
        if isinstance(item, torch.Tensor):
            tensors.append(item)
        elif isinstance(item, CONTAINERS):
            tensors += tensors_among(item)
    return tensors


def active_pins() -> list[keep_fp32]:
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return [mode for mode in modes if isinstance(mode, keep_fp32)]


def while_tracing(function: Any) -> Any:
    """`torch.compile` calls such a function once, as it traces, and takes the result for a constant."""
    function._dynamo_marked_constant = True  # The public decorator would import the compiler.
    return function


@while_tracing
def is_arithmetic(name: str) -> bool:
    """Whether an operator computes a new tensor. A view or a write must get the script's own tensor, and no copy."""
    if name not in _arithmetic:
        plain = name.strip("_") if name.startswith("__") else name
        plain = {"truediv": "div", "floordiv": "div", "mod": "remainder"}.get(plain, plain)
        is_reflected = name in ("__radd__", "__rmul__", "__rdiv__", "__rtruediv__", "__rpow__", "__rmatmul__")
        spaces = (f"{space}::{plain}" for space in ("aten", "npu"))
        schemas = [schema for each in spaces for schema in torch._C._jit_get_schemas_for_operator(each)]
        results = [result for schema in schemas if not schema.is_mutable for result in schema.returns]
        tensors = [result for result in results if "Tensor" in str(result.type)]
        computes = bool(tensors) and not any(result.alias_info for result in tensors)
        is_composite = any(name in vars(module) for module in (torch.nn.functional, torch.functional)) and not schemas
        is_exempt = name in ("grad", "__getitem__", "index", "cpu", "cuda") or plain.endswith("_")
        _arithmetic[name] = (computes or is_reflected or is_composite) and not is_exempt
    return _arithmetic[name]


def is_pinnable(kwargs: dict[str, Any]) -> bool:
    return not (kwargs.get("inplace") or kwargs.get("out") is not None or is_transport())


def is_transport() -> bool:
    """Whether the operator that is being called was called by one of TRANSPORT_MODULES."""
    frame: Any = None if is_compiling() else sys._getframe(2)
    while frame:
        module = f"{frame.f_globals.get('__name__')}."
        if not module.startswith(FORWARDING_MODULES):
            return module.startswith(TRANSPORT_MODULES) and not module.endswith(".zero.linear.")
        frame = frame.f_back
    return False
