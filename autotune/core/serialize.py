"""Values to JSON and back."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import ConfigDict, TypeAdapter

T = TypeVar("T")


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    # A dataclass takes no config of its own, but inherits that of the tuple around it.
    return TypeAdapter(tuple[kind], config=ConfigDict(ser_json_inf_nan="strings"))


def to_json(value: object, exclude: Any = None) -> str:
    """Strict JSON: NaN and the infinities become strings."""
    kind: Any = type(value)
    return _adapter(kind).dump_json((value,), exclude=exclude and {0: exclude}).decode()[1:-1]


def from_json(kind: type[T], text: str) -> T:
    """Raises ValueError for text that is not a `kind`."""
    return cast(T, _adapter(cast(Any, kind)).validate_json(f"[{text}]")[0])


def from_json_file(kind: type[T], path: Path) -> T | None:
    """None if the file is missing or damaged."""
    try:
        return from_json(kind, path.read_text(encoding="utf-8"))
    except (FileNotFoundError, ValueError):
        return None
