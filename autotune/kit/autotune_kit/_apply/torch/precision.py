"""`amp_level`, `amp_dtype` and `switches`.

O0 is the script with no cast to half precision at all, and `amp_dtype` makes each such cast give the other half type.
O1 gives fp32 master weights to a script that trains half ones.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from autotune_kit._apply.imports import on_import
from autotune_kit._apply.knobs import Knobs
from autotune_kit._apply.patcher import Patcher
from autotune_kit._apply.torch.engines import on_apex, on_deepspeed, on_fsdp_policy
from autotune_kit._apply.torch.fp32 import HALF_DTYPES, is_transport, keep_fp32
from autotune_kit._apply.torch.mixing import allow_mixed_dtypes, patch_operator, use_as_master
from autotune_kit._apply.torch.optimizers import on_optimizer, weights_of

HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
TAKING_A_DTYPE = """to type tensor as_tensor asarray arange linspace logspace eye empty zeros ones full rand randn
    empty_like zeros_like ones_like full_like rand_like randn_like new_tensor new_empty new_zeros new_ones new_full
    softmax log_softmax sum mean cumsum""".split()  # noqa: SIM905


def apply_precision(patcher: Patcher, knobs: Knobs) -> None:
    level = knobs.amp_level
    if level == "O0" or knobs.amp_dtype:
        _redirect_casts(patcher, torch.float32 if level == "O0" else HALF_TYPES[str(knobs.amp_dtype)])
    if level in ("O0", "O1"):
        _widen_trained_weights(patcher)
    if level == "O1":
        for name in ("half", "bfloat16", "to"):
            patcher.patch(torch.nn.Module, name, _keep_master_weights, guarded=False)
    if level:
        on_apex(patcher, partial(_set_apex_level, level))
    switches = {*knobs.switches, *(["no-hf32"] if level == "O0" else [])}  # HF32 keeps 11 of fp32's 24 bits.
    on_import(patcher, "torch_npu", lambda _: _set_switches(patcher, switches))
    if "no-hf32" in switches and "emulated_chip" in vars(torch):
        vars(torch)["emulated_chip"].allow_hf32 = False
        patcher.note("switched")


def _redirect_casts(patcher: Patcher, dtype: torch.dtype) -> None:
    def is_other_half(value: Any) -> bool:
        return isinstance(value, torch.dtype) and value in HALF_DTYPES and value != dtype

    def redirect(__call: Any, *args: Any, **kwargs: Any) -> Any:
        if any(is_other_half(value) for value in (*args, *kwargs.values())) and not is_transport():
            args = tuple(dtype if is_other_half(value) else value for value in args)
            kwargs = {key: dtype if is_other_half(value) else value for key, value in kwargs.items()}
        return __call(*args, **kwargs)

    def enter_autocast(enter: Any, region: Any) -> Any:
        own = region._enabled, region.fast_dtype  # A region that decorates a function is entered again.
        region._enabled, region.fast_dtype = (False, own[1]) if dtype == torch.float32 else (own[0], dtype)
        try:
            return enter(region)
        finally:
            region._enabled, region.fast_dtype = own

    def make_weight(make: Any, kind: type, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint can hold half weights that no line of the script casts."""
        is_half = type(data) is torch.Tensor and is_other_half(data.dtype)
        return make(kind, data.to(dtype) if is_half else data, *args, **kwargs)

    def set_deepspeed(fp16: dict[str, Any], bf16: dict[str, Any]) -> None:
        if fp16.get("enabled") or bf16.get("enabled"):
            fp16["enabled"], bf16["enabled"] = dtype == torch.float16, dtype == torch.bfloat16

    allow_mixed_dtypes(patcher)
    for name in TAKING_A_DTYPE:
        patch_operator(patcher, name, redirect)
    for name, half in (("half", torch.float16), ("bfloat16", torch.bfloat16)):
        patch_operator(patcher, name, partial(_cast_by_to, half))
    patcher.patch(torch.autocast, "__enter__", enter_autocast, guarded=False)  # CUDA's and torch_npu's end up here.
    patcher.patch(torch.nn.Parameter, "__new__", make_weight, guarded=False)
    on_fsdp_policy(patcher, redirect)
    on_deepspeed(patcher, set_deepspeed)


def _cast_by_to(half: torch.dtype, cast: Any, tensor: Any, **kwargs: Any) -> Any:
    return tensor.to(half, **kwargs)


def _keep_master_weights(cast: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(weight.requires_grad for weight in module.parameters()):
        return cast(module, *args, **kwargs)
    with keep_fp32():
        return cast(module, *args, **kwargs)


def _widen_trained_weights(patcher: Patcher) -> None:
    """Weights that became half in some other way are widened before DDP's buckets or an optimizer's state are made."""

    def widen(weights: Any) -> None:
        for weight in weights:
            if weight.requires_grad and weight.dtype in HALF_DTYPES:
                use_as_master(patcher, weight, weight.dtype)
                weight.data = weight.data.float()

    def distribute(create: Any, wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        widen(module.parameters())
        create(wrapper, module, *args, **kwargs)

    allow_mixed_dtypes(patcher)
    patcher.patch(torch.nn.parallel.DistributedDataParallel, "__init__", distribute)
    on_optimizer(patcher, lambda optimizer: widen(weights_of(optimizer)))


def _set_apex_level(level: str, options: dict[str, Any]) -> None:
    if options["opt_level"] != level:
        options["opt_level"] = level
        for name in ("keep_batchnorm_fp32", "master_weights", "cast_model_type", "patch_torch_functions"):
            options.pop(name, None)  # apex refuses those of another level.


def _set_switches(patcher: Patcher, switches: set[str]) -> None:
    npu = vars(torch)["npu"]
    if "no-hf32" in switches:
        npu.conv.allow_hf32 = npu.matmul.allow_hf32 = False
    if "no-private-formats" in switches:
        npu.config.allow_internal_format = False
    patcher.note("switched")
