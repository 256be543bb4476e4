"""The one call, and what it returns."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, ContextManager, Iterator, Sequence

import torch

from autotune_kit._frameworks import world_size
from autotune_kit._nested import replaced
from autotune_kit._probe import Probe
from autotune_kit._progress import Progress
from autotune_kit._settings import DYNAMIC_START, Settings, settings, wants_probe, warmup_ramp
from autotune_kit.torch._precision import LEVELS, Precision
from autotune_kit.torch._scaler import Scaler, gradients_of, multiply, weights_of
from autotune_kit.torch._subject import Watched, loss_of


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
    return Training(model, optimizer, loss_fn, settings(script, LEVELS, DYNAMIC_START), clip_norm, steps, report_every)


class Training:
    """A model under its recipe. Train it with `step`, or with `backward` for each micro-batch and then `update`."""

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        loss_fn: Any,
        chosen: Settings,
        clip_norm: float | None,
        steps: int | None,
        report_every: int,
    ) -> None:
        self._model, self._optimizer, self._loss_fn = model, optimizer, loss_fn
        self._precision = Precision(model, chosen.level, chosen.half, chosen.pins)
        self._scaler = scaler = Scaler(chosen.scaling)
        self._warmup, self._clip_norm = chosen.warmup, clip_norm
        probe = Probe(Watched(model, loss_fn, chosen), chosen.half, chosen.scaling) if wants_probe() else None
        has_peers = world_size(torch) > 1
        self._progress = Progress(report_every, steps, lambda: (scaler.overflows, scaler.scale), probe, has_peers)
        self._updates = 0
        self._losses: list[Any] = []  # of the micro-batches since the last update
        self._batch: Any = None

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Train on one batch, report, and return the unscaled loss."""
        self.backward(*args, **kwargs)
        return self.update()

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        """Add one micro-batch's gradients, and return its unscaled loss."""
        self._batch = args, kwargs
        if not self._losses:
            self._optimizer.zero_grad()
            self._progress.begin(self._batch)
        with self._precision.installed():
            loss = loss_of(self._model, self._loss_fn, self._precision, args, kwargs).mean()
            (loss * self._scaler.scale).backward()
        self._losses.append(loss.detach())
        return self._losses[-1]

    def update(self) -> Any:
        """Step on the mean gradient of the micro-batches unless the policy skips it, report, return the mean loss."""
        losses, self._losses = self._losses, []
        if not losses:
            raise RuntimeError("update() needs a backward() before it")
        weights = weights_of(self._optimizer)
        gradients = gradients_of(weights)
        multiply(gradients, 1 / (self._scaler.scale * len(losses)))
        if self._scaler.accepts(gradients):
            if self._clip_norm is not None:
                torch.nn.utils.clip_grad_norm_(weights, self._clip_norm)
            self._take_step()
        loss = losses[0] if len(losses) == 1 else torch.stack(losses).mean()
        batch, self._batch = self._batch, None
        self._progress.end(loss, batch)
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

    def _take_step(self) -> None:
        self._updates += 1
        with lr_multiplied(self._optimizer, warmup_ramp(self._updates, self._warmup)):
            self._optimizer.step()


@contextmanager
def lr_multiplied(optimizer: Any, factor: float) -> Iterator[None]:
    """Only for the length of a step, so that it combines with any scheduler."""
    with ExitStack() as undo:
        for group in optimizer.param_groups if factor != 1 else ():
            undo.enter_context(replaced(group, "lr", group["lr"] * factor))
        yield
