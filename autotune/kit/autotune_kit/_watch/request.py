"""What AUTOTUNE_ATTACH asks of this process."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from autotune_kit._apply.knobs import Knobs, RecipeError
from autotune_kit._settings import at_least, checked_knobs, one_of, parse_object, wants_probe

KNOBS = tuple(knob for knob in Knobs._fields if knob not in ("loss_scale_start", "loss_scale_window", "anchors"))
REPLAY_MODES = ("record", "replay")
MODES = ("train", "probe", *REPLAY_MODES)


@dataclass(frozen=True)
class AttachRequest:
    mode: str = "train"
    knobs: Knobs = field(default_factory=Knobs)
    updates: int | None = None  # after which the process is ended
    options: dict[str, Any] = field(default_factory=dict)  # the mode's own

    @property
    def probes(self) -> bool:
        return self.mode == "probe" or wants_probe()


def parse_request(text: str) -> AttachRequest:
    options = parse_object(text, "AUTOTUNE_ATTACH")
    mode, knobs, updates = options.pop("mode", "train"), options.pop("knobs", None) or {}, options.pop("updates", None)
    if not isinstance(knobs, dict):
        raise RecipeError('The knobs of AUTOTUNE_ATTACH must be a JSON object, such as {"loss_scale": 1024}')
    updates = None if updates is None else int(at_least(1, "updates", updates, whole=True))
    return AttachRequest(one_of("mode", mode, MODES), checked_knobs(knobs), updates, options)
