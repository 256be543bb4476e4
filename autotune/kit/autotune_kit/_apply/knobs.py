"""The values of a recipe."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

from autotune_kit._apply.entries import module_pins, operator_pins, source_pins

DYNAMIC = "dynamic"
DYNAMIC_START = 2.0**16  # as in GradScaler
SCALE_WINDOW = 2000  # as both frameworks have it


class RecipeError(ValueError):
    """A recipe that cannot be applied as it is written."""


class PinError(RecipeError):
    """An entry of `fp32_ops` that names nothing in this script."""


class Scaling(NamedTuple):
    start: float
    window: int | None  # clean steps after which a dynamic scale doubles; None for a fixed scale
    drops: bool  # whether an update that overflows is skipped


class Knobs(NamedTuple):
    """Each default leaves the script as it is."""

    amp_level: str | None = None
    amp_dtype: str | None = None  # fp16 or bf16
    fp32_ops: Sequence[str] = ()
    cpu_ops: Sequence[str] = ()
    switches: Sequence[str] = ()
    loss_scale: float | str | None = None
    loss_scale_start: float | None = None
    loss_scale_window: int | None = None
    drop_overflow: bool | None = None
    optimizer_scale: float | None = None  # what a MindSpore optimizer divides the gradients by
    lr_factor: float = 1.0
    warmup: int = 0
    seed: int = 0  # a shift of the script's own seeds
    anchors: Sequence[str] = ()  # each `PIN = ANCHOR`: what the code of a pinned line or function was in the study

    @property
    def module_pins(self) -> list[str]:
        return module_pins([*self.fp32_ops, *self.cpu_ops])

    @property
    def source_pins(self) -> list[str]:
        return source_pins([*self.fp32_ops, *self.cpu_ops])

    @property
    def operator_pins(self) -> list[str]:
        return operator_pins([*self.fp32_ops, *self.cpu_ops])

    def lr_multiplier(self, update: int) -> float:
        """Returns the factor on the script's learning rate in this update, counting from 1."""
        return self.lr_factor * (update / self.warmup if update < self.warmup else 1.0)

    def scaling(self, dynamic_start: float = DYNAMIC_START) -> Scaling:
        if self.loss_scale == DYNAMIC:
            return Scaling(self.loss_scale_start or dynamic_start, self.loss_scale_window or SCALE_WINDOW, drops=True)
        scale = float(self.loss_scale or 1)
        return Scaling(scale, None, drops=scale > 1 if self.drop_overflow is None else self.drop_overflow)

    def is_set(self, knob: str) -> bool:
        return getattr(self, knob) not in (self._field_defaults.get(knob), [])

    def functions_among(self, files: Mapping[str, Sequence[str]]) -> list[tuple[str, str]]:
        """Returns the file and the name of each function that applies a knob which is set."""
        keys = [key.split(".") for key, knobs in files.items() if any(map(self.is_set, knobs))]
        return [(key[0], f"apply_{key[-1]}") for key in keys]
