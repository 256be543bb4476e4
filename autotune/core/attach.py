"""What attach saw inside a trainer. The field names are those of the lines that it writes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from autotune.core import recipe
from autotune.core.recipe import Recipe

ATTACH_KNOBS = (
    *(recipe.AMP_LEVEL, "amp_dtype", recipe.FP32_OPS, recipe.CPU_OPS, recipe.LOSS_SCALE, recipe.DROP_OVERFLOW),
    *("optimizer_scale", recipe.LR_FACTOR, recipe.WARMUP, recipe.SEED),
)


@dataclass(frozen=True)
class PinSite:
    """Where a trial found a pinned line or function."""

    path: str  # absolute in a report, and from the workdir in an export, so that the project may move
    anchor: str  # identifies its code, wherever that moves to


@dataclass(frozen=True)
class Observed:
    """The script as its author wrote it, at its first update."""

    framework: str
    start: Recipe
    version: str = ""
    device: str = ""
    ranks: int = 1
    levels: tuple[str, ...] = ()  # the amp levels that can be applied to it
    amp_dtype: str | None = None
    half_weights: bool = False  # or buffers
    resumed: bool = False  # its optimizer began with loaded state
    optimizer_step: int | None = None
    sites: Mapping[str, PinSite] = field(default_factory=dict, hash=False)  # gathered from all trials


@dataclass(frozen=True)
class InForce:
    """What the trainer really ran with, at the last step that was checked."""

    step: int = 0
    amp_level: str | None = None
    pins: Mapping[str, str | None] = field(default_factory=dict, hash=False)  # the dtype that each module ran in
    loss_scale: float | None = None
    lr: float | None = None
    script_lr: float | None = None  # before lr_factor and warmup
    seed_calls: int = 0  # global seeding calls that were shifted
    weights: str | None = None  # a digest of the first weights
    batch: str | None = None
    not_applied: Mapping[str, str] = field(default_factory=dict, hash=False)  # knob to why


@dataclass(frozen=True)
class AttachReport:
    started: bool = False  # whether attach started in any Python of the command
    imported: str | None = None  # the framework that any of them imported
    observed: Observed | None = None  # None until a training step is seen
    in_force: InForce | None = None
    unsupported: Mapping[str, str] = field(default_factory=dict, hash=False)  # knob to why
    error: str = ""  # a value that cannot be applied as it is written, such as a pin that matches no module
    detached: str = ""  # how our own code failed, after which training went on without it
    sites: Mapping[str, PinSite] = field(default_factory=dict, hash=False)
    idle_pins: tuple[str, ...] = ()  # lines and functions that had not run when the trainer exited
    pitfalls: Mapping[str, Recipe] = field(default_factory=dict, hash=False)  # a fault that was seen, and its cure

    @property
    def saw_training(self) -> bool:
        return bool(self.observed or self.unsupported)

    @property
    def why_no_training(self) -> str:
        reset = "a Python that is run with -I, -E or -S, or whose launcher resets PYTHONPATH, cannot be attached"
        if self.detached:
            return f"attach failed before the first training step, with {self.detached}"
        if not self.started:
            return f"attach saw no training step, as it got into no Python. The command must start one; {reset}"
        if not self.imported:
            return f"attach saw no training step, as no Python that it got into imported PyTorch or MindSpore; {reset}"
        return (
            f"attach saw {self.imported} imported, but no training step. The script must reach a backward pass and "
            f"an optimizer's update, or else use autotune_kit; {reset}"
        )


@dataclass(frozen=True)
class Pin:
    """An entry of `fp32_ops`, taken apart."""

    kind: Literal["module", "line", "function", "operator"]
    name: str  # a module's path, pattern or class; a line's number; a function; or an operator
    file: str | None = None  # of a line or a function


def parse_pin(entry: str) -> Pin:
    file, _, name = entry.rpartition(":")
    if entry.startswith("op:"):
        return Pin("operator", name)
    if file.endswith(".py"):
        return Pin("line" if name.isdecimal() else "function", name, file)
    return Pin("module", entry)
