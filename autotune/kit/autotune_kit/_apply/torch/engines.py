"""Training engines that own a setting. Each is seen as the script configures it."""

from __future__ import annotations

from functools import partial
from operator import attrgetter
from typing import Any, Callable

from autotune_kit._apply.imports import on_import
from autotune_kit._apply.patcher import Patcher

SCALING_ENGINES = {  # These scale the loss, or take the gradients away, out of our sight.
    "Megatron": ("megatron.core.distributed.distributed_data_parallel", "DistributedDataParallel"),
    "FSDP 1": ("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel"),
    "pipeline stages": ("torch.distributed.pipelining.stage", "_PipelineStageBase"),
}
FSDP_POLICIES = {
    "torch.distributed.fsdp._fully_shard._fsdp_api": "MixedPrecisionPolicy",
    "torch.distributed._composable.fsdp._fsdp_api": "MixedPrecisionPolicy",  # before PyTorch 2.6
    "torch.distributed.fsdp.api": "MixedPrecision",
}


def patch_on_import(patcher: Patcher, module: str, path: str, wrapper: Callable[..., Any]) -> None:
    owner, _, name = path.rpartition(".")
    on_import(patcher, module, lambda found: patcher.patch(attrgetter(owner)(found) if owner else found, name, wrapper))


def on_scaling_engine(patcher: Patcher, callback: Callable[[str], None]) -> None:
    def create(__engine: str, __create: Any, *args: Any, **kwargs: Any) -> Any:
        callback(__engine)
        return __create(*args, **kwargs)

    for engine, (module, name) in SCALING_ENGINES.items():
        patch_on_import(patcher, module, f"{name}.__init__", partial(create, engine))


def on_fsdp_policy(patcher: Patcher, wrapper: Callable[..., Any]) -> None:
    for module, name in FSDP_POLICIES.items():
        patch_on_import(patcher, module, f"{name}.__init__", wrapper)


def on_deepspeed(patcher: Patcher, change: Callable[[dict[str, Any], dict[str, Any]], None]) -> None:
    """`change` gets copies of the config's sections `fp16` and `bf16`, and DeepSpeed then reads those."""

    def read(initialize: Any, config: Any, values: dict[str, Any]) -> Any:
        fp16, bf16 = dict(values.get("fp16", {})), dict(values.pop("bfloat16", None) or values.get("bf16", {}))
        change(fp16, bf16)
        values.update(fp16=fp16, bf16=bf16)  # DeepSpeed has made `values` a copy of the script's own.
        return initialize(config, values)

    patch_on_import(patcher, "deepspeed.runtime.config", "DeepSpeedConfig._initialize_params", read)


def on_apex(patcher: Patcher, change: Callable[[dict[str, Any]], None]) -> None:
    """`change` gets the keywords of `amp.initialize`, `opt_level` among them."""

    def initialize(call: Any, *args: Any, **kwargs: Any) -> Any:
        options = {"opt_level": "O1", **dict(zip(("enabled", "opt_level"), args[2:])), **kwargs}
        change(options)
        return call(*args[:2], **options)

    patch_on_import(patcher, "apex.amp", "initialize", initialize)
