"""Watches the backward passes and the optimizers' steps, and decides what counts as one update."""

from __future__ import annotations

import os
import weakref
from functools import partial
from typing import Any

import torch

from autotune_kit._apply.knobs import DYNAMIC
from autotune_kit._apply.patcher import Outermost
from autotune_kit._apply.torch.engines import patch_on_import
from autotune_kit._apply.torch.loss_scale import SCALE_KNOBS, gradients_of, losses_among, on_grad_scalers, overflow_in
from autotune_kit._apply.torch.optimizers import around_updates, never_compiled, on_optimizer, update_key, weights_of
from autotune_kit._watch.run import AttachedProcess
from autotune_kit._watch.torch.reporter import TorchReporter
from autotune_kit._watch.torch.script import Script


class Updates:
    def __init__(self, run: AttachedProcess, script: Script, reporter: TorchReporter) -> None:
        self._run, self._script, self._reporter = run, script, reporter
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._round: set[int] = set()  # the optimizers that have had their turn in this update
        self._attempts = 0  # the steps of all optimizers, skipped or not
        self._scaler: Any = None  # the script's own
        self._is_next_loss_scaled = self._has_seen_backward = self._awaits_step = False
        self._values: dict[str, Any] = {}  # the readings since the last step, which may be on the device
        self._probe = self._start_probe() if script.names else None
        for fact in ("loss_scale", "overflows", "lr_factor"):
            run.listen(fact, partial(self._values.__setitem__, fact))
        self._pass = Outermost(self._backward)  # Reentrant checkpointing runs one backward pass inside another.
        run.patch(torch.autograd, "backward", never_compiled(self._pass))
        on_grad_scalers(run, self._patch_scaler)
        patch_on_import(run, "deepspeed.runtime.engine", "DeepSpeedEngine._take_model_step", self._engine_step)
        on_optimizer(run, self._optimizers.add)
        around_updates(run, self._step)
        for owner in (torch.optim.Optimizer, torch.nn.Module):
            run.patch(owner, "zero_grad", self._zero_grad)

    def _start_probe(self) -> Any:
        from autotune_kit._probe.torch import TorchProbe

        request, names = self._run.request, self._script.names
        if request.mode == "probe":
            os.environ["TORCHDYNAMO_DISABLE"] = "1"  # The run is ended anyway, so its speed does not matter.
            self._run.last_update = None  # The probe decides when it has seen enough.
        updates = request.updates if request.mode == "probe" else None
        probe = TorchProbe(
            updates=updates, options=request.options, end=self._end, modules=names.modules if names else dict
        )
        self._run.listen("loss", probe.see_loss)
        self._run.undo.callback(probe.close)
        return probe

    def _end(self) -> None:
        self._reporter.flush()
        self._run.end()

    def _patch_scaler(self, kind: type) -> None:
        self._run.patch(kind, "scale", self._scale)
        self._run.patch(kind, "step", self._scaler_step)

    @never_compiled
    def _scale(self, scale: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if scaler._enabled:
            if self._scaler is None:
                is_dynamic = getattr(scaler, "_dynamic", True)  # torch_npu's fixed scale looks for no overflow.
                self._script.loss_scale = DYNAMIC if is_dynamic else scaler._init_scale
                self._script.drops_overflow = is_dynamic
            self._scaler, self._is_next_loss_scaled = scaler, True
        return scale(scaler, *args, **kwargs)

    def _backward(self, backward: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        scale = self._scaler._scale.clone() if self._is_next_loss_scaled else None
        self._is_next_loss_scaled, self._has_seen_backward, self._awaits_step = False, True, True
        self._values["loss_scale"] = 1.0 if scale is None else scale
        for output in losses_among(tensors) if self._reporter.wants_curve else ():
            if output.numel() == 1:
                loss = getattr(output, "_local_tensor", output).detach().to(torch.float32, copy=True)
                loss, before = loss if scale is None else loss / scale.to(loss.device), self._values.get("loss")
                self._values["loss"] = loss if before is None else before + loss.to(before.device)
        return backward(tensors, *args, **kwargs)

    def _step(__self, __step: Any, __optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        has_closure = any(map(callable, (*args, *kwargs.values())))
        if not (__self._has_seen_backward or has_closure or gradients_of(weights_of(__optimizer))):
            return __step(__optimizer, *args, **kwargs)  # Scripts take an empty step to silence a scheduler's warning.
        __self._begin(__optimizer)
        result = __step(__optimizer, *args, **kwargs)
        __self._finish(__optimizer)
        return result

    @never_compiled
    def _scaler_step(self, step: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        attempts = self._attempts
        result = step(scaler, optimizer, *args, **kwargs)
        if self._attempts == attempts:
            self._count_skipped(optimizer)
        return result

    def _engine_step(self, step: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
        """DeepSpeed calls the optimizer once for each group, or not at all if the gradients overflowed."""
        attempts, self._round = self._attempts, set()
        self._values["overflows"], self._awaits_step = 0, False
        result = step(engine, *args, **kwargs)
        if self._attempts == attempts:
            self._count_skipped(engine.basic_optimizer)
        return result

    @never_compiled
    def _zero_grad(self, zero: Any, *args: Any, **kwargs: Any) -> Any:
        """A script that throws away gradients that are not finite has skipped an update by itself."""
        for optimizer in list(self._optimizers) if self._awaits_step else ():
            gradients = gradients_of(weights_of(optimizer))
            if gradients and overflow_in(gradients):
                self._count_skipped(optimizer)
        return zero(*args, **kwargs)

    def _count_skipped(self, optimizer: Any) -> None:
        self._begin(optimizer)
        self._values["overflows"] = 1
        self._finish(optimizer)

    def _begin(self, optimizer: Any) -> None:
        self._awaits_step = False
        self._reporter.see_optimizer(optimizer)
        if self._probe:
            self._probe.before_update(optimizer)

    def _finish(self, optimizer: Any) -> None:
        values, key = dict(self._values), update_key(optimizer)
        self._values.clear()
        self._attempts += 1
        self._awaits_step = False
        if key not in self._round and self._round:  # This is a further optimizer or group of the same update.
            self._round.add(key)
        else:
            self._round = {key}
            self._report(optimizer, dict(values))
        if self._probe:
            is_dynamic = (self._run.request.knobs.loss_scale or self._script.loss_scale) == DYNAMIC
            self._probe.after_update(optimizer, values.get("loss_scale", 1.0), is_dynamic)

    def _report(self, optimizer: Any, values: dict[str, Any]) -> None:
        if self._pass.is_running:
            self._run.unsupported(SCALE_KNOBS, "the optimizer steps during the backward pass")
        elif not self._has_seen_backward:
            self._run.unsupported(SCALE_KNOBS, "the script gets its gradients without calling backward")
        checks = getattr(self._scaler, "_dynamic", True) and self._run.request.knobs.drop_overflow is not False
        if self._scaler and checks:
            values.setdefault("overflows", getattr(optimizer, "found_inf", 0))  # A fused step skips by itself.
        for name in ("loss", "loss_scale") if self._script.engine else ():
            values.pop(name, None)
        self._reporter.report(self._script, optimizer, values)
