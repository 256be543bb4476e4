"""What the script does by itself: its precision, its loss scale, its engine and its first batch."""

from __future__ import annotations

import sys
import threading
from typing import Any

import torch

from autotune_kit._apply.knobs import DYNAMIC
from autotune_kit._apply.torch.engines import on_apex, on_deepspeed, on_fsdp_policy, on_scaling_engine
from autotune_kit._apply.torch.fp32 import HALF_DTYPES, is_compiling
from autotune_kit._apply.torch.names import ModuleNames, modules_in
from autotune_kit._apply.torch.optimizers import never_compiled
from autotune_kit._nested import leaves_of
from autotune_kit._watch.run import AttachedProcess, digest

HALF_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
DIGEST_VALUES = 512  # of each tensor


class Script:
    def __init__(self, run: AttachedProcess) -> None:
        self._run = run
        self.engine: str | None = None  # It may scale the loss unseen, so the loss is then taken from the log.
        self.loss_scale: float | str = 1
        self.drops_overflow: bool | None = None  # None if the script has no scaler
        self.batch_digest: str | None = None
        self.has_half_state = False
        self.result_types: set[str] = set()  # the half types that modules really returned in the first training step
        self._engine_level: tuple[str, Any] | None = None  # and its dtype, where an engine makes the casts
        self._autocast_dtype: Any = None  # of the regions in which it trains
        self._is_settled = False
        self._checked: set[int] = set()
        self.names = ModuleNames(run) if run.request.probes else None
        self._first_step_patches = [
            run.patch(torch.autocast, "__enter__", self._enter_autocast, guarded=False),
            run.patch(torch.nn.Module, "__call__", self._call, guarded=False),
        ]
        on_scaling_engine(run, self._see_engine)
        on_fsdp_policy(run, self._see_policy)
        on_deepspeed(run, self._see_deepspeed)
        on_apex(run, self._see_apex)

    def precision(self, weights: list[Any]) -> tuple[str, str | None, list[str]]:
        """Returns the script's own level and half type, and the levels that it can take. Call it once, at an update."""
        self._is_settled = True
        compiler = sys.modules.get("torch._dynamo.utils")
        has_compiled = compiler and compiler.counters["frames"]  # Undoing a patch would have its graphs compiled again.
        for undo in () if has_compiled else reversed(self._first_step_patches):
            undo()
        dtypes = (getattr(weight, "script_dtype", weight.dtype) for weight in weights)
        narrow = next((dtype for dtype in dtypes if dtype in HALF_DTYPES), None)
        self.has_half_state |= bool(narrow)
        plain = ("O3", narrow) if narrow else ("O1" if self._autocast_dtype else "O0", self._autocast_dtype)
        level, dtype = self._engine_level or plain
        if self.engine == "apex.amp":
            levels = ["O0", "O1", "O2", "O3"]
        elif self.engine == "Megatron":
            levels = [level]
        else:
            levels = sorted({"O0", level, *(["O1"] if level == "O3" else [])})
        return level, HALF_NAMES.get(dtype), levels

    def _see_engine(self, engine: str) -> None:
        self.engine = engine
        self._run.unsupported(["loss_scale", "drop_overflow"], f"the script uses {engine}")

    def _see_policy(self, create: Any, policy: Any, *args: Any, **kwargs: Any) -> None:
        dtype = args[0] if args else kwargs.get("param_dtype")
        if dtype in HALF_DTYPES:
            self._engine_level = "O2", dtype
        create(policy, *args, **kwargs)

    def _see_deepspeed(self, fp16: dict[str, Any], bf16: dict[str, Any]) -> None:
        self.engine = "DeepSpeed"
        if fp16.get("enabled"):
            self._engine_level = "O2", torch.float16
            self.loss_scale, self.drops_overflow = fp16.get("loss_scale") or DYNAMIC, True
            return
        self._run.unsupported(["loss_scale", "drop_overflow"], "DeepSpeed scales the loss only in fp16")
        if bf16.get("enabled"):
            self._engine_level = "O2", torch.bfloat16

    def _see_apex(self, options: dict[str, Any]) -> None:
        level = options["opt_level"]
        self.engine, self._engine_level = "apex.amp", (level, None if level == "O0" else torch.float16)
        self.loss_scale = options.get("loss_scale") or (DYNAMIC if level in ("O1", "O2") else 1)
        self._run.unsupported(["amp_dtype", "drop_overflow"], "the script uses apex.amp")

    def _enter_autocast(self, enter: Any, region: Any) -> Any:
        if region._enabled and region.fast_dtype in HALF_DTYPES and torch.is_grad_enabled():
            self._autocast_dtype = self._autocast_dtype or region.fast_dtype
        return enter(region)

    def _call(__self, __call: Any, __module: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or __self._is_settled:
            return __call(__module, *args, **kwargs)
        if id(__module) not in __self._checked:
            with __self._run.guard():
                __self._see_call(__module, leaves_of((args, kwargs)))
        result = __call(__module, *args, **kwargs)
        if isinstance(result, torch.Tensor) and result.requires_grad and result.dtype in HALF_NAMES:
            __self.result_types.add(HALF_NAMES[result.dtype])
        return result

    @never_compiled
    def _see_call(self, module: Any, arguments: list[Any]) -> None:
        is_traced = torch._C._is_tracing() or torch._C._are_functorch_transforms_active()
        if is_traced or not torch.is_grad_enabled() or threading.current_thread() is not threading.main_thread():
            return
        for _, part in modules_in(module):
            self._checked.add(id(part))
            state = (*part._parameters.values(), *part._buffers.values())
            self.has_half_state |= any(getattr(tensor, "dtype", None) in HALF_DTYPES for tensor in state)
        self.batch_digest = self.batch_digest or digest_of(arguments)


def digest_of(values: list[Any]) -> str | None:
    """Returns a digest of a sample of each dense tensor, or of this rank's shard of it."""
    tensors = (getattr(value, "_local_tensor", value) for value in values)
    samples = [
        tensor.detach().flatten()[:: tensor.numel() // DIGEST_VALUES + 1].cpu().double().numpy()
        for tensor in tensors
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.is_complex()) and tensor.numel()
    ]
    return digest(samples) if samples else None
