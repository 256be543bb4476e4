"""The probe's view of a MindSpore network: two copies that share its weights, one as it is and one in fp32.

They always run in PyNative mode. So the network that trains is never instrumented, and a compiled graph, in which
hooks do not fire, is probed too.
"""

from __future__ import annotations

import copy
import os
import sys
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Iterator, cast

import mindspore as ms
import numpy as np
from mindspore import amp, nn, ops

from autotune_kit._nested import loss_in, replaced
from autotune_kit._probe import host_random_state_kept
from autotune_kit._trace import Look, Subject, Trace, sample_indices
from autotune_kit.mindspore._cells import Networks, cells_of, class_name, half_dtype, unwrapped
from autotune_kit.mindspore._precision import Operator, convert, hand_back, level_of, widen

MASKING = ("Dropout", "DropPath")  # two passes would draw different masks


class InFp32(nn.Cell):  # type: ignore[misc]
    """Inside a half-precision cell, MindSpore would cast the probe's own arithmetic too."""

    def __init__(self) -> None:
        super().__init__()
        self.to_float(ms.float32)

    def construct(self, function: Callable[[], Any]) -> Any:
        return function()


class Twin(Subject):
    def __init__(self, networks: Networks, loss: Callable[[Any], Any], dtype: Any) -> None:
        """`loss(batch)` calls the networks, which are converted and pinned. Those in fp32 are probed as at O2."""
        self._networks, self._loss, self._dtype = networks, loss, dtype
        cells = {path: cell for path, cell in cells_of(networks).items() if not isinstance(unwrapped(cell), Operator)}
        self.classes = {path: class_name(cell) for path, cell in cells.items() if path}
        self.paths = list(self.classes)
        self._cells = cells
        self._copies: dict[bool, dict[str, Any]] = {}  # by whether they are in half precision
        self._in_fp32 = InFp32()

    def run(self, batch: Any, trace: Trace, *, half: bool, scale: float) -> None:
        self._copies = self._copies or self._copied()
        twins = _distinct({path: self._copies[half][path] for path in self._cells})
        weights = {
            id(weight): (path, weight)
            for path, cell in reversed(list(twins.items()))
            for weight in unwrapped(cell).get_parameters(expand=False)
            if weight.requires_grad
        }.values()

        def scaled_loss() -> Any:
            loss = ops.cast(loss_in(self._loss(batch)), ms.float32)
            trace.end_forward(loss)
            return loss * scale

        with rehearsal(self._networks), _unwinding(), ExitStack() as undo:
            for path, twin in twins.items():
                if path:
                    undo.enter_context(replaced(vars(twin), "construct", trace.watching(path, twin.construct)))
                undo.enter_context(replaced(vars(self._cells[path]), "construct", twin))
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
        return self._copies[False][path](*args, **kwargs)

    def hand_back(self, output: Any) -> Any:
        is_cast_whole = any(half_dtype(unwrapped(cell)) and cell.cells() for cell in self._copies[True].values())
        return hand_back(output, self._dtype) if is_cast_whole else output

    def _copied(self) -> dict[bool, dict[str, Any]]:
        half, exact = _copy(self._networks), _copy(self._networks)
        if level_of(half) == "O0":
            half = {
                prefix: convert(network, "O2" if network.trainable_params() else "O0", self._dtype)
                for prefix, network in half.items()
            }
        exact = {prefix: widen(unwrapped(network)) for prefix, network in exact.items()}
        return {True: cells_of(half), False: cells_of(exact)}


@contextmanager
def rehearsal(networks: Networks) -> Iterator[None]:
    """Runs code uncompiled, and then puts back the random state and the networks' running statistics."""
    with ExitStack() as undo:
        undo.enter_context(host_random_state_kept())
        undo.enter_context(replaced(cast("dict[str, Any]", os.environ), "MS_JIT", "0"))
        if ms.get_context("mode") != ms.PYNATIVE_MODE:
            undo.callback(ms.set_context, mode=ms.get_context("mode"))
            ms.set_context(mode=ms.PYNATIVE_MODE)
        if ms.get_seed() is not None:
            # The older random operators keep their state in a kernel for each seed, so stay off the training's.
            seeding = vars(sys.modules["mindspore.common.seed"])
            undo.enter_context(replaced(seeding, "_GLOBAL_SEED", ms.get_seed() + 1))
            undo.enter_context(replaced(seeding, "_KERNEL_SEED", {}))
        if hasattr(ms, "get_rng_state"):
            undo.callback(ms.set_rng_state, ms.get_rng_state())
        for network in networks.values():
            for statistic in network.untrainable_params():
                undo.callback(ops.assign, statistic, ms.Tensor(statistic.asnumpy().copy()))
        yield


@contextmanager
def _unwinding() -> Iterator[None]:
    """After an exception MindSpore would stay in the precision of the cell that raised it, for good."""
    call = getattr(nn.Cell, "_complex_call", None)

    def unwinding_call(__cell: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return call(__cell, *args, **kwargs)  # type: ignore[misc]
        except Exception:
            __cell._call_post_process(None)
            raise

    nn.Cell._complex_call = unwinding_call
    try:
        yield
    except Exception:
        sys.modules[ms.jit.__module__]._pynative_executor.clear_res()
        raise
    finally:
        nn.Cell._complex_call = call


def _copy(networks: Networks) -> dict[str, Any]:
    cells = [cell for network in networks.values() for _, cell in network.cells_and_names()]
    shared = [each for cell in cells for each in (*cell.get_parameters(expand=False), vars(cell).get("amp_strategy"))]
    copies = copy.deepcopy(dict(networks), {id(each): each for each in shared if each is not None})
    for network in copies.values():
        for _, cell in network.cells_and_names():
            if type(cell).__name__.startswith(MASKING):
                cell.set_train(False)
    return copies


def _distinct(cells: dict[str, Any]) -> dict[str, Any]:
    """A shared cell goes by its first path."""
    first = {id(cell): path for path, cell in reversed(list(cells.items()))}
    return {path: cell for path, cell in cells.items() if first[id(cell)] == path}
