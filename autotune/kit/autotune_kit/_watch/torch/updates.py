"""The hook on each optimizer's step: the learning rate, skipping, and what counts as one step."""

from __future__ import annotations

import atexit
import math
from functools import partial
from typing import Any, Callable
from weakref import WeakKeyDictionary

import torch

from autotune_kit._watch.run import Run
from autotune_kit._watch.torch.backward import Backward, on_grad_scalers
from autotune_kit._watch.torch.probe import Prober
from autotune_kit._watch.torch.reporter import Reporter, loaded_step
from autotune_kit.torch._scaler import Scaler, gradients_of, overflow_in, weights_of
from autotune_kit.torch._training import lr_multiplied


class _Overflow(Exception):
    """Leaves an optimizer's step from within its closure. Its argument is the closure's result."""


class Updates:
    def __init__(self, run: Run, backward: Backward, prober: Prober, reporter: Reporter) -> None:
        self._run, self._backward, self._prober, self._reporter = run, backward, prober, reporter
        self._classes: set[type] = set()
        self._is_stepping = False
        self._attempts = 0  # of all optimizers, skipped or not
        self._taken: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # by each optimizer, for its warm-up
        self._round: set[int] = set()  # the optimizers that have had their turn in this step
        for name in ("__init__", "__setstate__"):  # the latter for one that was saved whole
            run.patch(torch.optim.Optimizer, name, self._created)
        on_grad_scalers(run, lambda scaler: run.patch(scaler, "step", self._scaler_step))
        for owner in (torch.optim.Optimizer, torch.nn.Module):
            run.patch(owner, "zero_grad", self._zero_grad)
        prober.forward.on_abandoned = self._abandoned
        atexit.register(self._exit)
        run.on_detach(partial(atexit.unregister, self._exit))

    def _created(self, create: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        create(optimizer, *args, **kwargs)
        with self._run.guard():
            self._backward.optimizers.add(optimizer)
            if type(optimizer) not in self._classes:  # PyTorch's own hooks cannot skip a step
                self._classes.add(type(optimizer))
                self._run.patch(type(optimizer), "step", self._step)

    def _scaler_step(self, step: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        attempts = self._attempts
        result = step(scaler, optimizer, *args, **kwargs)
        if self._attempts == attempts:
            with self._run.guard():
                self._finish(optimizer, self._begin(optimizer), skipped=True)
        return result

    def _zero_grad(self, zero: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A script that throws away gradients that are not finite has skipped an update by itself."""
        if self._backward.awaits_update and not self._is_stepping:
            with self._run.guard():
                for optimizer in self._backward.optimizers:
                    gradients = gradients_of(weights_of(optimizer))
                    if gradients and overflow_in(gradients):
                        self._finish(optimizer, self._begin(optimizer), skipped=True)
        return zero(*args, **kwargs)

    def _step(self, __step: Callable[..., Any], __optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        step, optimizer = __step, __optimizer
        if self._is_stepping:  # one optimizer inside another, or its base class
            return step(optimizer, *args, **kwargs)
        factor, result, skipped = 1.0, None, False
        with self._run.guard():
            factor = self._begin(optimizer)
        self._is_stepping = True
        try:
            with lr_multiplied(optimizer, factor):
                rates = _rates(optimizer)
                result = self._step_unless_overflowed(partial(step, optimizer), optimizer, args, kwargs)
                if None in rates or rates != _rates(optimizer):
                    reason = f"the learning rate is set within the step of {type(optimizer).__name__}"
                    self._run.unsupported(["lr_factor", "warmup"], reason)
        except _Overflow as overflow:
            result, skipped = overflow.args[0], True
        finally:
            self._is_stepping = False
        if self._run.active:
            with self._run.guard():
                self._finish(optimizer, factor, skipped)
        return result

    def _step_unless_overflowed(self, step: Callable[..., Any], optimizer: Any, args: Any, kwargs: Any) -> Any:
        if not self._backward.supplied:
            return step(*args, **kwargs)
        closure = args[0] if args else kwargs.get("closure")
        checked = partial(self._checked, self._backward.supplied, optimizer)
        if not callable(closure):
            checked(lambda: None)
            return step(*args, **kwargs)
        if args:
            return step(partial(checked, closure), *args[1:], **kwargs)
        return step(**{**kwargs, "closure": partial(checked, closure)})

    def _checked(self, scaler: Scaler, optimizer: Any, closure: Callable[[], Any]) -> Any:
        result, is_sound = closure(), True
        with self._run.guard():
            is_sound = scaler.accepts(gradients_of(weights_of(optimizer)))
        if not is_sound:
            raise _Overflow(result)
        return result

    def _begin(self, optimizer: Any) -> float:
        """Returns the factor of the learning rate."""
        if optimizer not in self._taken:
            self._taken[optimizer] = loaded_step(optimizer) or 0
            self._reporter.meet(optimizer)
        return 1.0 if None in _rates(optimizer) else self._run.request.knobs.lr_multiplier(self._taken[optimizer] + 1)

    def _finish(self, optimizer: Any, factor: float, skipped: bool) -> None:
        key, values = _identity(optimizer), self._backward.take_readings()
        self._attempts += 1
        self._taken[optimizer] += not skipped
        if not (self._backward.was_seen or gradients_of(weights_of(optimizer))):
            return  # an empty step before training, which scripts take to silence a scheduler's warning
        if self._round and key not in self._round:  # a second optimizer of the same step, as in a GAN
            self._round.add(key)
            return
        self._round = {key}
        if self._backward.is_running:
            self._backward.stop_supplying("the optimizer steps during the backward pass")
        elif not self._backward.was_seen:
            self._run.unsupported(["loss_scale"], "the script gets its gradients without calling backward")
        if self._backward.checks_overflow or skipped:
            values["overflows"] = getattr(optimizer, "found_inf", skipped)  # a fused step skips by itself
        self._reporter.step(optimizer, factor, values)
        self._prober.prepare(self._reporter.steps + 1)

    def _abandoned(self, is_exiting: bool = False) -> None:
        """Many scripts skip a batch, or exit, when its loss is not finite. The backward pass then never comes."""
        optimizer = next(iter(self._backward.optimizers), None)
        if optimizer is None:
            return
        self._prober.examine(self._prober.take_batch(), self._backward.scaling)
        is_probe = self._run.request.mode == "probe"
        if (is_exiting or is_probe) and not self._reporter.steps:
            self._reporter.meet(optimizer)
            self._reporter.step(optimizer, self._run.request.knobs.lr_multiplier(1), {"loss": math.nan})
        if is_probe:
            self._reporter.flush()
            self._run.end()

    def _exit(self) -> None:
        with self._run.guard():
            if any(call.has_failed for call in self._prober.forward.calls.values()):
                self._abandoned(is_exiting=True)
            self._reporter.flush()


def _rates(optimizer: Any) -> list[Any]:
    return [group.get("lr") for group in optimizer.param_groups]


def _identity(optimizer: Any) -> int:
    """That of its first weight, which a wrapper shares, as does an optimizer that is made anew for each epoch."""
    return next((id(weight) for group in optimizer.param_groups for weight in group["params"]), id(optimizer))
