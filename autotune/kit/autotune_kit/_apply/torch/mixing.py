"""What follows a pin. Its fp32 results are carried on by type promotion, up to an operator that refuses mixed dtypes.

Only those operators are patched. A matrix product goes back to half precision, a write takes the dtype of its
destination, and the others promote. Weights that a pin has kept from being cast serve as master weights.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from functools import partial
from typing import Any, Callable

import torch
import torch.utils.checkpoint

from autotune_kit._apply.patcher import Patcher
from autotune_kit._apply.torch.fp32 import (
    HALF_DTYPES,
    active_pins,
    call_in_fp32,
    is_autocast_on,
    map_operands,
    tensors_among,
)

PRODUCTS = """linear bilinear matmul __matmul__ mm bmm addmm baddbmm addbmm einsum tensordot
    scaled_dot_product_attention conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d prelu
    lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell""".split()  # noqa: SIM905
WRITES = """__setitem__ index_put_ index_add_ index_copy_ scatter_ scatter_add_ scatter_reduce_ masked_scatter_
    lerp_ addmm_ baddbmm_""".split()  # noqa: SIM905
PROMOTED = """index_put index_add index_copy scatter scatter_add scatter_reduce masked_scatter lerp dot inner mv addmv
    cross cdist complex polar grid_sample allclose isclose binary_cross_entropy cross_entropy nll_loss huber_loss
    embedding_bag""".split()  # noqa: SIM905
NORMS = ("batch_norm", "instance_norm", "layer_norm", "group_norm", "rms_norm")
WEIGHTED_LAYERS = ("Linear", "Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d")


def allow_mixed_dtypes(patcher: Patcher) -> None:
    if not patcher.is_first("mixed dtypes"):
        return
    for names, wrapper in ((PRODUCTS, _product), (WRITES, _write), (PROMOTED, _promoted), (NORMS, _norm)):
        for name in names:
            patch_operator(patcher, name, wrapper)
    for name in ("half", "bfloat16", "float", "to"):
        patcher.patch(torch.nn.Module, name, partial(_cast_module, patcher, name), guarded=False)
    patcher.patch(torch, "set_default_dtype", partial(_set_default_dtype, patcher), guarded=False)
    patcher.patch(torch, "compile", _compile, guarded=False)
    patcher.patch(torch.utils.checkpoint.CheckpointFunction, "apply", _checkpoint, guarded=False)
    if hasattr(torch.utils.checkpoint, "_checkpoint_without_reentrant_generator"):
        patcher.patch(torch.utils.checkpoint, "_checkpoint_without_reentrant_generator", _checkpoint, guarded=False)


def operator_owners(name: str) -> list[Any]:
    owners: list[Any] = [torch, torch.Tensor, torch.nn.functional, torch.linalg, torch.special, torch.fft]
    owners += [torch._VF] if name.startswith(("lstm", "gru", "rnn_")) else []
    owners += [sys.modules.get("torch_npu")] if name.startswith("npu_") else []
    return [owner for owner in owners if callable(getattr(owner, name, None))]


def patch_operator(patcher: Patcher, name: str, wrapper: Callable[..., Any]) -> None:
    """Patches an operator under each of its public names. TorchScript goes on compiling the original."""
    scripting: Any = torch.jit._builtins
    for owner in operator_owners(name):
        original = getattr(owner, name)
        patcher.patch(owner, name, wrapper, guarded=False)
        patched, builtin = getattr(owner, name), scripting._find_builtin(original)
        patched.__prepare_scriptable__ = getattr(original, "__prepare_scriptable__", partial(lambda own: own, original))
        if owner is torch.Tensor and not hasattr(owner, f"_unpatched_{name}"):
            setattr(owner, f"_unpatched_{name}", original)  # The compiler traces only the methods that it finds here.
        if builtin:
            scripting._register_builtin(patched, builtin)
            patcher.undo.callback(scripting._get_builtin_table().pop, id(patched), None)


def use_as_master(patcher: Patcher, weight: Any, dtype: torch.dtype) -> None:
    """The layer that holds this weight goes on computing in `dtype`, from a copy that is made for each call."""
    weight.script_dtype = dtype
    if patcher.is_first("master weights"):
        for name in WEIGHTED_LAYERS:
            patcher.patch(getattr(torch.nn, name), "forward", _layer_forward, guarded=False)


def _mixed_half(operands: Any) -> torch.dtype | None:
    """Returns the half dtype among these operands, if fp32 is among them too."""
    half, has_fp32 = None, False
    for tensor in tensors_among(operands):
        if tensor.dtype is torch.float32:
            has_fp32 = True
        elif tensor.dtype in HALF_DTYPES:
            half = half or tensor.dtype
    return half if has_fp32 else None


def _cast_floats(operands: Any, dtype: torch.dtype) -> Any:
    def cast(value: Any) -> Any:
        return value.to(dtype=dtype) if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    return map_operands(cast, operands)


def _product(__call: Any, *args: Any, **kwargs: Any) -> Any:
    factors = (*args, *kwargs.values()) if kwargs else args
    if __call.__name__ == "scaled_dot_product_attention":  # Its mask may be fp32 in any case.
        factors = (*args[:3], kwargs.get("query"), kwargs.get("key"), kwargs.get("value"))
    half = None if is_autocast_on() else _mixed_half(factors)
    if half:  # Within a pin, and at O0, these casts give fp32.
        args, kwargs = _cast_floats(args, half), kwargs and _cast_floats(kwargs, half)
    return __call(*args, **kwargs)


def _write(__call: Any, __target: Any, *args: Any, **kwargs: Any) -> Any:
    if _mixed_half((__target, args, kwargs)) and __target.is_floating_point():
        with torch._C.DisableTorchFunction():  # No pin may keep this cast from rounding.
            args, kwargs = _cast_floats((args, kwargs), __target.dtype)
    return __call(__target, *args, **kwargs)


def _promoted(__call: Any, *args: Any, **kwargs: Any) -> Any:
    return call_in_fp32(__call, args, kwargs) if _mixed_half((args, kwargs)) else __call(*args, **kwargs)


def _norm(__call: Any, *args: Any, **kwargs: Any) -> Any:
    """The CPU's kernels, and batch norm's anywhere, take a half input with fp32 weights as they are."""
    values = tensors_among((args, kwargs))[0]
    is_taken = values.dtype in HALF_DTYPES and (values.device.type == "cpu" or __call.__name__ in NORMS[:2])
    return __call(*args, **kwargs) if is_taken else _promoted(__call, *args, **kwargs)


def _cast_module(patcher: Patcher, name: str, cast: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    named = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32}
    dtype = named.get(name) or torch._C._nn._parse_to(*args, **kwargs)[1]
    result = cast(module, *args, **kwargs)
    for weight in module.parameters() if dtype else ():
        vars(weight).pop("script_dtype", None)
        if dtype in HALF_DTYPES and weight.is_floating_point() and weight.dtype != dtype:
            use_as_master(patcher, weight, dtype)
    return result


def _layer_forward(forward: Any, layer: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    dtype = getattr(layer.weight, "script_dtype", None)
    return forward(layer, input.to(dtype) if dtype and not is_autocast_on() else input, *args, **kwargs)


def _set_default_dtype(patcher: Patcher, set_default: Any, dtype: torch.dtype) -> None:
    """Model loaders build half weights this way. Within a pin they come out in fp32, and serve as master weights."""

    def register(module: Any, name: str, weight: Any) -> None:
        if weight is not None and weight.dtype == torch.float32 and active_pins():
            use_as_master(patcher, weight, dtype)

    set_default(torch.empty(0, dtype=dtype).dtype)
    if dtype in HALF_DTYPES and active_pins() and patcher.is_first("loaded weights"):
        patcher.undo.callback(torch.nn.modules.module.register_module_parameter_registration_hook(register).remove)


def _compile(compile: Any, *args: Any, **kwargs: Any) -> Any:
    """The compiler takes entering a pin for a side effect, and by default refuses those in a checkpointed function."""
    compiled = compile(*args, **kwargs)
    with suppress(AttributeError):  # An older release breaks the graph there.
        vars(torch)["_dynamo"].config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    return compiled


def _checkpoint(__checkpoint: Any, __function: Any, *args: Any, **kwargs: Any) -> Any:
    """The backward pass calls the function again, and must do so within the pins of its first call."""
    for pin in active_pins()[-1:]:
        __function = pin(__function)
    return __checkpoint(__function, *args, **kwargs)
