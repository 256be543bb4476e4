"""`keep_fp32`: within it, operators get fp32 operands and no autocast, and casts to half precision do nothing."""

from __future__ import annotations

import sys
from functools import partial, wraps
from typing import Any, Callable

import torch
from torch.overrides import TorchFunctionMode

HALF_DTYPES = (torch.float16, torch.bfloat16)
CASTS = ("to", "type", "type_as", "half", "bfloat16")
# Code that stores tensors or sends them between ranks needs the dtypes that it asks for.
TRANSPORT_MODULES = (
    *("torch._utils", "torch.serialization", "torch.storage", "torch.multiprocessing", "torch.distributed"),
    *("safetensors", "deepspeed.", "megatron.core.distributed", "megatron.core.tensor_parallel.mappings"),
)
FORWARDING_MODULES = ("torch._tensor", "torch.overrides", "torch.utils._device")

pin_listeners: list[Callable[[str], None]] = []  # Each is told the name of a pin whenever its code runs.
is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)  # PyTorch 2.3 added it.
_arithmetic: dict[str, bool] = {}


class keep_fp32(TorchFunctionMode):
    """A context manager, or a function's decorator."""

    def __init__(self, *names: str) -> None:
        super().__init__()
        self.names = names

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        kind, names = type(self), self.names

        @wraps(function)
        def pinned(*args: Any, **kwargs: Any) -> Any:
            with kind(*tell_listeners(names)):
                return function(*args, **kwargs)

        return pinned

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        if name in ("checkpoint", "tag_activation_checkpoint"):  # The compiler shows it as one operator.
            return function(self(args[0]), *args[1:], **kwargs)
        if writes(kwargs) or not (name in CASTS or is_arithmetic(name)) or is_transport():
            return function(*args, **kwargs)
        return self.run(torch.Tensor.float if name in ("half", "bfloat16") else function, args, kwargs)

    @staticmethod
    def run(function: Any, args: Any, kwargs: Any) -> Any:
        return call_in_fp32(function, args, kwargs)


class run_on_cpu(keep_fp32):
    """As `keep_fp32`, but each operator is computed by the CPU's kernel, and its result goes back to the device."""

    @staticmethod
    def run(function: Any, args: Any, kwargs: Any) -> Any:
        device = next((each.device for each in tensors_among((args, kwargs)) if each.device.type != "cpu"), None)
        chip = getattr(torch, "emulated_chip", None)
        if not (device or chip) or function.__name__ in (*CASTS, "float") or "device" in kwargs:
            return call_in_fp32(function, args, kwargs)
        if chip and not device:
            return chip.on_host(partial(call_in_fp32, function, args, kwargs), tensors_among((args, kwargs)))
        result = call_in_fp32(function, args, kwargs, lambda each: each.cpu())
        return map_operands(lambda each: each.to(device) if isinstance(each, torch.Tensor) else each, result)


def call_in_fp32(function: Any, args: Any, kwargs: Any, move: Callable[[Any], Any] | None = None) -> Any:
    def widen(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return torch.float32 if isinstance(value, torch.dtype) and value in HALF_DTYPES else value
        value = move(value) if move else value
        return value.float() if value.dtype in HALF_DTYPES else value

    wide_args, wide_kwargs = map_operands(widen, (args, kwargs))
    if is_autocast_on():
        devices = [each.device.type for each in tensors_among((wide_args, wide_kwargs))]
        with torch.autocast(next((kind for kind in devices if kind not in ("cpu", "meta")), "cpu"), enabled=False):
            result = function(*wide_args, **wide_kwargs)
    else:
        result = function(*wide_args, **wide_kwargs)
    if function.__name__ in ("batch_norm", "instance_norm"):  # These have updated copies of the running statistics.
        for own, copy in zip(tensors_among((args, kwargs))[1:], tensors_among((wide_args, wide_kwargs))[1:]):
            if own is not copy and not isinstance(own, torch.nn.Parameter) and not own.requires_grad:
                own.copy_(copy)
    return result


def writes(kwargs: dict[str, Any]) -> bool:
    return bool(kwargs.get("inplace")) or kwargs.get("out") is not None


def map_operands(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([map_operands(change, item) for item in value])
    if type(value) is dict:
        return {key: map_operands(change, item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "n_fields"):  # such as the values and indices of `torch.max`
        return type(value)([change(item) for item in value])
    return change(value)


def tensors_among(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple, dict)):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in tensors_among(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def is_autocast_on() -> bool:
    return bool(getattr(torch._C, "_is_any_autocast_enabled", lambda: True)())


def active_pins() -> list[keep_fp32]:
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return [mode for mode in modes if isinstance(mode, keep_fp32)]


def while_tracing(function: Any) -> Any:
    """`torch.compile` calls such a function once, as it traces, and takes the result for a constant."""
    function._dynamo_marked_constant = True  # The public decorator would import the compiler.
    return function


@while_tracing
def tell_listeners(names: tuple[str, ...]) -> tuple[str, ...]:
    for listener in pin_listeners:
        for name in names:
            listener(name)
    return names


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


def is_transport() -> bool:
    """Whether the operator that is being called was called by one of TRANSPORT_MODULES."""
    if is_compiling():
        return False
    frame: Any = sys._getframe(1)
    own = __name__.partition("._apply")[0] + "."  # the package, or the one file that it was joined into
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module not in FORWARDING_MODULES and not f"{module}.".startswith(own):
            return bool(module.startswith(TRANSPORT_MODULES) and not module.endswith(".zero.linear"))
        frame = frame.f_back
    return False
