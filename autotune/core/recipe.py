"""A recipe: one value for each knob."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

Scalar = bool | int | float | str | None
Value = Scalar | tuple[Scalar, ...]

AMP_LEVEL = "amp_level"
FP32_OPS = "fp32_ops"
CPU_OPS = "cpu_ops"
SWITCHES = "switches"  # each entry turns off a fused kernel or another optimisation
OVERFLOW_MODE = "overflow_mode"
LOSS_SCALE = "loss_scale"
LOSS_SCALE_START = "loss_scale_start"
LOSS_SCALE_WINDOW = "loss_scale_window"
DROP_OVERFLOW = "drop_overflow"
LR = "lr"
LR_FACTOR = "lr_factor"  # multiplies whatever the schedule gives
WARMUP = "warmup"
SEED = "seed"  # bound like a knob, but never part of a recipe
DYNAMIC = "dynamic"
FULL_PRECISION = ("O0", "fp32", "float32")


class Recipe(Mapping[str, Value]):
    """Frozen and hashable. `None` means that the knob is not set, so the trainer's own default holds."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values: dict[str, Value] = {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
        self._hash = hash(frozenset(self._values.items()))

    def __getitem__(self, knob: str) -> Value:
        return self._values[knob]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self._values == other._values if isinstance(other, Recipe) else NotImplemented

    def __repr__(self) -> str:
        return f"Recipe({self._values!r})"

    def __reduce__(self) -> tuple[type[Recipe], tuple[dict[str, Value]]]:
        return Recipe, (self._values,)  # a string's hash differs between processes

    def __or__(self, changes: Mapping[str, Any]) -> Recipe:
        return Recipe({**self._values, **changes})

    def changes_from(self, start: Recipe) -> dict[str, Value]:
        return {knob: value for knob, value in self._values.items() if value != start.get(knob)}

    def number(self, knob: str) -> float:
        """The knob's value, or 0 if that is no number."""
        return number(self.get(knob)) or 0.0

    def to_json(self) -> dict[str, Any]:
        return {knob: list(value) if isinstance(value, tuple) else value for knob, value in self._values.items()}

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        to_json = core_schema.plain_serializer_function_ser_schema(cls.to_json)
        return core_schema.no_info_plain_validator_function(cls, serialization=to_json)


def number(value: object) -> float | None:
    """None for anything else, true and false included."""
    return float(value) if isinstance(value, int | float) and not isinstance(value, bool) else None


def show_value(value: Value) -> str:
    """A value as it is written for people."""
    if isinstance(value, tuple):
        return f"[{', '.join(map(show_value, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.12g}"
    return "unset" if value is None else str(value)


def show_changes(recipe: Recipe, start: Recipe) -> str:
    changes = recipe.changes_from(start)
    return ", ".join(f"{knob}={show_value(value)}" for knob, value in changes.items()) or "your config"
