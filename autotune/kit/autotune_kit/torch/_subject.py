"""The probe's view of a PyTorch model."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any, Callable, Iterator

import torch
from torch import nn

from autotune_kit._nested import loss_in, replaced
from autotune_kit._probe import host_random_state_kept
from autotune_kit._settings import Settings
from autotune_kit._trace import Look, Subject, Trace, sample_indices
from autotune_kit.torch._ascend import chip_overflowed
from autotune_kit.torch._precision import Precision, cast, unwrapped


def loss_of(model: Any, loss_fn: Any, precision: Precision, args: Any, kwargs: Any) -> Any:
    """The last positional item of a batch is the label, and `loss_fn` stays in fp32."""
    with precision.autocast():
        output = model(*(args if loss_fn is None else args[:-1]), **kwargs)
    if precision.level == "O0":
        return loss_in(output) if loss_fn is None else loss_fn(output, args[-1])
    return loss_in(output).float() if loss_fn is None else loss_fn(cast(output, torch.float32), args[-1])


@lru_cache(maxsize=256)
def _indices(size: int, device: torch.device) -> Any:
    return torch.from_numpy(sample_indices(size)).to(device)


class Watched(Subject):
    def __init__(self, model: Any, loss_fn: Any, settings: Settings) -> None:
        self._model, self._loss_fn = unwrapped(model), loss_fn
        level = "O1" if settings.level == "O0" else settings.level
        self._half = Precision(model, level, settings.half, settings.pins)
        self._exact = Precision(model, "O0", settings.half, ())
        self.paths = [path for path in self._half.modules if path]
        self._latest: tuple[Any, Look, Any] | None = None

    def run(self, batch: Any, trace: Trace, *, half: bool, scale: float) -> None:
        precision = self._half if half else self._exact
        weights = [(name.rpartition(".")[0], w) for name, w in self._model.named_parameters() if w.requires_grad]
        with self._state_kept(), torch.enable_grad(), precision.installed(), self._watched(trace):
            loss = loss_of(self._model, self._loss_fn, precision, *batch).mean()
            trace.end_forward(loss)
            # Not `backward`, which would add to the weights' gradients and wake DistributedDataParallel.
            gradients = torch.autograd.grad(loss * scale, [weight for _, weight in weights], allow_unused=True)
        trace.see_weights([(path, gradient) for (path, _), gradient in zip(weights, gradients)])
        self._latest = None
        chip_overflowed([loss.detach()])  # or else the next step would take the flag for its own

    def is_float(self, value: Any) -> bool:
        is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested
        return bool(is_dense and value.is_floating_point() and value.numel())

    def look(self, tensor: Any) -> Look:
        """One module's output is often its parent's too, and its gradient that of the next module's input."""
        tensor = tensor.detach()
        key = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor._version)
        if self._latest is None or self._latest[0] != key:
            sample = tensor.take(_indices(tensor.numel(), tensor.device))
            values = torch.cat([torch.stack(tensor.aminmax()), sample]).cpu().double().numpy()
            look = Look(float(max(-values[0], values[1])), values[2:])
            self._latest = key, look, tensor  # held, so that no other tensor can take its address
        return self._latest[1]

    def tap(self, tensor: Any, see: Callable[[Any], None], *, alias: bool) -> Any:
        if not tensor.requires_grad:
            return tensor
        if alias or tensor.is_leaf:  # a hook on a weight would outlive the probe
            tensor = tensor.view_as(tensor)
        tensor.register_hook(see)
        return tensor

    def in_fp32(self, path: str, args: Any, kwargs: Any) -> Any:
        return self._half.in_fp32(self._half.modules[path], args, kwargs)

    def hand_back(self, output: Any) -> Any:
        return self._half.hand_back(output)

    @contextmanager
    def _watched(self, trace: Trace) -> Iterator[None]:
        with ExitStack() as undo:
            for path, module in self._model.named_modules():
                if path:
                    undo.enter_context(replaced(vars(module), "forward", trace.watching(path, module.forward)))
                if isinstance(module, nn.modules.dropout._DropoutNd):  # masks may differ between the dtypes' kernels
                    undo.enter_context(replaced(vars(module), "training", False))
            yield

    @contextmanager
    def _state_kept(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(host_random_state_kept())
            undo.callback(torch.set_rng_state, torch.get_rng_state())
            device = self._half.device
            if device.type != "cpu":
                backend = getattr(torch, device.type)
                undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            for module in self._model.modules():
                for name, buffer in list(module._buffers.items()):
                    undo.enter_context(replaced(module._buffers, name, None if buffer is None else buffer.clone()))
            yield
