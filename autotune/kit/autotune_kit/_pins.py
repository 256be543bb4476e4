"""Which modules the entries of `fp32_ops` stand for."""

from __future__ import annotations

from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Mapping, Sequence

from autotune_kit._recipe import RecipeError


def resolve(pins: Sequence[str], modules: Mapping[str, object]) -> list[str]:
    """The outermost paths that match by path, by pattern or by class. The whole network's path is empty."""
    classes = {path: [kind.__name__ for kind in type(module).__mro__] for path, module in modules.items()}
    matched = set()
    for pin in pins:
        paths = [path for path in modules if path == pin or pin in classes[path] or (path and fnmatchcase(path, pin))]
        if not paths:
            raise RecipeError(f"fp32_ops: {pin!r} matches no module. {_nearest(pin, classes)}")
        matched.update(paths)
    return [path for path in modules if path in matched and matched.isdisjoint(ancestors(path))]


def ancestors(path: str) -> list[str]:
    """Nearest first, down to the empty path."""
    parts = path.split(".") if path else []
    return [".".join(parts[:length]) for length in reversed(range(len(parts)))]


def is_within(path: str, others: Sequence[str]) -> bool:
    return any(outer in others for outer in [path, *ancestors(path)])


def _nearest(pin: str, classes: Mapping[str, list[str]]) -> str:
    names = sorted({name for path, kinds in classes.items() for name in (path, kinds[0]) if name})
    ending = [name for name in names if name.lower().split(".")[-1] == pin.lower()]
    nearest = list(dict.fromkeys(ending + get_close_matches(pin, names, n=5, cutoff=0)))[:5]
    return f"The nearest paths and classes are: {', '.join(nearest)}"
