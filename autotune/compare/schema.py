"""The types in which a trainer describes its first update, and their checked reading."""

from __future__ import annotations

import sys
from importlib.util import module_from_spec, spec_from_file_location
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from autotune.core.layout import KIT

if TYPE_CHECKING:
    from autotune_kit._compare import model
else:  # by its path, as the `autotune_kit` beside the user's script may be an older copy
    _spec = spec_from_file_location(f"{__name__}.model", KIT / "autotune_kit" / "_compare" / "model.py")
    model = sys.modules[_spec.name] = module_from_spec(_spec)
    _spec.loader.exec_module(model)

FORMAT, HEADER, FACTORS = model.FORMAT, model.HEADER, model.FACTORS

Setting = bool | int | float | str | list[int]
Call = model.Call
Difference = model.Difference
Group = model.Group
Replay = model.Replay
Side = model.Side
Summary = model.Summary
Value = model.Value
Weight = model.Weight


def parse_side(text: bytes) -> Side:
    return TypeAdapter(Side).validate_json(text, strict=True, extra="forbid")


def parse_replay(text: bytes) -> list[Replay]:
    return TypeAdapter(list[Replay]).validate_json(text)
