"""`loss_scale` and `drop_overflow`. They steer the script's scaler or engine, or supply a scaler if it has none."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, Callable, Iterable, Sequence

import torch

from autotune_kit._apply.imports import on_import
from autotune_kit._apply.knobs import DYNAMIC, Knobs, Scaling
from autotune_kit._apply.patcher import Outermost, Patcher
from autotune_kit._apply.torch.engines import on_apex, on_deepspeed, on_scaling_engine
from autotune_kit._apply.torch.optimizers import around_updates, never_compiled, on_optimizer, weights_of

SCALE_KNOBS = ("loss_scale", "drop_overflow")


def apply_loss_scale(patcher: Patcher, knobs: Knobs) -> None:
    TorchLossScale(patcher, knobs)


def on_grad_scalers(patcher: Patcher, callback: Callable[[type], Any]) -> None:
    """torch_npu's class overrides every method that matters, and a script there may use either class."""
    callback(getattr(torch, "GradScaler", None) or torch.cuda.amp.GradScaler)  # PyTorch 2.3 added the former.
    on_import(patcher, "torch_npu.npu.amp.grad_scaler", lambda module: callback(module.GradScaler))


def losses_among(tensors: Any) -> Sequence[Any]:
    """Returns the tensors that a backward pass starts from, or none if PyTorch is going to refuse them."""
    outputs = tensors if isinstance(tensors, (tuple, list)) else [tensors]
    return outputs if all(torch.is_tensor(output) and output.requires_grad for output in outputs) else ()


class _Overflow(Exception):
    """Leaves an optimizer's step from within its closure. Its argument is the closure's result."""


class TorchLossScale:
    def __init__(self, patcher: Patcher, knobs: Knobs) -> None:
        self._patcher, self._scale, self._drops = patcher, knobs.loss_scale, knobs.drop_overflow
        scaling = knobs.scaling()
        self._supplied = Scaler(scaling) if scaling.drops or scaling.start > 1 else None
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._pass = Outermost(self._backward)  # Reentrant checkpointing runs one backward pass inside another.
        patcher.patch(torch.autograd, "backward", never_compiled(self._pass))  # `Tensor.backward` calls it.
        on_optimizer(patcher, self._optimizers.add)
        around_updates(patcher, self._step)
        on_grad_scalers(patcher, self._patch_scaler)
        on_deepspeed(patcher, self._set_deepspeed)
        on_apex(patcher, self._set_apex)
        on_scaling_engine(patcher, lambda engine: self._give_up(SCALE_KNOBS, f"the script uses {engine}"))
        if self._scale == DYNAMIC and self._drops is False:
            patcher.unsupported(["drop_overflow"], "a dynamic scale always drops an update that overflows")

    def _give_up(self, knobs: Sequence[str], reason: str) -> None:
        self._supplied = None
        if knobs:
            self._patcher.unsupported(knobs, reason)

    def _set_deepspeed(self, fp16: dict[str, Any], bf16: dict[str, Any]) -> None:
        if not fp16.get("enabled"):
            self._give_up(SCALE_KNOBS, "DeepSpeed scales the loss only in fp16")
            return
        self._give_up(["drop_overflow"] if self._drops is False else [], "DeepSpeed always drops such an update")
        if self._scale:
            fp16["loss_scale"] = 0 if self._scale == DYNAMIC else self._scale

    def _set_apex(self, options: dict[str, Any]) -> None:
        self._give_up([] if self._drops is None else ["drop_overflow"], "apex decides that by its kind of scale")
        if self._scale:
            options["loss_scale"] = self._scale

    def _patch_scaler(self, kind: type) -> None:
        self._patcher.patch(kind, "scale", self._steer)
        if self._drops is False:
            self._patcher.patch(kind, "_unscale_grads_", self._hide_overflow)

    @never_compiled
    def _steer(self, scale: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        """The script's own scaler does the work, so its `unscale_`, clipping and skipping stay as they are."""
        if scaler._enabled:
            self._supplied = None
            if hasattr(scaler, "_dynamic"):  # torch_npu's scaler looks for overflows only if this is set.
                if self._scale is None and not scaler._dynamic:
                    self._scale = scaler._init_scale
                scaler._dynamic = self._scale in (None, DYNAMIC) or self._drops is not False
            if self._scale not in (None, DYNAMIC):
                scaler._init_scale = self._scale
                if scaler._scale is not None:
                    scaler._scale.fill_(self._scale)
            elif self._drops is False:
                self._drops = None
                self._give_up(["drop_overflow"], "a dynamic scale always drops an update that overflows")
        return scale(scaler, *args, **kwargs)

    def _hide_overflow(self, unscale: Any, *args: Any, **kwargs: Any) -> Any:
        found = unscale(*args, **kwargs)
        return {device: torch.zeros_like(flag) for device, flag in found.items()} if self._drops is False else found

    def _backward(self, backward: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        """Gradients are scaled only during the pass, so the script accumulates, clips and logs true ones."""
        outputs, scaler = losses_among(tensors), self._supplied
        if not (scaler and outputs):
            return backward(tensors, *args, **kwargs)
        leaves, scale = _leaves_under(outputs), scaler.scale
        self._patcher.note("loss_scale", scale)
        for optimizer in self._optimizers:  # Reentrant checkpointing and sharding hide weights from the graph.
            leaves.update(weights_of(optimizer))
        # Dividing all at once afterwards is quicker, but too late for the script's hooks, and for a second derivative.
        keeps_graph = bool(args[2] if args[2:] else kwargs.get("create_graph"))
        early = {leaf for leaf in leaves if leaf.requires_grad and (keeps_graph or _has_hooks(leaf))}
        hooks, late = [_divide_on_arrival(leaf, scale) for leaf in early], leaves - early
        multiply(gradients_of(late), scale)
        try:
            with torch.enable_grad():
                scaled = [scaler.scaled(output) for output in outputs]
            return backward(scaled, *args, **kwargs)
        finally:
            multiply(gradients_of(late), 1 / scale)
            for hook in hooks:
                hook.remove()

    def _step(__self, __step: Any, __optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if __self._supplied and __self._pass.is_running:
            __self._give_up(SCALE_KNOBS, "the optimizer steps during the backward pass")
        if not __self._supplied:
            return __step(__optimizer, *args, **kwargs)
        checked = partial(__self._checked, __self._supplied, __optimizer)
        try:
            if args and callable(args[0]):
                args = (partial(checked, args[0]), *args[1:])
            elif callable(kwargs.get("closure")):
                kwargs["closure"] = partial(checked, kwargs["closure"])
            else:
                checked(lambda: None)
            return __step(__optimizer, *args, **kwargs)
        except _Overflow as overflow:
            return overflow.args[0]

    def _checked(self, scaler: Scaler, optimizer: Any, closure: Callable[[], Any]) -> Any:
        result, before = closure(), scaler.overflows
        is_taken = scaler.accepts(gradients_of(weights_of(optimizer)))
        self._patcher.note("overflows", scaler.overflows - before)
        if not is_taken:
            raise _Overflow(result)
        return result


def _has_hooks(leaf: Any) -> bool:
    return bool(leaf._backward_hooks or getattr(leaf, "_post_accumulate_grad_hooks", None))


def _divide_on_arrival(leaf: Any, scale: float) -> Any:
    handle, hooks = leaf.register_hook(lambda gradient: gradient / scale), leaf._backward_hooks
    hooks.update({key: hooks.pop(key) for key in list(hooks)[:-1]})  # The script's own hooks come after ours.
    return handle


def _leaves_under(outputs: Sequence[Any]) -> set[Any]:
    nodes: set[Any] = set()
    todo = {output.grad_fn for output in outputs if output.grad_fn}
    while todo:
        nodes |= todo
        todo = {earlier for node in todo for earlier, _ in node.next_functions if earlier} - nodes
    return {node.variable for node in nodes if hasattr(node, "variable")} | {out for out in outputs if out.is_leaf}


def gradients_of(weights: Iterable[Any]) -> list[Any]:
    """Returns the stored values of each gradient: those of a sparse one, and this rank's shard of a sharded one."""
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    return [each._values() if each.is_sparse else getattr(each, "_local_tensor", each) for each in gradients]


def multiply(gradients: list[Any], factor: float) -> None:
    if gradients and factor != 1:
        with torch.no_grad():
            torch._foreach_mul_(gradients, factor)


def overflow_in(gradients: list[Any]) -> Any:
    """Returns 1 if a gradient is not finite and else 0, on the device."""
    wide = [each for each in gradients if each.dtype != torch.float16]  # One kernel takes all of their norms.
    totals = [each.sum(dtype=torch.float32) for each in gradients if each.dtype == torch.float16]
    totals += torch._foreach_norm(wide, 1) if wide else ()
    return (~torch.stack([total.to(gradients[0].device) for total in totals]).isfinite().all()).int()


def chip_overflowed(tensors: list[Any]) -> bool:
    """A saturating chip shows no inf, and only raises a flag. Asking clears the flag."""
    if not tensors or tensors[0].device.type != "npu":
        return "emulated_chip" in vars(torch) and bool(vars(torch)["emulated_chip"].check_overflow())
    return bool(vars(torch)["npu"].utils.npu_check_overflow(tensors[0]))


class Scaler:
    """The loss-scale policy. `GradScaler` has no fixed scale, and under torch_npu a fixed one never skips."""

    def __init__(self, scaling: Scaling) -> None:
        self.scale = scaling.start
        self.clean_steps = 0
        self.overflows: Any = 0  # The count stays on the device unless the policy has to know it.
        self._scaling = scaling
        self._is_flag_cleared = False

    def scaled(self, loss: Any) -> Any:
        """A forward pass may saturate harmlessly, as on a mask, so the chip's flag is cleared once it has run."""
        if not self._is_flag_cleared:
            self._is_flag_cleared = True
            chip_overflowed([loss.detach()])
        return loss * self.scale

    def accepts(self, gradients: list[Any]) -> bool:
        """Decides whether the update is taken, and adjusts the scale. The gradients must have been unscaled."""
        if not gradients:
            return True
        overflow, self._is_flag_cleared = overflow_in(gradients) | chip_overflowed(gradients), False
        if not self._scaling.drops:
            self.overflows = self.overflows + overflow
            return True
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.all_reduce(overflow, torch.distributed.ReduceOp.MAX)  # All ranks skip, or none.
        overflowed = bool(overflow)
        self.overflows += overflowed
        if self._scaling.window:
            self._adjust(overflowed, self._scaling.window)
        return not overflowed

    def _adjust(self, overflowed: bool, window: int) -> None:
        self.clean_steps = 0 if overflowed else self.clean_steps + 1
        if overflowed:
            self.scale = max(1.0, self.scale / 2)
        elif self.clean_steps >= window:
            self.scale, self.clean_steps = min(self.scale * 2, 2.0**127), 0
