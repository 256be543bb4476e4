"""Probes a script whose loss we cannot compute: its module calls are repeated, with the gradients that they got."""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Iterable, Sequence

import torch

from autotune_kit import _events
from autotune_kit._nested import map_leaves, replaced
from autotune_kit._probe import Probe
from autotune_kit._settings import HALVES, Scaling
from autotune_kit._trace import Look, Trace
from autotune_kit._watch.run import Run
from autotune_kit._watch.torch.forward import Forward, ScriptCall
from autotune_kit.torch._ascend import chip_flag_kept
from autotune_kit.torch._isolation import isolated, outside_checkpoint, snapshot
from autotune_kit.torch._precision import HALF_DTYPES, autocast_dtype, run_in_fp32, tensors_in
from autotune_kit.torch._subject import TorchSubject, weights_by_owner

LIFTS = (1.0, 2.0**8, 2.0**15, 2.0**24, 2.0**32)  # of the loss, until its gradients are safe in half precision
HALF_LOSS_SCALE = 2.0**13  # the gradient of a loss is the scale itself, which must fit the loss's dtype


@dataclass(frozen=True)
class Batch:
    calls: list[ScriptCall]
    gradients: dict[int, Any]  # of the unscaled loss in fp32, by the id of each output that it depends on

    @property
    def size(self) -> int:
        first = self.calls[0]
        return next((len(tensor) for tensor in tensors_in((first.args, first.kwargs)) if tensor.ndim), 1)


class Prober:
    """Decides which backward passes are probed."""

    def __init__(self, run: Run, forward: Forward) -> None:
        self.forward = forward
        self._subject = RepeatedCalls(forward)
        self._probe: Probe | None = None
        self._step = 1
        self._probed: set[Any] = set()  # in this step, so that of many micro-batches only the first is

    def prepare(self, step: int) -> None:
        self._step, self._probed = step, set()
        self.forward.prepare(step)

    def take_batch(self, losses: Sequence[Any] = (), scale: Any = 1.0) -> Batch | None:
        """Before a backward pass from `losses`, which the script has multiplied by `scale`."""
        latest, self.forward.calls = self.forward.calls, {}
        if not self.forward.is_probed or self._probed.issuperset(latest):
            return None
        self._probed.update(latest)
        calls = {key: call for key, call in latest.items() if call.output is not None}
        outputs = [tensor for call in calls.values() for tensor in tensors_in(call.output) if tensor.requires_grad]
        gradients: dict[int, Any] = {}
        if [loss.numel() for loss in losses] == [1]:
            if losses[0].dtype == torch.float16:
                self._subject.largest_scale = HALF_LOSS_SCALE
            with _events.clock.stopped(), self.forward.unwatched(), chip_flag_kept(losses[0].device):
                gradients = _gradients(losses[0], float(scale), outputs)
        trained = {weight for call in calls.values() if call.with_gradients for weight in call.module.parameters()}
        chosen = []
        for key, call in calls.items():
            weights = set(call.module.parameters())
            if any(id(tensor) in gradients for tensor in tensors_in(call.output)):
                chosen.append(call)
            elif weights and call.with_gradients:  # such as a generator, whose backward pass is still to come
                chosen.append(call)
                self.forward.calls[key] = call
            elif call.has_failed or (weights and weights.isdisjoint(trained)):  # a teacher, not an earlier evaluation
                chosen.append(call)
        return Batch(chosen, gradients) if chosen else None

    def examine(self, batch: Batch | None, scaling: Scaling) -> None:
        if batch is None:
            return
        dtype = self.forward.weights_dtype or self.forward.autocast.script_dtype
        self._subject.predicts = dtype is None
        half = HALVES["bf16" if dtype == torch.bfloat16 else "fp16"]
        self._probe = self._probe or Probe(self._subject, half, scaling)
        with self.forward.unwatched():
            self._probe.examine(self._step, batch)


def _widen_weights(modules: Iterable[Any], undo: ExitStack) -> None:
    """With copies that take the gradient themselves, since a half weight's would be rounded on its way back."""
    copies: dict[Any, Any] = {}  # tied weights stay tied
    for module in modules:
        for name, weight in module._parameters.items():
            if weight is not None and weight.dtype in HALF_DTYPES:
                wide = copies.setdefault(weight, weight.detach().float().requires_grad_(weight.requires_grad))
                undo.enter_context(replaced(module._parameters, name, wide))


def _gradients(loss: Any, scale: float, outputs: list[Any]) -> dict[int, Any]:
    """Not those of the script's own pass, which may have underflowed already."""
    best: dict[int, Any] = {}
    for lift in LIFTS if outputs else ():
        try:
            found = torch.autograd.grad(
                loss, outputs, torch.full_like(loss, 1 / scale) * lift, retain_graph=True, allow_unused=True
            )
        except RuntimeError:  # as where reentrant checkpointing lies between two calls
            break
        reached = {id(output): gradient for output, gradient in zip(outputs, found) if gradient is not None}
        peaks = [float(gradient.float().abs().max()) for gradient in reached.values() if gradient.dtype in HALF_DTYPES]
        if best and not all(map(math.isfinite, peaks)):
            break
        best = {key: gradient.float() / lift for key, gradient in reached.items()}
        if not all(peak < 1 for peak in peaks) or not peaks:
            break
    return best


class RepeatedCalls(TorchSubject):
    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self.predicts = False  # what fp16 would do to a script in fp32
        self.classes: dict[str, str] = {}
        self.paths: list[str] = []
        self._modules: dict[str, Any] = {}  # of the call in hand, since two models may use the same path
        self._latest_call: tuple[Any, Any] = (None, None)
        self._device = torch.device("cpu")
        self._samples: int | None = None  # of a batch that does not fit
        self._is_forward_only = False
        self._has_seen_gradients = False
        self._is_exact_pass = self._casts_by_itself = False

    @property
    def notes(self) -> list[str]:  # type: ignore[override]
        notes = {
            f"only the first {self._samples} samples of each batch could be probed": self._samples,
            "no gradient could be checked, so the loss scale was not judged": not self._has_seen_gradients,
            "some modules cast to half precision by themselves, and were not checked": self._casts_by_itself,
        }
        return [note for note, holds in notes.items() if holds]

    def look(self, tensor: Any) -> Look:
        self._casts_by_itself |= self._is_exact_pass and tensor.dtype in HALF_DTYPES
        return super().look(tensor)

    def shrink(self, batch: Batch) -> bool:
        """Ever smaller slices, and then the same without a backward pass."""
        samples = (self._samples or batch.size) // 2
        if not samples and self._is_forward_only:
            return False
        self._samples, self._is_forward_only = samples or None, self._is_forward_only or not samples
        return True

    def run(self, batch: Batch, trace: Trace, *, half: bool, scale: float) -> None:
        self._is_exact_pass = not half
        modules = {module: self._name(module) for call in batch.calls for module in call.module.modules()}
        named = [(name, module) for module, name in modules.items() if name]
        self._list_candidates(named, trace)  # also if this pass fails
        with isolated([call.module for call in batch.calls], batch.calls[0].device), ExitStack() as undo:
            self.watch(named, trace, undo)
            if not half:
                undo.enter_context(self._forward.autocast.off())
                _widen_weights(modules, undo)
            inputs: list[Any] = []
            results: dict[int, Any] = {}  # by the id of the script's own output
            for call in batch.calls:
                arguments = map_leaves(lambda leaf: self._input(leaf, batch, results, inputs), (call.args, call.kwargs))
                output = self._repeat(call, *snapshot(arguments), half=half)
                results.update(zip(map(id, tensors_in(call.output)), tensors_in(output)))
            if not results:
                kind = type(batch.calls[-1].output).__name__
                raise TypeError(f"its output is a {kind}, and not a tensor or a tuple, dict or dataclass of them")
            used = [key for key in results if key in batch.gradients]
            trace.end_forward([results[key] for key in used or results])
            self._list_candidates(named, trace)
            sound = [key for key in used if results[key].requires_grad and batch.gradients[key].isfinite().all()]
            if sound:
                gradients = [(self._sliced(batch.gradients[key], batch) * scale).to(results[key]) for key in sound]
                self.differentiate([results[key] for key in sound], gradients, weights_by_owner(named), trace, inputs)
                self._has_seen_gradients |= half
        self._latest_call = (None, None)

    def in_fp32(self, path: str, args: Any, kwargs: Any) -> Any:
        module = self._modules[path]
        with self._forward.autocast.off(), outside_checkpoint():
            output = run_in_fp32(module, module, args, kwargs)
        self._latest_call = module, (args, kwargs)
        return output

    def hand_back(self, output: Any) -> Any:
        return output if autocast_dtype(self._device) else self._forward.narrowed(*self._latest_call, output)

    def _repeat(self, call: ScriptCall, args: Any, kwargs: Any, *, half: bool) -> Any:
        self._modules = {self._name(module): module for module in call.module.modules()}
        self._device = call.device
        dtype = None if not half else torch.float16 if self.predicts else call.autocast
        with_gradients = call.with_gradients and not self._is_forward_only
        with torch.set_grad_enabled(with_gradients), torch.autocast(call.device.type, dtype, enabled=bool(dtype)):
            return call.module(*args, **kwargs) if half else run_in_fp32(call.module, call.module, args, kwargs)

    def _input(self, leaf: Any, batch: Batch, results: dict[int, Any], inputs: list[Any]) -> Any:
        """An earlier call's output is that of this pass, so a fault in one call is not blamed on the next."""
        if not torch.is_tensor(leaf):
            return leaf
        fresh = (results[id(leaf)] if id(leaf) in results else self._sliced(leaf, batch)).detach()
        if leaf.requires_grad:
            inputs.append(fresh.requires_grad_())
        return fresh.clone()  # the module may write to it

    def _sliced(self, tensor: Any, batch: Batch) -> Any:
        return tensor[: self._samples] if self._samples and tensor.ndim and len(tensor) == batch.size else tensor

    def _name(self, module: Any) -> str:
        place = self._forward.names.places.get(module)
        return place.name if place else ""

    def _list_candidates(self, named: list[tuple[str, Any]], trace: Trace) -> None:
        """Pinning a whole model is O0 by another name, so it is a candidate only for a fault in its own code."""
        blamed = {call.path for call in trace.calls.values() if call.mended}
        for name, module in named:
            place = self._forward.names.places[module]
            if name in blamed or not (place and place.is_root and module._modules):
                self.classes.setdefault(name, type(module).__name__)
        self.paths = list(self.classes)
