"""Which modules the entries of `fp32_ops` stand for."""

from __future__ import annotations

from typing import Container, Mapping, Sequence

from autotune_kit._apply.entries import matches_module, nearest_names
from autotune_kit._apply.knobs import PinError


def resolve(pins: Sequence[str], modules: Mapping[str, object]) -> list[str]:
    """The outermost paths that match by path, by pattern or by class. The whole network's path is empty."""
    matched = set()
    for pin in pins:
        paths = [path for path, module in modules.items() if matches_module(pin, path, module)]
        if not paths:
            near = nearest_names(pin, [*modules, *(type(module).__name__ for module in modules.values())])
            raise PinError(f"fp32_ops: {pin!r} matches no module. The nearest paths and classes are: {near}")
        matched.update(paths)
    return [path for path in modules if path in matched and matched.isdisjoint(ancestors(path))]


def ancestors(path: str) -> list[str]:
    """Nearest first, down to the empty path."""
    parts = path.split(".") if path else []
    return [".".join(parts[:length]) for length in reversed(range(len(parts)))]


def is_within(path: str, others: Container[str]) -> bool:
    return any(outer in others for outer in [path, *ancestors(path)])
