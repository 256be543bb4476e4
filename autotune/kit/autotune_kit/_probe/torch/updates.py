"""Turns the probe on for the updates and evaluations that are due, and has each judged."""

from __future__ import annotations

import atexit
import gc
import math
import os
import traceback
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median_high
from typing import Any, Callable, Iterator, Mapping

import torch
from torch.utils._python_dispatch import _disable_current_modes

from autotune_kit import _events
from autotune_kit._apply.patcher import Patcher
from autotune_kit._probe.findings import Findings, Gradient
from autotune_kit._probe.schedule import ProbeSchedule
from autotune_kit._probe.torch.kernels import KernelChecks
from autotune_kit._probe.torch.modes import ProbeMode, before_compiled_code, call_in_fp16, show_rounding_of_literals
from autotune_kit._probe.torch.operators import OperatorCall, operator_of
from autotune_kit._probe.torch.shadows import HALF_TYPES, is_float
from autotune_kit._probe.torch.tracing import ShadowTracer, is_in_backward

SETTLING_UPDATES = 40  # A dynamic loss scale may skip this many on its way down.
EVALUATION_OPERATORS = 200_000  # A trial probes this many operators of one evaluation.


class TorchProbe:
    """Make it before the job makes its model. Its own failure stops the probe, and never the training.

    With `updates`, it probes each update from `options["first"]` on, and calls `end` after that many in all.
    `modules` gives the job's modules by the names that `fp32_ops` takes.
    """

    def __init__(
        self,
        updates: int | None = None,
        options: Mapping[str, Any] | None = None,
        end: Callable[[], Any] = lambda: None,
        modules: Callable[[], Mapping[str, Any]] = dict,
    ) -> None:
        self._last, self._end, self._modules = updates, end, modules
        options = options or {}
        self._schedule = ProbeSchedule(options.get("first", 1) if updates else None)
        self._may_predict = bool(updates and options.get("predicts", True))
        self._findings = Findings()
        self._facts: dict[str, Any] = {}
        folder = options.get("folder") or Path(os.environ.get("AUTOTUNE_EVENTS", "")).parent
        self._kernels = KernelChecks(self._findings, Path(folder))
        self._tracer = ShadowTracer(self._findings, self._kernels)
        self._mode, self._patcher = ProbeMode(self._dispatch), Patcher()
        self._is_on = self._is_closed = self._was_in_backward = False
        self._step = self._skipped = self._operators = 0
        self._operator_limit = math.inf
        self._passes = 0  # the backward passes of this update
        self._gradients: list[Gradient] | None = []  # None from a backward pass until they are measured
        self._round: set[int] = set()  # the optimizers that have had their turn in this step
        self._optimizer: Any = None  # the optimizer whose step is under way
        self._has_optimizer: bool | None = None
        self._first_rates: dict[int, float] = {}
        with self._guard():
            storage = torch.empty(1).untyped_storage
            if storage() is not storage():  # The shadows are kept by storage.
                raise RuntimeError("the probe needs PyTorch 2.3 or later")
            atexit.register(self.finish)
            self._patcher.undo.callback(atexit.unregister, self.finish)
            os.register_at_fork(after_in_child=self._abandon)
            show_rounding_of_literals(self._patcher)
            if not updates:
                before_compiled_code(self._patcher, self._stop_for_compiler)
                self._patcher.undo.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(self._called))
            self._switch(on=True)

    def before_update(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def after_update(self, optimizer: Any, loss_scale: Any = 1.0, is_dynamic: bool = False) -> None:
        if not self._is_closed:
            with self._guard():
                key = next((id(weight) for group in optimizer.param_groups for weight in group["params"]), 0)
                is_new_step = key in self._round or not self._round
                self._round, self._has_optimizer = {key} if is_new_step else self._round | {key}, True
                self._end_update(optimizer, loss_scale, is_dynamic, is_new_step)
        self._optimizer = None
        if self._is_closed:
            self.close()

    def see_loss(self, step: int, loss: float) -> None:
        if not self._findings.has_certain_fault:
            self._schedule.see_loss(step, loss)
        if not math.isfinite(loss):
            self._findings.blame_failed_loss()

    def finish(self) -> None:
        """Reports what has run since the last update, such as a final evaluation, or a loss that made a script exit."""
        if not self._is_closed and (self._step or self._findings.failed_losses):
            with self._guard():
                self._findings.blame_failed_loss()
                self._findings.end_step(self._findings.step, is_update=False)
                self._stop()

    def close(self) -> None:
        self._abandon()
        self._switch(on=False)
        self._patcher.undo.close()

    def _abandon(self) -> None:
        if not self._is_closed:
            self._is_on, self._is_closed = False, True
            self._tracer = ShadowTracer(self._findings, self._kernels)  # Replacing the tracer frees the shadows.

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            with torch._C.DisableTorchFunction():
                yield
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        place = traceback.extract_tb(error.__traceback__)[-1]
        self._facts["failure"] = f"{error!r} at {Path(place.filename).name}:{place.lineno}"
        self._modules = dict  # Listing the modules may be what failed.
        self._stop()

    def _stop(self) -> None:
        self._abandon()
        self._write()
        if self._last and _events.listening():
            self._end()

    def _write(self) -> None:
        _events.write({"probe": self._findings.event(self._modules(), **self._facts)})

    def _switch(self, on: bool) -> None:
        if on != self._is_on and not self._is_closed:
            with _disable_current_modes():
                self._tracer.shadows.drop_stale()
            self._is_on = on
        if not is_in_backward():  # The engine's threads have stacks of their own.
            self._mode.install(self._is_on)

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        call, has_shadow = None, False
        try:
            call = self._begin(func, args, kwargs) if self._is_on else None
            with _events.clock.stopped():  # A trial's step time is to be that of the user's own job.
                has_shadow = bool(call and self._tracer.shadows.with_room(self._tracer.before, call))
        except Exception as error:
            self._fail(error)
        result = self._tracer.shadows.with_room(func, *args, **kwargs)
        try:
            if call and self._is_on:
                with _events.clock.stopped():
                    self._tracer.after(call, result, has_shadow)
            if self._was_in_backward and self._is_on and hasattr(func, "overloadpacket"):
                self._tracer.note_gradient(operator_of(func).name, result)
        except Exception as error:
            self._fail(error)
        return result

    def _begin(self, func: Any, args: Any, kwargs: dict[str, Any]) -> OperatorCall | None:
        """Notices where the job is in its step. Returns None for an operator that computes nothing."""
        self._operators += 1
        is_backward = is_in_backward()
        if is_backward and not self._was_in_backward:
            self._begin_backward()
        self._was_in_backward = is_backward
        if self._gradients is None and self._optimizer and not (is_backward or torch.is_grad_enabled()):
            self._take_gradients()  # It waits until now, since a closure runs the backward pass inside the step.
        if self._last and not self._passes and self._findings.failed_batches > 2 * self._last:
            self.finish()  # The script skips every batch, so no update will come.
        if self._operators > self._operator_limit:
            self._is_on = False
        if not hasattr(func, "overloadpacket"):
            self._findings.unchecked.append(f"{func.name()}, which runs code that the probe cannot follow")
            return None
        operator = operator_of(func)
        is_followed = self._is_on and not operator.is_skipped
        return OperatorCall(operator, args, kwargs, self._tracer.shadows) if is_followed else None

    def _stop_for_compiler(self) -> None:
        """Compiled code hides its operators, and uncompiled it would give other numbers."""
        if not self._is_closed:
            self._findings.unchecked.append("the compiled model")
            self._facts["needs_own_run"] = True
            self._stop()
            self.close()

    def _begin_backward(self) -> None:
        self._tracer.has_trained = True
        if not _events.listening():  # Only one rank is probed.
            self._abandon()
        elif self._last and self._tracer.has_failed_loss:  # The backward pass would take long, and show nothing more.
            self._findings.blame_failed_loss()
            self._findings.gradient_error = 1.0
            self._findings.end_step(self._step + 1)
            self._stop()
        elif self._passes and not self._has_optimizer:
            if self._has_optimizer is None:
                self._has_optimizer = any(issubclass(type(each), torch.optim.Optimizer) for each in gc.get_objects())
            if not self._has_optimizer:  # The script moves its weights by hand, so each pass counts as an update.
                self._end_update(None, 1.0, is_dynamic=False, is_new_step=True)
        self._passes, self._gradients = self._passes + 1, None

    def _called(self, module: Any, inputs: Any) -> None:
        if not (torch.is_grad_enabled() or self._is_closed) and self._schedule.begins_evaluation():
            self._operator_limit = self._operators + EVALUATION_OPERATORS
            with self._guard():
                self._switch(on=True)

    def _groups(self, optimizer: Any) -> list[dict[str, Any]]:
        leaves = (leaf() for leaf, _ in self._tracer.gradients.values())
        return list(optimizer.param_groups) if optimizer else [{"params": [x for x in leaves if x is not None]}]

    def _take_gradients(self) -> None:
        """The optimizer's shadow starts from the real gradients and weights, so that its error is its own."""
        tracer, weights = self._tracer, [x for group in self._groups(self._optimizer) for x in group["params"]]
        arrived = [gradient for leaf, gradient in tracer.gradients.values() if leaf() is not None]
        final = [(id(weight), x) for weight in weights for x in _local([weight.grad])]
        measured = [tracer.gradient(x, key) for key, x in final if tracer.shadows.has_values(x) or not arrived]
        self._gradients = max(arrived, measured, key=_badness)
        for x in [*(x for _, x in final), *_local(weights)] if self._optimizer else ():
            tracer.shadows.forget(x)

    def _end_update(self, optimizer: Any, scale: Any, is_dynamic: bool, is_new_step: bool) -> None:
        findings, is_probed = self._findings, self._is_on and self._passes > 0
        is_counted, is_ruined = True, False
        if is_probed or self._schedule.is_due(self._step + 1 + is_new_step):
            with _disable_current_modes():
                is_ruined = not all(_is_finite(x) for group in self._groups(optimizer) for x in _local(group["params"]))
                is_counted = not is_probed or self._judge(optimizer, float(scale), is_dynamic)
        self._skipped += not is_counted
        self._step += is_new_step and (is_counted or not self._last)
        if self._is_on or self._operator_limit < math.inf:
            findings.end_step(self._step if is_probed else findings.step, is_probed and is_counted and is_new_step)
            self._tracer.end_update()
            self._passes, self._gradients, self._operator_limit = 0, [], math.inf
            self._write()
        if is_new_step:
            self._schedule.end_step(is_counted, is_explained=findings.has_certain_fault)
        if is_ruined:
            self._facts["missed_step"] = findings.explain_ruin(self._step)
        if self._may_predict and not (is_ruined or findings.has_certain_fault or findings.half):
            self._may_predict = False
            self._facts["is_prediction"] = True  # A script in fp32 is asked what fp16 would do.
            self._patcher.patch(torch.nn.Module, "__call__", partial(call_in_fp16, findings.unchecked))
        elif is_ruined or (self._last and (self._step >= self._last or findings.has_certain_fault)):
            self._stop()  # Values that are not finite hide every other fault.
        if optimizer:
            self._switch(on=self._schedule.is_due(self._step + 1))

    def _judge(self, optimizer: Any, scale: float, is_dynamic: bool) -> bool:
        """Returns False if a dynamic loss scale skipped the update on its way down."""
        if self._gradients is None:
            self._take_gradients()
        findings, gradients, groups = self._findings, self._gradients or [], self._groups(optimizer)
        if not findings.add_gradients(gradients, scale, is_dynamic and self._skipped < SETTLING_UPDATES):
            return False
        findings.covered += ["the accumulation of gradients"] * (self._passes > 1)
        if any(each.lineage.is_broken for each in gradients):
            return True
        growth = {
            x.untyped_storage(): self._growth(optimizer, group) for group in groups for x in _local(group["params"])
        }
        states = [state for state in getattr(optimizer, "state", {}).values() if isinstance(state, dict)]
        owned = {x.untyped_storage() for state in states for x in _local(state.values())}
        name = type(optimizer).__name__ if optimizer else "the script"
        is_seen = self._tracer.changes.judge(findings, growth, owned, name)
        if not is_seen and any(x.dtype in HALF_TYPES for group in groups for x in group["params"]):
            findings.unchecked.append("the update of the half weights, as no PyTorch operator was seen to make it")
        else:
            findings.covered.append("the update")
        return True

    def _growth(self, optimizer: Any, group: dict[str, Any]) -> float:
        """Returns the peak learning rate over the present one. A rate that is set by hand is bound for the default."""
        rate, peak = float(group.get("lr") or 0), max(group.get("initial_lr", 0), group.get("max_lr", 0))
        if not peak and rate != self._first_rates.setdefault(id(group), rate) and optimizer:
            peak = optimizer.defaults.get("lr") or 0
        return max(1.0, float(peak) / rate) if rate else 1.0


def _local(tensors: Any) -> list[Any]:
    """Returns this rank's part of each tensor that the probe can shadow."""
    parts = (getattr(x, "_local_tensor", x) for x in tensors)
    return [x for x in parts if is_float(x) and x.numel() and x.untyped_storage().nbytes()]


def _is_finite(x: Any) -> bool:
    return x.is_complex() or all(map(math.isfinite, torch.aminmax(x.detach())))


def _badness(gradients: list[Gradient]) -> tuple[bool, float, int]:
    errors = [each.lineage.error for each in gradients]
    return any(each.lineage.is_broken for each in gradients), median_high(errors or [0.0]), len(errors)
