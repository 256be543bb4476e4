"""The one call, and what it returns."""

from __future__ import annotations

from typing import Any, ContextManager, Sequence

import torch

from autotune_kit import _events
from autotune_kit._apply.knobs import DYNAMIC, Knobs
from autotune_kit._apply.torch.optimizers import weights_of
from autotune_kit._apply.torch.rate import lr_multiplied
from autotune_kit._apply.torch.scaler import Scaler, gradients_of, multiply
from autotune_kit._nested import loss_in
from autotune_kit._progress import Progress
from autotune_kit._settings import kit_knobs, wants_probe
from autotune_kit.torch._precision import LEVELS, PATCHER, Precision, cast


def prepare(
    model: Any,
    optimizer: Any,
    loss_fn: Any = None,
    *,
    amp_level: str = "O0",
    amp_dtype: str = "fp16",
    fp32_ops: Sequence[str | type] = (),
    loss_scale: float | str | None = None,
    loss_scale_start: float | None = None,
    loss_scale_window: int | None = None,
    drop_overflow: bool | None = None,
    warmup: int = 0,
    clip_norm: float | None = None,
    steps: int | None = None,
    report_every: int = 10,
) -> Training:
    """Apply the recipe to an fp32 model and its optimizer. The arguments hold where it sets nothing.

    With no `loss_fn` the model returns its own loss. Otherwise the last positional item of a batch is the label.
    """
    script = {
        "amp_level": amp_level,
        "amp_dtype": amp_dtype,
        "fp32_ops": fp32_ops,
        "loss_scale": loss_scale,
        "loss_scale_start": loss_scale_start,
        "loss_scale_window": loss_scale_window,
        "drop_overflow": drop_overflow,
        "warmup": warmup,
    }
    return Training(model, optimizer, loss_fn, kit_knobs(script, LEVELS), clip_norm, steps, report_every)


class Training:
    """A model under its recipe. Train it with `step`, or with `backward` for each micro-batch and then `update`."""

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        loss_fn: Any,
        knobs: Knobs,
        clip_norm: float | None,
        steps: int | None,
        report_every: int,
    ) -> None:
        self._model, self._optimizer, self._loss_fn = model, optimizer, loss_fn
        self._knobs, self._clip_norm = knobs, clip_norm
        self._precision = Precision(model, knobs)
        self._scaler = scaler = Scaler(knobs.scaling())
        self._progress = Progress(report_every, steps, lambda: (scaler.overflows, scaler.scale), None, False)
        self._probe = self._start_probe() if wants_probe() else None
        self._updates = 0
        self._losses: list[Any] = []  # of the micro-batches since the last update

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Train on one batch, report, and return the unscaled loss."""
        self.backward(*args, **kwargs)
        return self.update()

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        """Add one micro-batch's gradients, and return its unscaled loss."""
        if not self._losses:
            self._optimizer.zero_grad()
        with self._precision.half_weights():
            loss = self._loss_of(args, kwargs).mean()
            self._scaler.scaled(loss).backward()
        self._losses.append(loss.detach())
        return self._losses[-1]

    def update(self) -> Any:
        """Step on the mean gradient of the micro-batches unless the policy skips it, report, return the mean loss."""
        losses, self._losses = self._losses, []
        if not losses:
            raise RuntimeError("update() needs a backward() before it")
        weights = weights_of(self._optimizer)
        gradients = gradients_of(weights)
        scale = self._scaler.scale
        multiply(gradients, 1 / (scale * len(losses)))
        is_taken = self._scaler.accepts(gradients)
        if is_taken and self._clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(weights, self._clip_norm)
        if self._probe:
            self._probe.before_update(self._optimizer)
        if is_taken:
            self._updates += 1
            with lr_multiplied(self._optimizer, self._knobs.lr_multiplier(self._updates)):
                self._optimizer.step()
        loss = losses[0] if len(losses) == 1 else torch.stack(losses).mean()
        if self._probe:  # It comes before the report, which may be what ends the trial.
            self._probe.see_loss(self._progress.step + 1, _events.number(loss))
            self._probe.after_update(self._optimizer, scale, self._knobs.loss_scale == DYNAMIC)
        self._progress.end(loss, None)
        return loss

    def precision(self) -> ContextManager[None]:
        """Within it the model computes as in training. Outside it, as for evaluation, the model is plain fp32."""
        return self._precision.applied()

    def state_dict(self) -> dict[str, Any]:
        """For a checkpoint, so that a resumed run neither warms up again nor looks for its scale again."""
        scaler = self._scaler
        return {
            "step": self._progress.step,
            "updates": self._updates,
            "scale": scaler.scale,
            "clean": scaler.clean_steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._progress.step, self._updates = state["step"], state["updates"]
        self._scaler.resume(state["scale"], state["clean"])

    def _loss_of(self, args: Any, kwargs: Any) -> Any:
        """The last positional item of a batch is the label, and `loss_fn` stays in fp32."""
        with self._precision.autocast():
            output = self._model(*(args if self._loss_fn is None else args[:-1]), **kwargs)
        output = loss_in(output) if self._loss_fn is None else output
        output = output if self._precision.level == "O0" else cast(output, torch.float32)
        return output if self._loss_fn is None else self._loss_fn(output, args[-1])

    def _start_probe(self) -> Any:
        from autotune_kit._probe.torch import TorchProbe

        modules = {path or type(module).__name__: module for path, module in self._precision.modules.items()}
        probe = TorchProbe(updates=None, options={}, end=lambda: None, modules=modules.copy)
        PATCHER.undo.callback(probe.close)
        return probe
