"""Which modules the entries of `fp32_ops` stand for."""

from __future__ import annotations

from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Container, Mapping, Sequence

from autotune_kit._recipe import PinError


def resolve(pins: Sequence[str], modules: Mapping[str, object]) -> list[str]:
    """The outermost paths that match by path, by pattern or by class. The whole network's path is empty."""
    matched = set()
    for pin in pins:
        paths = [path for path, module in modules.items() if matches(pin, path, module)]
        if not paths:
            raise PinError(f"fp32_ops: {pin!r} matches no module. {_nearest(pin, modules)}")
        matched.update(paths)
    return [path for path in modules if path in matched and matched.isdisjoint(ancestors(path))]


def matches(pin: str, path: str, module: object) -> bool:
    is_class = any(kind.__name__ == pin for kind in type(module).__mro__)
    return is_class or path == pin or (path != "" and fnmatchcase(path, pin))


def ancestors(path: str) -> list[str]:
    """Nearest first, down to the empty path."""
    parts = path.split(".") if path else []
    return [".".join(parts[:length]) for length in reversed(range(len(parts)))]


def is_within(path: str, others: Container[str]) -> bool:
    return any(outer in others for outer in [path, *ancestors(path)])


def _nearest(pin: str, modules: Mapping[str, object]) -> str:
    names = sorted({name for path, module in modules.items() for name in (path, type(module).__name__) if name})
    ending = [name for name in names if f".{name}".lower().endswith(f".{pin}".lower())]
    nearest = list(dict.fromkeys(ending + get_close_matches(pin, names, n=5, cutoff=0)))[:5]
    return f"The nearest paths and classes are: {', '.join(nearest)}"
