"""The hook on every module call: pins, the amp level, and the script's own calls for the probe."""

from __future__ import annotations

import math
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Callable, Iterable, Iterator

import torch
from torch import nn

from autotune_kit import _events
from autotune_kit._nested import map_leaves, replaced
from autotune_kit._watch.run import Run, digest
from autotune_kit._watch.torch.autocast import Autocast
from autotune_kit._watch.torch.names import Names, Place, is_compiling
from autotune_kit._watch.torch.setups import Setups
from autotune_kit.torch._isolation import snapshot
from autotune_kit.torch._precision import HALF_DTYPES, autocast_dtype, cast, device_of, run_in_fp32, tensors_in, widen
from autotune_kit.torch._subject import sample_of

is_in_transform = getattr(torch._C, "_are_functorch_transforms_active", lambda: False)  # PyTorch 1.11 has none


@dataclass
class ScriptCall:
    """A call of a module from outside any other."""

    module: Any
    args: Any
    kwargs: Any
    device: torch.device
    autocast: Any  # its dtype, if on
    with_gradients: bool
    output: Any = None

    @property
    def has_failed(self) -> bool:
        """Minus infinity does not count, since masks hold it."""
        outputs = [tensor for tensor in tensors_in(self.output) if _is_plain(tensor) and tensor.is_floating_point()]
        return self.with_gradients and not all((tensor < math.inf).all() for tensor in outputs)


class _Thread(threading.local):
    is_inside = False  # a module
    is_pinned = False


class Forward:
    def __init__(self, run: Run, setups: Setups) -> None:
        self._run, self._setups, self._knobs = run, setups, run.request.knobs
        self.names = Names(run, self._knobs.fp32_ops)
        self.autocast = Autocast(run)
        self.pinned: dict[str, str] = {}  # the dtype in which each has run
        self.undone_pins: list[str] = []  # by an autocast region of the module's own
        self.weights_dtype: Any = None  # of trained weights that the script keeps in half precision
        self.has_half_weights = False  # frozen ones too
        self.batch_digest: str | None = None
        self.calls: dict[Any, ScriptCall] = {}  # the latest of each module, in the first step and in probed ones
        self.is_probed = False  # the step that is under way
        self.on_abandoned: Callable[[], None] = lambda: None  # a failed call is followed by another, with no backward
        self._is_first_step = True
        self._is_watching = True  # the script, and not a probe or a backward pass
        self._has_other_level = False
        self._thread = _Thread()
        self._unhook: Callable[[], None] | None = None
        setups.on_found = self._remove_hook
        self.prepare(step=1)

    def prepare(self, step: int) -> None:
        """The hook stays only where it has work, so that the script's own recipe costs nothing."""
        self.is_probed = self._run.wants_probe(step) and self._knobs.amp_level != "O0"
        self._is_first_step = step == 1
        if not self.is_probed:
            self.calls = {}
        is_needed = step <= 2 or self.is_probed or self._knobs.fp32_ops or self._has_other_level
        if not is_needed or self._setups.hides_modules:
            self._remove_hook()
        elif not self._unhook and self._run.active:
            self._unhook = self._run.patch(nn.Module, "__call__", self._call, guarded=False)

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Nothing that runs in it is taken for the script's doing."""
        with replaced(vars(self), "_is_watching", False), replaced(vars(self.autocast), "script_dtype", None):
            yield

    def narrowed(self, module: Any, arguments: Any, output: Any) -> Any:
        """Without autocast, half weights refuse a pin's fp32 result. A scalar, such as a loss, never meets them."""
        dtypes = (tensor.dtype for tensor in (*tensors_in(arguments), *module.parameters()))
        dtype = next((dtype for dtype in dtypes if dtype in HALF_DTYPES), None) if self.has_half_weights else None
        return output if dtype is None else cast(output, dtype, scalars=False)

    def _remove_hook(self) -> None:
        if self._unhook:
            self._unhook()
        self._unhook = None

    def _call(self, __call: Callable[..., Any], __module: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return __call(__module, *args, **kwargs)
        if __module not in self.names.places:
            with self._run.guard():
                self._meet(__module)
        place, call = self.names.places.get(__module), partial(__call, __module)
        if place is None or not self._unhook:
            return call(*args, **kwargs)
        if place.pinned_as:
            call = partial(self._call_pinned, __module, place.pinned_as, call)
        if self._thread.is_inside:
            return call(*args, **kwargs)
        self._thread.is_inside = True
        try:
            return self._call_from_script(__module, place, call, args, kwargs)
        finally:
            self._thread.is_inside = False

    def _meet(self, module: Any) -> None:
        new = self.names.add(module)
        self._setups.see(new)
        weights = [weight for inner in new for weight in inner.parameters(False) if weight.dtype in HALF_DTYPES]
        trained = next((weight.dtype for weight in weights if weight.requires_grad), None)
        self.weights_dtype = self.weights_dtype or trained
        self._note_half_weights(weights)
        level = self._knobs.amp_level
        if weights and not self._setups.engine and (level == "O0" or (level == "O1" and trained)):
            self._has_other_level = True
            dtype = weights[0].dtype
            with torch.inference_mode(False):  # an evaluation may come first
                new[0].float()
            for place in filter(None, map(self.names.places.get, new)):
                place.narrow_dtype = dtype

    def _note_half_weights(self, weights: Iterable[Any]) -> None:
        """Many scripts halve their model, or a copy of it, only to evaluate it."""
        if not self.has_half_weights and any(weight.dtype in HALF_DTYPES for weight in weights):
            self.has_half_weights = True
            _events.write({"half_weights": True})

    def _call_from_script(self, module: Any, place: Place, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._note_half_weights(islice(module.parameters(), 1))
        recorded = None
        if self._is_watching and (self.is_probed or self._is_first_step):
            with self._run.guard():
                recorded = self._record(module, place, args, kwargs)
        if self._has_other_level:
            args, kwargs = widen((args, kwargs))
        if place.narrow_dtype and self._knobs.amp_level == "O1":
            with torch.autocast(device_of(module, (args, kwargs)).type, place.narrow_dtype):
                output = call(*args, **kwargs)
        else:
            output = call(*args, **kwargs)
        if recorded:
            with self._run.guard():
                recorded.output = output = map_leaves(_alias, output) if self.is_probed else output
        return output

    def _record(self, module: Any, place: Place, args: Any, kwargs: Any) -> ScriptCall | None:
        if torch._C._is_tracing() or is_in_transform():
            return None  # its tensors are placeholders, and what we did with them would become part of the trace
        if self.batch_digest is None and torch.is_grad_enabled():
            self.batch_digest = digest_of(tensors_in((args, kwargs)))
        if threading.current_thread() is not threading.main_thread() or torch.utils.data.get_worker_info():
            return None  # a replica of DataParallel, or a loader's transform
        device = device_of(module, (args, kwargs))
        owner = module if any(True for _ in module.parameters()) else place.name  # a loss may be made anew each time
        key = owner, torch.is_grad_enabled()  # a look at the model before the backward pass must not hide its training
        if self.is_probed and key in self.calls and self.calls[key].has_failed:
            self.on_abandoned()
        self.calls.pop(key, None)
        args, kwargs = snapshot((args, kwargs)) if self.is_probed else ((), {})
        call = ScriptCall(module, args, kwargs, device, autocast_dtype(device), torch.is_grad_enabled())
        self.calls[key] = call
        return call

    def _call_pinned(self, __module: Any, __name: str, __call: Any, *args: Any, **kwargs: Any) -> Any:
        is_autocast = autocast_dtype(device_of(__module, (args, kwargs)))
        was_pinned = self._thread.is_pinned
        if was_pinned and not is_autocast:
            return __call(*args, **kwargs)
        self._thread.is_pinned, regions = True, self.autocast.entered
        try:
            output = run_in_fp32(__module, __call, args, kwargs)
        finally:
            self._thread.is_pinned = was_pinned
        if __name not in self.pinned and not was_pinned and self._is_watching:
            if self.autocast.entered > regions:
                self.undone_pins.append(__name)
            dtypes = (tensor.dtype for tensor in tensors_in(output) if tensor.is_floating_point())
            self.pinned[__name] = str(next(dtypes, torch.float32)).replace("torch.", "")
        return output if is_autocast else self.narrowed(__module, (args, kwargs), output)


def digest_of(tensors: list[Any]) -> str | None:
    plain = [tensor for tensor in tensors if _is_plain(tensor) and tensor.numel() and not tensor.is_complex()]
    return digest(sample_of(widen(tensor.detach())).cpu().numpy() for tensor in plain) if plain else None


def _is_plain(tensor: Any) -> bool:
    """Not a shard, a sparse tensor or a placeholder."""
    is_special = (
        tensor.is_meta or getattr(tensor, "is_nested", False) or tensor.is_quantized or tensor.layout != torch.strided
    )
    return type(tensor) in (torch.Tensor, nn.Parameter) and not is_special


def _alias(leaf: Any) -> Any:
    """Its gradient is only what the script does with it, whereas that of `logits` holds the model's own loss too."""
    return leaf.view_as(leaf) if torch.is_tensor(leaf) and leaf.grad_fn and _is_plain(leaf) else leaf
