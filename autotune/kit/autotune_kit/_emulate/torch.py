"""Both chips in PyTorch, as a dispatch mode. float64 is left alone, and stands for the host's CPU."""

from __future__ import annotations

import os
import re
from functools import lru_cache, partial
from typing import Any, Callable

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autotune_kit import _events
from autotune_kit._apply.imports import on_import
from autotune_kit._apply.patcher import Patcher
from autotune_kit._apply.torch.fp32 import map_operands, tensors_among
from autotune_kit._emulate import FIRST_GENERATION, SECOND_GENERATION

CHIP_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_CONVOLUTIONS = r"_?convolution(_backward)?"
_PRODUCTS = r"b?mm|mv|_trilinear|(mkldnn|_cudnn)_rnn\w*|_\w*attention\w*|_transformer_encoder_layer_fwd"
_BIASED_PRODUCTS = r"(b?addb?mm|addmv)_?|_addmm_activation"  # Their first argument is only added.
_CASTS = r"_to_copy|(_foreach_)?copy_"
# These move or choose values, so an infinity that came in as data stays one. CTC keeps infinities for its own use.
_MOVES = r"""\w*(empty|full|zeros|ones)\w*|\w+_copy|(_foreach_)?zero_|(masked_|index_)?(fill|select|scatter)_?|clone|cat
    |stack|where|_?index(_put(_impl)?)?_?|gather|take|embedding|tri[ul]_?|\w+_pad\w*|repeat|roll|flip|sort|topk|resize_
    |set_|scalar_tensor|_unsafe_view|_?pin_memory|record_stream|(normal|uniform)_|_amp_\w+|_ctc_loss"""


def install(patcher: Patcher, name: str) -> None:
    chip = FirstGeneration(patcher) if name == FIRST_GENERATION else SecondGeneration()
    stack: Any = torch.utils._python_dispatch
    stack._push_mode(chip)
    patcher.undo.callback(stack._pop_mode)
    vars(torch)["emulated_chip"] = chip  # An exported file has its own copy of the knobs, and finds the chip here.
    patcher.undo.callback(vars(torch).pop, "emulated_chip")


@lru_cache(maxsize=None)
def _kind_of(func: Any) -> str:
    if getattr(func, "namespace", None) != "aten" or not hasattr(func, "overloadpacket"):
        return "move"
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    if has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"):
        return "composite"
    kinds = {"convolution": _CONVOLUTIONS, "product": _PRODUCTS, "biased product": _BIASED_PRODUCTS, "cast": _CASTS}
    for kind, pattern in {**kinds, "move": _MOVES, "gelu": "gelu(_|_backward)?"}.items():
        if re.fullmatch(pattern, func.overloadpacket.__name__, re.VERBOSE):
            return kind
    return "move" if func.is_view or torch.Tag.inplace_view in func.tags else "arithmetic"


def _is_on_chip(x: Any) -> bool:
    """A script that uses a GPU has its host tensors on the CPU, as it would beside a card."""
    if not isinstance(x, torch.Tensor) or x.dtype not in CHIP_TYPES or x.layout is not torch.strided or x.is_nested:
        return False
    return x.is_cuda or (x.is_cpu and not torch.cuda.is_initialized())  # type: ignore[no-untyped-call]


class Chip(TorchDispatchMode):
    """Hands `compute` each operator that would do arithmetic on the card."""

    name: str
    is_device = True  # The probe's mode stays above this one, as it would be above a card.
    supports_higher_order_operators = True
    allow_hf32 = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.has_overflowed = self._is_announced = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The compiler is off, and importing it takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = _kind_of(func), kwargs or {}
        wrappers = [each for each in types if each.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__]
        if wrappers and not any(each.__name__ in ("FakeTensor", "FunctionalTensor") for each in wrappers):
            return NotImplemented  # A DTensor or the like comes back as plain tensors.
        with torch._C.DisableTorchFunction():
            if kind == "move" or wrappers or torch.utils.data.get_worker_info():
                return func(*args, **kwargs)
            if kind == "composite":  # Inference mode hands over `linear` and the like whole.
                with self:
                    return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            if kind != "cast" and not any(map(_is_on_chip, tensors_among(args))):
                return func(*args, **kwargs)
            if not self._is_announced and kind != "cast" and torch._C._current_graph_task_id() != -1:
                self._is_announced = True
                _events.announce({"emulated": self.name})
            return self.compute(kind, func, args, kwargs)

    def compute(self, kind: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def check_overflow(self) -> bool:
        """Reads the overflow flag and clears it, as torch_npu's `npu_check_overflow` does."""
        was_set, self.has_overflowed = self.has_overflowed, False
        return was_set

    @staticmethod
    def on_host(call: Callable[..., Any], operands: list[Any]) -> Any:
        """Spares an operator of `cpu_ops`, and its backward pass. `call` takes a function that moves each operand."""
        if not any(map(_is_on_chip, operands)) or any(x.dtype == torch.float64 or x.is_complex() for x in operands):
            return call()
        narrow = {torch.float64: torch.float32, torch.complex128: torch.complex64}
        result = call(lambda x: x.double() if x.is_floating_point() else x)
        return map_operands(lambda x: x.to(narrow.get(x.dtype, x.dtype)) if torch.is_tensor(x) else x, result)


class SecondGeneration(Chip):  # type: ignore[no-untyped-call]
    name = SECOND_GENERATION

    def compute(self, kind: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if kind == "convolution" and self.allow_hf32:
            factors = 3 if "backward" in func.name() else 2  # The bias comes after them.
            args = (*map(_in_hf32, args[:factors]), *args[factors:])
        elif kind == "gelu" and os.environ.get("TORCH_NPU_USE_COMPATIBLE_IMPL") != "1":
            kwargs = {**kwargs, "approximate": "tanh"}
        return func(*args, **kwargs)


def _in_hf32(x: Any) -> Any:
    """Rounds fp32 to 11 stored bits of mantissa, with ties to even."""
    if x.dtype != torch.float32:
        return x
    bits = x.view(torch.int32)
    return torch.where(x.isnan(), x, ((bits + 0x7FF + ((bits >> 12) & 1)) & ~0xFFF).view(torch.float32))


class FirstGeneration(Chip):  # type: ignore[no-untyped-call]
    name = FIRST_GENERATION

    def __init__(self, patcher: Patcher) -> None:
        super().__init__()
        self._is_flag_cleared = False
        patcher.patch(torch.cuda, "is_bf16_supported", lambda *_, **__: False)
        self._patch_scaler(patcher, getattr(torch, "GradScaler", None) or torch.cuda.amp.GradScaler)
        sharded = "torch.distributed.fsdp.sharded_grad_scaler"
        on_import(patcher, sharded, lambda module: self._patch_scaler(patcher, module.ShardedGradScaler))
        for kernel in ("flash", "mem_efficient", "cudnn"):  # This chip has no fused attention.
            enable = getattr(torch.backends.cuda, f"enable_{kernel}_sdp", None)
            if enable:
                patcher.undo.callback(enable, getattr(torch.backends.cuda, f"{kernel}_sdp_enabled")())
                enable(False)

    def compute(self, kind: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if kind == "cast":  # A checkpoint in bf16 can still be converted.
            result = func(*args, **kwargs)
            targets = tensors_among(args[0] if func._schema.is_mutable else result)
            for target, source in zip(targets, tensors_among(args[1] if func._schema.is_mutable else args[0])):
                if target.dtype == torch.float16 != source.dtype:
                    self._saturate(target)
            return result
        if any(x.dtype == torch.bfloat16 for x in tensors_among(args)):
            raise RuntimeError(
                f"{func.overloadpacket.__name__} was given bfloat16, which the emulated {self.name} does not have. "
                f"Train in float16 or float32, or emulate {SECOND_GENERATION}."
            )
        if kind in ("arithmetic", "gelu"):
            result = func(*args, **kwargs)
        else:
            kept = int(kind == "biased product")
            result = func(*args[:kept], *map_operands(self._in_fp16, args[kept:]), **kwargs)
        if kind == "convolution":
            return map_operands(self._in_fp16, result)
        for x in tensors_among(args[0] if result is None else result):  # Operators on lists write their first.
            self._saturate(x)
        return result

    def _in_fp16(self, x: Any) -> Any:
        """Returns the values that fp16 can hold, in the tensor's own type."""
        return self._saturate(x.to(torch.float16, copy=True)).to(x.dtype) if _is_on_chip(x) else x

    def _saturate(self, x: Any) -> Any:
        """An infinity becomes the type's largest value and NaN becomes 0. The sum is only a quicker first look."""
        if _is_on_chip(x) and not abs(x.sum(dtype=torch.float32).item()) < torch.inf and not x.isfinite().all():
            self.has_overflowed = True
            x.nan_to_num_(0.0)
        return x

    def _patch_scaler(self, patcher: Patcher, kind: type) -> None:
        """torch_npu's scaler clears the flag before an update's first backward pass, and reads it as it unscales."""
        for name, wrapper in (("scale", self._scale), ("_unscale_grads_", self._unscale), ("update", self._update)):
            patcher.patch(kind, name, wrapper)

    def _scale(self, scale: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if scaler._enabled and not self._is_flag_cleared:
            self.has_overflowed, self._is_flag_cleared = False, True
        return scale(scaler, *args, **kwargs)

    def _unscale(self, unscale: Any, *args: Any, **kwargs: Any) -> Any:
        found = unscale(*args, **kwargs)
        for flag in list(found.values())[:1]:
            flag.add_(float(self.has_overflowed))
            if torch.distributed.is_available() and torch.distributed.is_initialized():
                torch.distributed.all_reduce(flag)  # A saturated gradient is finite, so no other rank could tell.
            flag.clamp_(max=1)
        return found

    def _update(self, update: Any, *args: Any, **kwargs: Any) -> Any:
        self._is_flag_cleared = False
        return update(*args, **kwargs)
