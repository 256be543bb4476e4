"""Applies a recipe to a PyTorch model on `cpu`, `cuda` or `npu`, in fp16 or bf16."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import nn

from autotune_kit._apply import apply_knobs
from autotune_kit._apply.knobs import DYNAMIC, Knobs, RecipeError
from autotune_kit._apply.patcher import Patcher
from autotune_kit._apply.torch.loss_scale import Scaler, gradients_of, multiply
from autotune_kit._apply.torch.names import named_modules
from autotune_kit._apply.torch.optimizers import weights_of
from autotune_kit._apply.torch.pins import ModulePins
from autotune_kit._apply.torch.precision import HALF_TYPES
from autotune_kit._apply.torch.rate import lr_multiplied
from autotune_kit._events import number, report
from autotune_kit._nested import loss_in, map_leaves, replaced
from autotune_kit._settings import ascend_options, at_least, kit_knobs, wants_probe

__all__ = ["Training", "configure_ascend", "prepare"]

_LEVELS = ("O0", "O1", "O2", "O3")
_BATCH_NORM = nn.modules.batchnorm._NormBase  # Its kernels take half inputs with fp32 weights and statistics.
_FP32_LAYERS = {"O2": (_BATCH_NORM, nn.LayerNorm, nn.GroupNorm), "O3": (_BATCH_NORM,)}
_PATCHER = Patcher()


def configure_ascend(
    *, precision_mode: str | None = None, matmul_allow_hf32: bool | None = None, conv_allow_hf32: bool | None = None
) -> None:
    """Call it once, after `import torch_npu` and before any tensor exists. Without torch_npu it does nothing."""
    npu = getattr(torch, "npu", None)
    if npu is None:
        return
    for mode in ascend_options(precision_mode=precision_mode).values():
        npu.set_option({"ACL_PRECISION_MODE": mode})  # torch_npu does not read it from the environment.
    for name, allowed in ascend_options(matmul_allow_hf32=matmul_allow_hf32, conv_allow_hf32=conv_allow_hf32).items():
        backend = getattr(npu, name.split("_")[0], None)
        if backend is None:
            raise RecipeError(f"This torch_npu cannot set {name}")
        backend.allow_hf32 = allowed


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
    knobs = kit_knobs(locals(), _LEVELS)
    return Training(model, optimizer, loss_fn, knobs, clip_norm, steps, at_least(1, "report_every", report_every))


class Training:
    """A model under its recipe. Train it with `step`, or with `backward` for each micro-batch and then `update`."""

    def __init__(
        self, model: Any, optimizer: Any, loss_fn: Any, knobs: Knobs, clip: Any, steps: int | None, report_every: float
    ) -> None:
        self._model, self._optimizer, self._loss_fn, self._knobs = model, optimizer, loss_fn, knobs
        self._clip_norm, self._last_step, self._report_every = clip, steps, report_every
        self._dtype, self._scaler = HALF_TYPES[str(knobs.amp_dtype)], Scaler(knobs.scaling())
        self._step = self._updates = self._reported_overflows = 0  # A step that is skipped is no update.
        self._losses: list[Any] = []  # of the micro-batches since the last step
        modules = named_modules(model)
        self._network, fp32_layers = modules[0][1], _FP32_LAYERS.get(str(knobs.amp_level))
        if knobs.fp32_ops or fp32_layers:
            pins = ModulePins(_PATCHER, knobs)
            pins.mark(modules)
            pins.check(dict(modules))
            apply_knobs("torch", _PATCHER, Knobs(fp32_ops=[*knobs.operator_pins, *knobs.source_pins]))
        unpinned = [module for module in self._network.modules() if "pinned_as" not in vars(module)]
        self._half_modules = [module for module in unpinned if fp32_layers and not isinstance(module, fp32_layers)]
        self._probe = _start_probe(modules) if wants_probe() else None

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Train on one batch, report, and return the unscaled loss."""
        self.backward(*args, **kwargs)
        return self.update()

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        """Add one micro-batch's gradients, and return its unscaled loss."""
        if not self._losses:
            self._optimizer.zero_grad()
        with self._half_weights():  # They last through the backward pass, in which checkpointing runs modules again.
            with self._autocast():
                output = self._model(*(args if self._loss_fn is None else args[:-1]), **kwargs)
            output = loss_in(output) if self._loss_fn is None else output
            output = output if self._knobs.amp_level == "O0" else _cast(output, torch.float32)
            loss = (output if self._loss_fn is None else self._loss_fn(output, args[-1])).mean()
            self._scaler.scaled(loss).backward()
        self._losses.append(loss.detach())
        return self._losses[-1]

    def update(self) -> Any:
        """Step on the mean gradient of the micro-batches unless the policy skips it, report, return the mean loss."""
        losses, self._losses = self._losses, []
        if not losses:
            raise RuntimeError("update() needs a backward() before it")
        weights, scale = weights_of(self._optimizer), self._scaler.scale
        gradients = gradients_of(weights)
        multiply(gradients, 1 / (scale * len(losses)))
        is_taken = self._scaler.accepts(gradients)
        if is_taken and self._clip_norm is not None:
            nn.utils.clip_grad_norm_(weights, self._clip_norm)
        if self._probe:
            self._probe.before_update(self._optimizer)
        if is_taken:
            self._updates += 1
            with lr_multiplied(self._optimizer, self._knobs.lr_multiplier(self._updates)):
                self._optimizer.step()
        self._step += 1
        loss = losses[0] if len(losses) == 1 else torch.stack(losses).mean()
        if self._probe:  # It comes before the report, which may be what ends the trial.
            self._probe.see_loss(self._step, number(loss))
            self._probe.after_update(self._optimizer, scale, self._knobs.loss_scale == DYNAMIC)
        if self._step in (1, self._last_step) or self._step % self._report_every == 0:
            overflows = self._scaler.overflows - self._reported_overflows
            self._reported_overflows = self._scaler.overflows
            report(self._step, loss, overflows=overflows, loss_scale=self._scaler.scale, steps=self._last_step)
        return loss

    @contextmanager
    def precision(self) -> Iterator[None]:
        """Within it the model computes as in training. Outside it, as for evaluation, the model is plain fp32."""
        with self._half_weights(), self._autocast():
            yield

    def state_dict(self) -> dict[str, Any]:
        """Save it in a checkpoint, so that a resumed run neither warms up again nor looks for its scale again."""
        scaler = self._scaler
        return {"step": self._step, "updates": self._updates, "scale": scaler.scale, "clean": scaler.clean_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._step, self._updates = state["step"], state["updates"]
        if self._knobs.loss_scale == DYNAMIC:  # A fixed scale is the recipe's, whatever the checkpoint had.
            self._scaler.scale, self._scaler.clean_steps = state["scale"], state["clean"]

    def _autocast(self) -> Any:
        device = next(self._network.parameters(), torch.empty(0)).device
        return torch.autocast(device.type, self._dtype) if self._knobs.amp_level == "O1" else ExitStack()

    @contextmanager
    def _half_weights(self) -> Iterator[None]:
        """Puts half copies in the place of the weights and buffers, for O2 and O3."""
        with ExitStack() as undo:
            for module in self._half_modules:
                for holder in (module._parameters, module._buffers):
                    for name in [name for name, own in holder.items() if own is not None and own.dtype == torch.float]:
                        undo.enter_context(_half_copy(holder, name, self._dtype))
                # Inputs are cast where weights meet them, since a parent may have made fp32 tensors of its own.
                if module._parameters or module is self._network:
                    undo.enter_context(replaced(vars(module), "forward", partial(self._in_half, module.forward)))
            yield

    def _in_half(self, __forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _cast((args, kwargs), self._dtype)
        return __forward(*args, **kwargs)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return map_leaves(lambda x: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x, value)


@contextmanager
def _half_copy(holder: dict[str, Any], name: str, dtype: torch.dtype) -> Iterator[None]:
    """What the module writes to the copy meanwhile, such as a running mean, is kept."""
    master = holder[name]
    holder[name] = copy = master.to(dtype)
    version = None if copy.is_inference() else copy._version
    try:
        yield
    finally:
        if holder[name] is copy and version is not None and not master.requires_grad and copy._version != version:
            master.copy_(copy.detach())
        holder[name] = master if holder[name] is copy else _cast(holder[name], master.dtype)


def _start_probe(modules: list[tuple[str, Any]]) -> Any:
    from autotune_kit._probe.torch import TorchProbe

    named = {path or type(module).__name__: module for path, module in modules}
    probe = TorchProbe(updates=None, options={}, end=lambda: None, modules=named.copy)
    _PATCHER.undo.callback(probe.close)
    return probe
