"""The hook on the backward pass: it sees the loss, and scales it where the script has no GradScaler."""

from __future__ import annotations

import weakref
from contextlib import contextmanager
from typing import Any, Callable, Iterator, Sequence

import torch

from autotune_kit._settings import DYNAMIC, DYNAMIC_START, Scaling
from autotune_kit._watch.request import scaling_of
from autotune_kit._watch.run import Run
from autotune_kit._watch.torch.probe import Prober
from autotune_kit._watch.torch.setups import Setups
from autotune_kit.torch._scaler import Scaler, gradients_of, multiply, weights_of


def on_grad_scalers(run: Run, callback: Callable[[type], Any]) -> None:
    """torch_npu's class, which `transfer_to_npu` puts in the place of CUDA's, overrides every method that matters."""
    callback(getattr(torch, "GradScaler", None) or torch.cuda.amp.GradScaler)  # the former since PyTorch 2.3
    run.on_import("torch_npu.npu.amp.grad_scaler", lambda module: callback(module.GradScaler))


class Backward:
    def __init__(self, run: Run, setups: Setups, prober: Prober) -> None:
        self._run, self._setups, self._prober = run, setups, prober
        self._asked = run.request.knobs.loss_scale
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.script_scale: float | str = 1  # as a value of the knob
        self.is_running = False
        self.was_seen = False
        self.awaits_update = False
        self._our_scaler = Scaler(scaling_of(self._asked)) if self._asked and self._asked != 1 else None
        self._script_scaler: Any = None
        self._is_next_loss_scaled = False
        self._loss: Any = None  # summed since the last update
        self._scale: Any = 1.0  # of the latest backward pass
        run.patch(torch.autograd, "backward", self._backward)  # `Tensor.backward` calls it
        on_grad_scalers(run, lambda scaler: run.patch(scaler, "scale", self._scale_loss))

    @property
    def supplied(self) -> Scaler | None:
        """Ours, where the recipe asks for a scale and the script has none."""
        return None if self._script_scaler or self._setups.engine else self._our_scaler

    @property
    def checks_overflow(self) -> bool:
        return bool(self._script_scaler or self.supplied)

    @property
    def scaling(self) -> Scaling:
        """The one in force."""
        start = self._script_scaler._init_scale if self._script_scaler else DYNAMIC_START
        return scaling_of(self._asked or self.script_scale, start)

    def stop_supplying(self, reason: str) -> None:
        self._run.unsupported(["loss_scale"], reason)
        self._our_scaler = None

    def take_readings(self) -> dict[str, Any]:
        """Both may be on the device."""
        loss, self._loss, self.awaits_update = self._loss, None, False
        return {} if self._setups.engine else {"loss": loss, "loss_scale": self._scale}

    def _scale_loss(self, scale: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if scaler._enabled and not self._setups.engine:
            with self._run.guard():
                self._steer(scaler)
        return scale(scaler, *args, **kwargs)

    def _steer(self, scaler: Any) -> None:
        """The script's own scaler does the work, so its `unscale_`, clipping and skipping stay as they are."""
        if self._script_scaler is None:
            self.script_scale = DYNAMIC if getattr(scaler, "_dynamic", True) else scaler._init_scale  # torch_npu's
        self._script_scaler, self._is_next_loss_scaled = scaler, True
        if self._asked == DYNAMIC and hasattr(scaler, "_dynamic"):
            scaler._dynamic = True
        elif self._asked not in (None, DYNAMIC):
            scaler._init_scale = self._asked
            if scaler._scale is not None:
                scaler._scale.fill_(self._asked)

    def _backward(self, backward: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        outputs = tensors if isinstance(tensors, (tuple, list)) else [tensors]
        if self.is_running or not all(torch.is_tensor(output) and output.requires_grad for output in outputs):
            return backward(tensors, *args, **kwargs)  # reentrant checkpointing runs one pass inside another
        supplied, batch = self.supplied, None
        with self._run.guard():
            scale = self._see(outputs)
            batch = self._prober.take_batch(outputs, scale)
        self.is_running = True
        try:
            with self._prober.forward.unwatched():
                if supplied:
                    keeps_graph = bool(args[2] if args[2:] else kwargs.get("create_graph"))
                    with self._scaled(outputs, supplied.scale, keeps_graph) as scaled:
                        backward(scaled, *args, **kwargs)
                else:
                    backward(tensors, *args, **kwargs)
        finally:
            self.is_running = False
        with self._run.guard():
            self._prober.examine(batch, self.scaling)  # now that the script's activations are freed
        return None

    def _see(self, outputs: Sequence[Any]) -> Any:
        """Returns the scale that the script has already multiplied in."""
        scale = self._script_scaler._scale.clone() if self._is_next_loss_scaled else None
        self._is_next_loss_scaled, self.was_seen, self.awaits_update = False, True, True
        self._scale = scale if scale is not None else self.supplied.scale if self.supplied else 1.0
        for output in outputs:
            if output.numel() == 1:
                loss = output.detach().to(torch.float32, copy=True)
                loss = loss if scale is None else loss / scale.to(loss.device)
                self._loss = loss if self._loss is None else self._loss + loss.to(self._loss.device)
        return 1.0 if scale is None else scale

    @contextmanager
    def _scaled(self, outputs: Sequence[Any], scale: float, keeps_graph: bool) -> Iterator[list[Any]]:
        """Gradients are scaled only during the pass, so the script accumulates, clips and logs true ones."""
        leaves = _leaves_under(outputs)
        for optimizer in self.optimizers:  # reentrant checkpointing hides weights from the graph
            leaves.update(weights_of(optimizer))
        # Dividing all at once afterwards is quicker, but too late for the script's hooks, and for a second derivative.
        early = {leaf for leaf in leaves if leaf.requires_grad and (keeps_graph or _has_hooks(leaf))}
        hooks, late = [_divide_on_arrival(leaf, scale) for leaf in early], leaves - early
        multiply(gradients_of(late), scale)
        try:
            with torch.enable_grad():
                scaled = [output * scale for output in outputs]
            yield scaled
        finally:
            multiply(gradients_of(late), 1 / scale)
            for hook in hooks:
                hook.remove()


def _has_hooks(leaf: Any) -> bool:
    return bool(leaf._backward_hooks or getattr(leaf, "_post_accumulate_grad_hooks", None))


def _divide_on_arrival(leaf: Any, scale: float) -> Any:
    handle, hooks = leaf.register_hook(lambda gradient: gradient / scale), leaf._backward_hooks
    hooks.update({key: hooks.pop(key) for key in list(hooks)[:-1]})  # so that ours is the first
    return handle


def _leaves_under(outputs: Sequence[Any]) -> set[Any]:
    nodes: set[Any] = set()
    todo = {output.grad_fn for output in outputs if output.grad_fn}
    while todo:
        nodes |= todo
        todo = {earlier for node in todo for earlier, _ in node.next_functions if earlier} - nodes
    return {node.variable for node in nodes if hasattr(node, "variable")} | {out for out in outputs if out.is_leaf}
