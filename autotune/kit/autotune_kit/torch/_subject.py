"""The probe's view of a PyTorch model: what any caller needs, and the model and loss that `prepare` is given."""

from __future__ import annotations

from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any, Callable, Iterable, Sequence

import torch

from autotune_kit._nested import loss_in, replaced
from autotune_kit._settings import Settings
from autotune_kit._trace import Look, Subject, Trace, sample_indices
from autotune_kit.torch._isolation import isolated, outside_checkpoint, rewind_point, snapshot
from autotune_kit.torch._precision import Precision, cast, unwrapped

MASKED = 0.99  # of a dtype's lowest value, which attention masks hold in the place of minus infinity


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


def sample_of(tensor: Any) -> Any:
    return tensor.detach().take(_indices(tensor.numel(), tensor.device))


def weights_by_owner(modules: Iterable[tuple[str, Any]]) -> dict[Any, str]:
    return {weight: path for path, module in modules for weight in module.parameters(False) if weight.requires_grad}


class TorchSubject(Subject):
    _latest: tuple[Any, Look, Any] | None = None

    def is_float(self, value: Any) -> bool:
        is_dense = (
            isinstance(value, torch.Tensor) and value.layout == torch.strided and not getattr(value, "is_nested", False)
        )
        return bool(is_dense and value.is_floating_point() and value.numel())

    def look(self, tensor: Any) -> Look:
        """One module's output is often its parent's too, and its gradient that of the next module's input."""
        tensor = tensor.detach()
        key = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor._version)
        if self._latest is None or self._latest[0] != key:
            self._latest = key, _look(tensor), tensor  # held, so that no other tensor can take its address
        return self._latest[1]

    def tap(self, tensor: Any, see: Callable[[Any], None], *, alias: bool) -> Any:
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor
        if alias or tensor.is_leaf:  # a hook on a weight would outlive the probe
            tensor = tensor.view_as(tensor)
        tensor.register_hook(see)
        return tensor

    def rewind_point(self, args: Any, kwargs: Any) -> Callable[[], tuple[Any, Any]]:
        return rewind_point(args, kwargs)

    def watch(self, modules: Iterable[tuple[str, Any]], trace: Trace, undo: ExitStack) -> None:
        for path, module in modules:
            undo.enter_context(replaced(vars(module), "forward", trace.watching(path, module.forward)))
        undo.callback(setattr, self, "_latest", None)

    def differentiate(
        self, outputs: Any, gradients: Any, owners: dict[Any, str], trace: Trace, inputs: Sequence[Any] = ()
    ) -> None:
        """Not `backward`, which would add to the weights' gradients and wake DistributedDataParallel."""
        looks: dict[Any, Look] = {}

        def see(weight: Any, gradient: Any) -> Any:
            if not self.is_float(gradient):
                return None
            looks[weight] = _look(gradient)
            return gradient.new_zeros(()).expand_as(gradient)  # so that it is freed at once

        with ExitStack() as undo:
            for weight in owners:
                undo.callback(weight.register_hook(partial(see, weight)).remove)
            torch.autograd.grad(outputs, [*owners, *inputs], gradients, allow_unused=True)
        trace.see_weights([(path, looks[weight]) for weight, path in owners.items() if weight in looks])


def _look(tensor: Any) -> Look:
    with torch.no_grad():
        values = torch.cat([torch.stack(tensor.aminmax()), sample_of(tensor)]).cpu().double().numpy()
    lowest = torch.finfo(tensor.dtype).min
    if lowest <= values[0] <= MASKED * lowest:
        return _look(tensor.masked_fill(tensor <= MASKED * lowest, 0))
    return Look(float(max(-values[0], values[1])), values[2:])


class Watched(TorchSubject):
    def __init__(self, model: Any, loss_fn: Any, settings: Settings) -> None:
        self._model, self._loss_fn = unwrapped(model), loss_fn
        level = "O1" if settings.level == "O0" else settings.level
        self._half = Precision(model, level, settings.half, settings.pins)
        self._exact = Precision(model, "O0", settings.half, ())
        self.classes = {path: type(module).__name__ for path, module in self._half.modules.items() if path}
        self.paths = list(self.classes)

    def run(self, batch: Any, trace: Trace, *, half: bool, scale: float) -> None:
        precision = self._half if half else self._exact
        modules = list(self._model.named_modules())
        weights = weights_by_owner(modules)  # before a level puts its copies in their place
        with isolated([self._model], self._half.device), precision.installed(), ExitStack() as undo:
            self.watch(modules[1:], trace, undo)
            loss = loss_of(self._model, self._loss_fn, precision, *snapshot(batch)).mean()
            trace.end_forward(loss)
            self.differentiate(loss * scale, None, weights, trace)

    def in_fp32(self, path: str, args: Any, kwargs: Any) -> Any:
        with outside_checkpoint():
            return self._half.in_fp32(self._half.modules[path], args, kwargs)

    def hand_back(self, output: Any) -> Any:
        return self._half.hand_back(output)
