"""What a trial asks for: its knobs, checked and with their defaults filled in, and the steps to probe."""

from __future__ import annotations

import math
import os
import sys
from dataclasses import dataclass
from typing import Any, Sequence

from autotune_kit._recipe import RecipeError, get

DYNAMIC = "dynamic"
DYNAMIC_START = 2.0**16  # as in GradScaler
SCALE_WINDOW = 2000  # as both frameworks have it
FIRST_STEPS = 4  # that are always probed


@dataclass(frozen=True)
class Half:
    """The range and precision of a 16-bit format."""

    name: str
    largest: float
    smallest: float  # above 0
    epsilon: float


HALVES = {"fp16": Half("fp16", 65504.0, 2.0**-24, 2.0**-10), "bf16": Half("bf16", 3.39e38, 2.0**-133, 2.0**-7)}


@dataclass(frozen=True)
class Scaling:
    start: float
    window: int | None  # clean steps after which a dynamic scale doubles; None for a fixed scale
    drops: bool  # whether a step that overflows is skipped


@dataclass(frozen=True)
class Settings:
    level: str
    half: Half
    pins: tuple[str, ...]
    scaling: Scaling
    warmup: int


def settings(script: dict[str, Any], levels: Sequence[str], dynamic_start: float) -> Settings:
    """`script` holds the script's own value for each knob, which the recipe overrides."""
    attach = sys.modules.get("autotune_kit._watch")  # an exported kit has none
    if attach:
        attach.stand_down()
    knobs = {name: get(name, value) for name, value in script.items()}
    level = one_of("amp_level", knobs["amp_level"], levels)
    half = HALVES[one_of("amp_dtype", knobs["amp_dtype"], list(HALVES))]
    if knobs["loss_scale"] is None:
        knobs["loss_scale"] = DYNAMIC if (level, half.name) == ("O2", "fp16") else 1  # as MindSpore's Model and apex
    warmup = int(at_least(0, "warmup", knobs["warmup"] or 0, whole=True))
    return Settings(level, half, pin_names(knobs["fp32_ops"]), _scaling(knobs, dynamic_start), warmup)


def ascend_options(**script: Any) -> dict[str, Any]:
    """Those that the recipe or the script sets; the chip's defaults hold for the rest."""
    options = {name: get(name, value) for name, value in script.items()}
    return {name: value for name, value in options.items() if value is not None}


def wants_probe() -> bool:
    """On every rank alike, since a forward pass may hold collective operations."""
    return os.environ.get("AUTOTUNE_PROBE") == "1"


def is_probed_step(step: int) -> bool:
    """The first steps, then each power of two: some faults appear only as the weights grow."""
    return step <= FIRST_STEPS or step & (step - 1) == 0


def warmup_ramp(update: int, warmup: int) -> float:
    """The share of the learning rate that an update gets, counting from 1."""
    return update / warmup if update < warmup else 1.0


def _scaling(knobs: dict[str, Any], dynamic_start: float) -> Scaling:
    if knobs["loss_scale"] == DYNAMIC:
        start, window = knobs["loss_scale_start"], knobs["loss_scale_window"]
        return Scaling(
            start=at_least(1, "loss_scale_start", dynamic_start if start is None else start),
            window=int(at_least(1, "loss_scale_window", SCALE_WINDOW if window is None else window, whole=True)),
            drops=True,
        )
    scale = at_least(1, 'loss_scale, unless "dynamic",', knobs["loss_scale"])
    drops = knobs["drop_overflow"]
    return Scaling(scale, None, scale > 1 if drops is None else bool(one_of("drop_overflow", drops, [True, False])))


def pin_names(value: Any) -> tuple[str, ...]:
    names = value.split(",") if isinstance(value, str) else value or ()
    if not isinstance(names, (list, tuple)):
        names = [names]
    texts = (name.__name__ if isinstance(name, type) else str(name).strip() for name in names)
    return tuple(text for text in texts if text)


def one_of(knob: str, value: Any, choices: Sequence[Any]) -> Any:
    if value not in choices:
        raise RecipeError(f"{knob} must be one of {', '.join(map(str, choices))}, not {value!r}")
    return value


def at_least(least: int, knob: str, value: Any, whole: bool = False) -> float:
    try:
        amount = float(value)
    except (TypeError, ValueError):
        amount = math.nan
    if not least <= amount < math.inf or (whole and not amount.is_integer()):
        raise RecipeError(f"{knob} must be a {'whole ' if whole else ''}number of at least {least}, not {value!r}")
    return amount
