"""The entries of `fp32_ops`: `blocks.*.norm` or `Softmax`, `train.py:24`, `train.py:ssim` and `op:softmax`."""

from __future__ import annotations

from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Iterable, Sequence


def operator_pins(pins: Sequence[str]) -> list[str]:
    return [pin for pin in pins if pin.startswith("op:")]


def source_pins(pins: Sequence[str]) -> list[str]:
    """Returns the pins of lines and functions."""
    return [pin for pin in pins if pin.rpartition(":")[0].endswith(".py")]


def module_pins(pins: Sequence[str]) -> list[str]:
    return [pin for pin in pins if pin not in (*operator_pins(pins), *source_pins(pins))]


def matches_module(pin: str, path: str, module: object) -> bool:
    """A pin matches by path, by pattern or by class. The whole network's path is empty."""
    is_class = any(kind.__name__ == pin for kind in type(module).__mro__)
    return is_class or path == pin or (path != "" and fnmatchcase(path, pin))


def nearest_names(name: str, names: Iterable[str]) -> str:
    known = sorted(filter(None, set(names)))
    ending = [each for each in known if f".{each}".lower().endswith(f".{name}".lower())]
    return ", ".join(list(dict.fromkeys(ending + get_close_matches(name, known, n=5, cutoff=0)))[:5])
