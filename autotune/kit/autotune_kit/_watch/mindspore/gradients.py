"""Where a script asks for its weights' gradients: there its network is known, and the loss scale goes in."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable

import mindspore as ms
from mindspore import amp, nn, ops
from mindspore.ops.composite.base import _Grad

from autotune_kit._events import number
from autotune_kit._frameworks import world_size
from autotune_kit._nested import loss_in, replaced
from autotune_kit._settings import DYNAMIC
from autotune_kit._watch.mindspore.levels import Levels
from autotune_kit._watch.mindspore.references import Reference, is_optimizer, is_used, networks_among, references
from autotune_kit._watch.mindspore.steps import Steps
from autotune_kit._watch.request import scaling_of
from autotune_kit._watch.run import Run
from autotune_kit.mindspore._cells import Networks, Wrapper
from autotune_kit.mindspore._precision import matching, pin
from autotune_kit.mindspore._scaler import Scaler, variable
from autotune_kit.mindspore._subject import rehearsal


@dataclass
class Source:
    """The first thing that a script differentiates."""

    networks: Networks
    function: Any  # gives the loss
    weights: int  # the id of the first
    pinned: dict[str, Any]
    own_scale: Any = 1.0  # a number, or the parameter that holds it
    own_policy: float | str = 1.0
    loss: Any = None  # the latest, unscaled
    cell: Any = None  # that trains the function, if it is no `value_and_grad`

    def unscaled_loss(self, batch: Any) -> Any:
        loss = loss_in(self.function(*batch[0], **batch[1]))
        return loss if self.cell is not None else loss / self.own_scale


class Reached(Exception):
    """Ends a rehearsal of the script's step before it changes anything."""


def _size(cell: Any) -> int:
    """Of its weights. A dynamic scale's cell has trainable counters."""
    return sum(weight.size for weight in cell.trainable_params() if ops.is_floating_point(weight))


def _is_sharded() -> bool:
    return ms.get_auto_parallel_context("parallel_mode") in ("semi_auto_parallel", "auto_parallel")


class Gradients:
    def __init__(self, run: Run, steps: Steps, levels: Levels) -> None:
        self.source: Source | None = None
        self.scaler: Scaler | None = None  # ours, once it is in force
        self._wanted_scaler: Scaler | None = None
        self.skipped: Any = None  # counts the updates that the script's own scaler skips, if it has one
        self.train_cells: set[int] = set()
        self.places: dict[str, str] = {}  # where the exported hook file finds the same things
        self._run, self._steps, self._levels = run, steps, levels
        run.patch(nn.Cell, "__setattr__", self._set_attribute)
        run.patch(_Grad, "__call__", self._differentiate)

    def wanted_scaler(self) -> Scaler | None:
        """The recipe's, which stays unused if the script turns out to have the same scale."""
        knobs = self._run.request.knobs
        if knobs.loss_scale and not self._wanted_scaler:
            self._wanted_scaler = Scaler(scaling_of(knobs.loss_scale), has_peers=world_size(ms) > 1)
        return self._wanted_scaler

    def batch_of(self, uncompiled: Callable[[], Any]) -> Any:
        """The arguments with which a step would call the loss function, if it would. A graph does not show them."""
        assert self.source

        def stop(*args: Any, **kwargs: Any) -> None:
            raise Reached(args, kwargs)

        with rehearsal(self.source.networks), ExitStack() as undo:
            if self.source.cell is not None:  # before the network's call, whose state an exception would leave
                undo.enter_context(replaced(vars(self.source.cell), self.places["attribute"], stop))
            try:
                uncompiled()
            except Reached as reached:
                return reached.args
        return ()

    def _adopt(
        self, named: dict[str, Reference], function: Any, weights: Any, cell: Any, places: dict[str, str]
    ) -> Source:
        if self.source is None:
            found = networks_among(named)
            networks = {prefix: each.value for prefix, each in found.items()}
            self.places = {**places, **{f"network:{prefix}": each.place for prefix, each in found.items()}}
            self._levels.settle(networks)
            if _is_sharded():
                networks = {}
                self._run.unsupported(["fp32_ops", "loss_scale"], "the network is sharded or split into stages")
            elif not any(network.trainable_params() for network in networks.values()):
                networks = {}
                self._run.unsupported(["fp32_ops"], "the loss function names no network that it could be training")
            pinned = matching(networks, self._run.request.knobs.fp32_ops) if networks else {}
            pin(networks, pinned)
            self.source = Source(networks, function, id(weights[0]), pinned, cell=cell)
        return self.source

    def _scaler_for(self, own_policy: float | str) -> Scaler | None:
        if self._run.request.knobs.loss_scale == own_policy or _is_sharded():
            return None
        self.scaler = self.wanted_scaler()
        return self.scaler

    def _count_skips(self, owner: Any, name: str, counted: bool) -> None:
        """The script skips an update when that function returns `counted`."""
        if self.skipped is None:
            self.skipped = variable("skipped", 0, ms.int32)
        decide, skipped = getattr(owner, name), self.skipped

        def counting(*args: Any) -> Any:
            decision = decide(*args)
            is_true = ops.cast(decision, ms.int32).reshape(())
            ops.assign_add(skipped, is_true if counted else 1 - is_true)
            return decision

        self._run.replace(vars(owner), name, counting)

    def _set_attribute(self, original: Callable[..., None], cell: Any, name: str, value: Any) -> None:
        original(cell, name, value)
        if isinstance(value, ops.GradOperation) and value.get_by_list and id(cell) not in self.train_cells:
            with self._run.guard():
                if not is_used(cell, name):
                    return
                self.train_cells.add(id(cell))
                self._steps.watch(cell)
                self._steps.pending.append(partial(self._scale_cell, cell))
                self._adopt_cell(cell)  # already, as an evaluation may compile the network before it trains

    def _adopt_cell(self, cell: Any) -> str | None:
        """Returns the name of its network."""
        sizes = {name: _size(each) for name, each in cell._cells.items() if each is not None and not is_optimizer(each)}
        if not any(sizes.values()):
            return None
        name: str = max(sizes, key=sizes.__getitem__)
        network = cell._cells[name]
        named = {name: Reference(network, "value")}
        self._adopt(named, network, network.trainable_params(), cell, {"cell": type(cell).__name__, "attribute": name})
        return name

    def _scale_cell(self, cell: Any) -> None:
        name = self._adopt_cell(cell)
        if name is None or self.source is None:
            return
        scales = (getattr(cell, attribute, None) for attribute in ("scale_sense", "loss_scale", "sens"))
        scale = next((each for each in scales if isinstance(each, (ms.Tensor, int, float))), 1.0)
        is_dynamic = any(isinstance(each, nn.DynamicLossScaleUpdateCell) for each in cell.cells())
        policy = DYNAMIC if is_dynamic else number(scale)
        if self.source.cell is cell:
            self.source.own_scale, self.source.own_policy = scale, policy
        scaler = self._scaler_for(policy)
        if hasattr(cell, "process_loss_scale") and not (scaler and scaler.drops):
            self._count_skips(cell, "process_loss_scale", counted=True)
        if scaler:
            self._run.replace(cell._cells, name, ScaledLoss(cell._cells[name], scaler))
            for attribute, value in list(vars(cell).items()):
                if isinstance(value, ops.GradOperation) and value.get_by_list:
                    self._run.replace(vars(cell), attribute, _rescaling(value, scaler))

    def _differentiate(self, original: Callable[..., Any], grad: Any, fn: Any, *args: Any, **kwargs: Any) -> Any:
        weights = args[0] if args else kwargs.get("weights")
        is_for_training = isinstance(weights, (tuple, list)) and weights and not grad.get_by_position
        if is_for_training and not (grad.pynative_ or grad.return_ids or self._steps.is_probing):
            with self._run.guard():
                return self._gradient_function(lambda loss: original(grad, loss, *args, **kwargs), grad, fn, weights)
        return original(grad, fn, *args, **kwargs)

    def _gradient_function(self, differentiate: Callable[[Any], Any], grad: Any, fn: Any, weights: Any) -> Any:
        named, is_first = references(fn), self.source is None
        source = self._adopt(named, fn, weights, None, {"function": "value_and_grad" if grad.get_value else "grad"})
        own, place = next((each for each in named.values() if isinstance(each.value, amp.LossScaler)), (None, ""))
        scale = getattr(own, "scale_value", 1.0)
        policy = DYNAMIC if isinstance(own, amp.DynamicLossScaler) else number(scale)
        scaler = self._scaler_for(policy)
        if is_first:
            source.own_scale, source.own_policy = scale, policy
            self.places["scaler"] = place
            source.loss = variable("loss", 0.0) if grad.get_value else None
            if own and not (scaler and scaler.drops):
                self._count_skips(amp, "_all_finite", counted=False)
        if id(weights[0]) != source.weights:  # as for a GAN's other half: scaled like the first, but not reported
            return _scaled(differentiate, grad, fn, scaler, scale)
        source.function = fn
        return self._reporting(_scaled(differentiate, grad, fn, scaler, scale), source.loss, scale)

    def _reporting(self, gradient: Callable[..., Any], loss: Any, scale: Any) -> Callable[..., Any]:
        steps, mark = self._steps, self._steps.mark

        def noting_loss(*args: Any, **kwargs: Any) -> Any:
            outputs = gradient(*args, **kwargs)
            if loss is not None:
                value = outputs[0][0] if isinstance(outputs[0], tuple) else outputs[0]
                ops.assign(loss, ops.cast(value, ms.float32).mean() / scale)
            return outputs

        def uncompiled(args: Any, kwargs: Any) -> Any:
            if steps.is_probing:
                raise Reached(args, kwargs)
            return steps.call(partial(noting_loss, *args, **kwargs), partial(uncompiled, args, kwargs), args)

        def gradient_function(*args: Any, **kwargs: Any) -> Any:
            return noting_loss(*args, **kwargs) if mark() else uncompiled(args, kwargs)

        return gradient_function


class ScaledLoss(Wrapper):
    def __init__(self, network: Any, scaler: Scaler) -> None:
        super().__init__(network)
        self._scaler = scaler
        self.set_grad()

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        return self._scaler.scaled(self._backbone(*args, **kwargs))


def _rescaling(grad: Any, scaler: Scaler) -> Callable[..., Any]:
    """Stands in for a `GradOperation`. The backward pass runs at our scale, and the cell gets what it asked for."""
    has_sens = grad.sens_param

    def of(network: Any, weights: Any) -> Any:
        def gradients(*args: Any) -> Any:
            if has_sens:
                inputs = args[:-1] + (ops.ones_like(args[-1]),)  # noqa: RUF005  a graph takes no starred item
                return _handed_back(grad(network, weights)(*inputs), scaler, args[-1].max())
            return _handed_back(grad(network, weights)(*args), scaler, 1.0)

        return gradients

    return of


def _scaled(differentiate: Callable[[Any], Any], grad: Any, fn: Any, scaler: Scaler | None, own: Any) -> Any:
    if scaler is None:
        return differentiate(fn)
    has_value, has_aux = grad.get_value, grad.has_aux

    def scaled_loss(*args: Any, **kwargs: Any) -> Any:
        return scaler.scaled(fn(*args, **kwargs), own)

    gradient = differentiate(scaled_loss)

    def unscaled(*args: Any, **kwargs: Any) -> Any:
        outputs = gradient(*args, **kwargs)
        if has_value:
            return outputs[0], _handed_back(outputs[1], scaler, own)
        return (_handed_back(outputs[0], scaler, own), outputs[1]) if has_aux else _handed_back(outputs, scaler, own)

    return unscaled


def _handed_back(gradients: Any, scaler: Scaler, own: Any) -> Any:
    """After an overflow they are zeros, which spoil no sum that the script keeps. Its optimizer then does nothing."""
    gradients = scaler.unscaled(gradients, own)
    if scaler.drops:
        return ops.HyperMap()(ops.partial(_zeroed, scaler.check(gradients)), gradients)
    return gradients


def _zeroed(overflowed: Any, gradient: Any) -> Any:
    return ops.where(overflowed, ops.zeros_like(gradient), gradient)
