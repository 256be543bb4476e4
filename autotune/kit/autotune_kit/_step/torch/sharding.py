"""Keeps a PyTorch model whole and in fp32 on every rank, whatever DDP, FSDP2 or DeepSpeed is asked to do with it."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any, Iterator

import torch
import torch.distributed as dist

from autotune_kit._apply.imports import on_import
from autotune_kit._apply.patcher import Patcher
from autotune_kit._apply.torch.engines import patch_on_import
from autotune_kit._nested import replaced
from autotune_kit._step.framework import Function

HALF = (torch.float16, torch.bfloat16)
NAMES = {"fp16": torch.float16, "bf16": torch.bfloat16, "bfloat16": torch.bfloat16}  # in DeepSpeed's config


class WholeModels:
    def __init__(self, patcher: Patcher) -> None:
        self.is_unsharded = False
        self.keeps_in: Any = None  # the half type of any weight
        self.computes_in: Any = None  # the type of the copies that an engine makes of all weights
        self.reduces_in: Any = None
        self._modules: dict[int, Any] = {}
        self._fsdp = torch.nn.ModuleList()  # the modules whose gradients FSDP would have averaged
        self._divisor, self._syncs = 0.0, True
        patcher.patch(torch.nn.parallel.DistributedDataParallel, "__init__", self._wrap)
        patch_on_import(patcher, "deepspeed.runtime.engine", "DeepSpeedEngine.__init__", self._wrap)
        patch_on_import(patcher, "deepspeed.runtime.config", "DeepSpeedConfig._initialize_params", self._configure)
        patch_on_import(patcher, "deepspeed.runtime.zero.partition_parameters", "Init.__init__", self._zero_init)
        on_import(patcher, "torch.distributed.fsdp", partial(self._patch_fsdp, patcher))

    def widen(self, model: Any) -> None:
        self._modules.update((id(module), module) for module in model.modules())
        for tensor in (each for each in chain(model.parameters(), model.buffers()) if each.dtype in HALF):
            self.keeps_in = tensor.autotune_dtype = tensor.dtype
            tensor.data = tensor.data.float()

    def buffer_types(self) -> dict[str, Any]:
        buffers = (item for module in self._modules.values() for item in module.named_buffers(recurse=False))
        return {name: _own_type(each) for name, each in buffers if each.is_floating_point()}

    @contextmanager
    def narrowed(self) -> Iterator[None]:
        """The modules hold casts of their weights, through which the gradients still reach the weights."""
        with ExitStack() as undo:
            for module in self._modules.values():
                for held, engine in ((module._parameters, self.computes_in), (module._buffers, None)):
                    for name, each in list(held.items()):
                        if each is not None and each.is_floating_point():
                            undo.enter_context(replaced(held, name, each.to(engine or _own_type(each))))
            yield

    def average_gradients(self) -> None:
        for gradient in (weight.grad for weight in self._fsdp.parameters() if weight.grad is not None and self._syncs):
            dist.all_reduce(gradient)
            gradient /= self._divisor or dist.get_world_size()

    def _wrap(self, __init: Function, __wrapper: Any, *args: Any, **kwargs: Any) -> None:
        """Stands in for the constructor of DDP or of DeepSpeed's engine, which fixes the gradients' type."""
        self.widen(next(each for each in (*args, *kwargs.values()) if isinstance(each, torch.nn.Module)))
        __init(__wrapper, *args, **kwargs)

    def _patch_fsdp(self, patcher: Patcher, fsdp: Any) -> None:
        if hasattr(fsdp, "fully_shard"):
            patcher.patch(fsdp, "fully_shard", self._fully_shard)
            patcher.patch(fsdp.FSDPModule, "set_requires_gradient_sync", self._set_sync)
            if hasattr(fsdp.FSDPModule, "set_gradient_divide_factor"):
                patcher.patch(fsdp.FSDPModule, "set_gradient_divide_factor", self._set_divisor)

    def _fully_shard(self, shard: Function, module: Any, **options: Any) -> Any:
        """FSDP2 is told to ignore every weight, so that the module still gets its methods."""
        policy, mesh = options.pop("mp_policy", None), options.get("mesh")
        self.computes_in = getattr(policy, "param_dtype", None) or self.computes_in
        self.is_unsharded, self.reduces_in = True, getattr(policy, "reduce_dtype", None) or self.computes_in
        parts = torch.nn.ModuleList(module if isinstance(module, list) else [module])
        self.widen(parts)
        if not any(each.is_meta for each in parts.parameters()):
            parts.to(mesh.device_type if mesh else torch._C._get_accelerator().type)
        self._fsdp += [parts]
        for name in ("full_tensor", "to_local"):  # The script takes its weights and their norms for shards.
            setattr(torch.Tensor, name, lambda tensor, **_: tensor)
        return shard(module, **{**options, "ignored_params": set(parts.parameters())})

    def _set_divisor(self, _: Any, __: Any, factor: float) -> None:
        self._divisor = factor

    def _set_sync(self, _: Any, __: Any, requires_gradient_sync: bool, **___: Any) -> None:
        self._syncs = requires_gradient_sync

    def _zero_init(self, initialize: Function, context: Any, *_: Any, **__: Any) -> None:
        initialize(context, enabled=False)

    def _configure(self, initialize: Function, config: Any, given: dict[str, Any]) -> None:
        halves = [dtype for name, dtype in NAMES.items() if given.get(name, {}).get("enabled") is True]
        self.computes_in = next(iter(halves), None)
        self.reduces_in = NAMES.get(given.get("communication_data_type", ""), self.computes_in)
        self.is_unsharded |= bool(given.get("zero_optimization", {}).get("stage"))
        dropped = (*NAMES, "zero_optimization", "communication_data_type", "data_types")
        initialize(config, {name: value for name, value in given.items() if name not in dropped})


def _own_type(tensor: Any) -> Any:
    return getattr(tensor, "autotune_dtype", tensor.dtype)
