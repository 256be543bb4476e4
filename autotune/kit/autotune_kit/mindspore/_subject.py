"""The probe's view of a MindSpore network: a twin that shares its weights and always runs in PyNative mode.

So the network that trains is never instrumented, and a compiled graph, in which hooks do not fire, is probed too.
"""

from __future__ import annotations

import copy
import sys
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator

import mindspore as ms
import numpy as np
from mindspore import amp, nn, ops

from autotune_kit._nested import loss_in, map_leaves, replaced
from autotune_kit._pins import is_within
from autotune_kit._probe import host_random_state_kept
from autotune_kit._settings import Settings
from autotune_kit._trace import Look, Subject, Trace, sample_indices
from autotune_kit.mindspore._precision import WHOLE_TREE, cells_of, dtype_of, hand_back, kept_classes, pinned_cells


class InFp32(nn.Cell):  # type: ignore[misc]
    """Inside a half-precision cell, MindSpore would cast the probe's own arithmetic too."""

    def __init__(self) -> None:
        super().__init__()
        self.to_float(ms.float32)

    def construct(self, function: Callable[[], Any]) -> Any:
        return function()


class Twin(Subject):
    def __init__(self, network: Any, loss_fn: Any, settings: Settings) -> None:
        """Before `network` is converted."""
        self.paths = [path for path in cells_of(network) if path]
        self._loss_fn, self._dtype = loss_fn, dtype_of(settings)
        self._level = "O2" if settings.level == "O0" else settings.level
        self._in_fp32 = InFp32()
        self._failure: Exception | None = None
        try:
            self._network = copy.deepcopy(network, {id(weight): weight for weight in network.get_parameters()})
        except Exception as error:  # whatever an attribute's own copying raises; told when the probe first runs
            self._failure = error
            return
        self._cells = cells_of(self._network)
        pinned = {id(cell) for cell in pinned_cells(self._network, settings)}
        kept = kept_classes(self._level)
        self._wide = [path for path, cell in self._cells.items() if id(cell) in pinned or isinstance(cell, kept)]

    def run(self, batch: Any, trace: Trace, *, half: bool, scale: float) -> None:
        if self._failure:
            raise self._failure
        self._network.set_train(True)
        for cell in self._cells.values():
            if type(cell).__name__.startswith(("Dropout", "DropPath")):  # two passes would draw different masks
                cell.set_train(False)
        self._set_precision("", half)
        owned = [
            (path, weight)
            for path, cell in self._distinct().items()
            for weight in cell.get_parameters(expand=False)
            if weight.requires_grad
        ]
        weights = {id(weight): (path, weight) for path, weight in owned}.values()

        def scaled_loss() -> Any:
            if self._loss_fn is None:
                loss = _widened(loss_in(self._network(*batch)))
            else:
                loss = self._loss_fn(_widened(self._network(*batch[:-1])), _widened(batch[-1]))
            trace.end_forward(loss)
            return loss * scale

        with _pynative(), self._state_kept(), self._watched(trace, half):
            gradients = ops.grad(scaled_loss, None, [weight for _, weight in weights])()
            trace.see_weights([(path, gradient) for (path, _), gradient in zip(weights, gradients)])
            if ms.get_context("device_target") == "Ascend":
                amp.all_finite(gradients)  # clears the chip's flag, which the next step would take for its own

    def is_float(self, value: Any) -> bool:
        return isinstance(value, ms.Tensor) and ops.is_floating_point(value) and value.size > 0

    def look(self, tensor: Any) -> Look:
        if ms.get_context("device_target") == "CPU" and tensor.dtype in (ms.float16, ms.float32):
            flat = tensor.asnumpy().reshape(-1)  # shares the memory, and costs less than any operator
            return Look(float(np.abs(flat).max()), flat[sample_indices(flat.size)].astype(np.float64))
        return self._look_on_device(tensor)

    def _look_on_device(self, tensor: Any) -> Look:
        def statistics() -> Any:
            flat = ops.cast(ops.stop_gradient(tensor), ms.float32).reshape(-1)
            peak = ops.abs(flat).max() + (flat * 0).sum()  # `max` alone may pass over a NaN
            return ops.concat([peak.reshape(1), ops.gather(flat, ms.Tensor(sample_indices(tensor.size)), 0)])

        values = self._in_fp32(statistics).asnumpy().astype(np.float64)
        return Look(float(values[0]), values[1:])

    def tap(self, tensor: Any, see: Callable[[Any], None], *, alias: bool) -> Any:
        def pass_on(gradient: Any) -> Any:
            see(gradient)
            return gradient

        return self._in_fp32(lambda: ops.InsertGradientOf(pass_on)(tensor))

    def in_fp32(self, path: str, args: Any, kwargs: Any) -> Any:
        self._set_precision(path, half=False)
        output = self._cells[path](*args, **kwargs)
        self._set_precision(path, half=True)
        return output

    def hand_back(self, output: Any) -> Any:
        return hand_back(output, self._dtype) if self._level in WHOLE_TREE else output

    def _set_precision(self, top: str, half: bool) -> None:
        """O1 and auto are taken as their white-listed cells: bare operators stay in fp32."""
        listed = (nn.Cell,) if self._level in WHOLE_TREE else tuple(amp.get_white_list())
        self._cells[top].to_float(ms.float32)
        for path, cell in self._cells.items() if half else ():  # parents first, as `to_float` reaches down
            if is_within(path, self._wide):
                cell.to_float(ms.float32)
            elif is_within(path, [top]) and isinstance(cell, listed):
                cell.to_float(self._dtype)

    def _distinct(self) -> dict[str, Any]:
        first = {id(cell): path for path, cell in reversed(list(self._cells.items()))}
        return {path: self._cells[path] for path in reversed(list(first.values()))}

    @contextmanager
    def _watched(self, trace: Trace, half: bool) -> Iterator[None]:
        with ExitStack() as undo:
            for path, cell in self._distinct().items():
                if path:
                    construct = self._handing_back(cell.construct) if half and path in self._wide else cell.construct
                    undo.enter_context(replaced(vars(cell), "construct", trace.watching(path, construct)))
            yield

    def _handing_back(self, construct: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.hand_back(construct(*args, **kwargs))

    @contextmanager
    def _state_kept(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(host_random_state_kept())
            if ms.get_seed() is not None:
                # The older random operators keep their state in a kernel for each seed, so stay off the training's.
                seeding = vars(sys.modules["mindspore.common.seed"])
                undo.enter_context(replaced(seeding, "_GLOBAL_SEED", ms.get_seed() + 1))
                undo.enter_context(replaced(seeding, "_KERNEL_SEED", {}))
            if hasattr(ms, "get_rng_state"):
                undo.callback(ms.set_rng_state, ms.get_rng_state())
            for statistic in self._network.untrainable_params():
                undo.callback(ops.assign, statistic, ms.Tensor(statistic.asnumpy().copy()))
            yield


def _widened(value: Any) -> Any:
    def widen(leaf: Any) -> Any:
        return ops.cast(leaf, ms.float32) if isinstance(leaf, ms.Tensor) and ops.is_floating_point(leaf) else leaf

    return map_leaves(widen, value)


@contextmanager
def _pynative() -> Iterator[None]:
    with ExitStack() as undo:
        if ms.get_context("mode") != ms.PYNATIVE_MODE:
            undo.callback(ms.set_context, mode=ms.get_context("mode"))
            ms.set_context(mode=ms.PYNATIVE_MODE)
        yield
