"""What AUTOTUNE_ATTACH asks of this process."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from autotune_kit._recipe import RecipeError, parse_object
from autotune_kit._settings import (
    DYNAMIC,
    DYNAMIC_START,
    SCALE_WINDOW,
    Scaling,
    at_least,
    one_of,
    pin_names,
    wants_probe,
    warmup_ramp,
)

KNOBS = ("amp_level", "fp32_ops", "loss_scale", "lr_factor", "warmup", "seed")
REPLAY_MODES = ("record", "replay")
MODES = ("train", "probe", *REPLAY_MODES)


@dataclass(frozen=True)
class Knobs:
    """Each default leaves the script as it is."""

    amp_level: str | None = None
    fp32_ops: tuple[str, ...] = ()
    loss_scale: float | str | None = None
    lr_factor: float = 1.0
    warmup: int = 0
    seed: int = 0  # a shift of the script's own seeds

    def lr_multiplier(self, update: int) -> float:
        return self.lr_factor * warmup_ramp(update, self.warmup)


def scaling_of(loss_scale: float | str, dynamic_start: float = DYNAMIC_START) -> Scaling:
    if loss_scale == DYNAMIC:
        return Scaling(dynamic_start, SCALE_WINDOW, drops=True)
    return Scaling(float(loss_scale), None, drops=float(loss_scale) > 1)


@dataclass(frozen=True)
class Request:
    mode: str = "train"
    knobs: Knobs = Knobs()
    updates: int | None = None  # after which the process is ended
    options: dict[str, Any] = field(default_factory=dict)  # the mode's own

    @property
    def probes(self) -> bool:
        return self.mode == "probe" or wants_probe()


def parse_request(text: str) -> Request:
    options = parse_object(text, "AUTOTUNE_ATTACH")
    mode, knobs, updates = options.pop("mode", "train"), options.pop("knobs", None), options.pop("updates", None)
    updates = None if updates is None else int(at_least(1, "updates", updates, whole=True))
    return Request(one_of("mode", mode, MODES), _knobs(knobs or {}), updates, options)


def _knobs(asked: Any) -> Knobs:
    if not isinstance(asked, dict):
        raise RecipeError('The knobs of AUTOTUNE_ATTACH must be a JSON object, such as {"loss_scale": 1024}')
    given = {one_of("A knob", name, KNOBS): value for name, value in asked.items() if value is not None}
    scale = given.get("loss_scale")
    return Knobs(
        amp_level=given.get("amp_level"),
        fp32_ops=pin_names(given.get("fp32_ops")),
        loss_scale=scale if scale in (None, DYNAMIC) else at_least(1, 'loss_scale, unless "dynamic",', scale),
        lr_factor=at_least(0, "lr_factor", given.get("lr_factor", 1)),
        warmup=int(at_least(0, "warmup", given.get("warmup", 0), whole=True)),
        seed=int(at_least(0, "seed", given.get("seed", 0), whole=True)),
    )
