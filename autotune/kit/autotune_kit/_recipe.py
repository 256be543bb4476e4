"""Where a knob's value comes from: the trial or else an exported recipe, then the script."""

from __future__ import annotations

import json
import os
import sys
from functools import lru_cache
from pathlib import Path
from typing import Any

EXPORTED = Path(__file__).with_name("recipe.json")


class RecipeError(ValueError):
    """A recipe that cannot be applied as it is written."""


def get(name: str, default: Any = None) -> Any:
    """The trial's value for a knob or for "seed"; outside a search, the exported value or else `default`."""
    for recipe in (_trial(os.environ.get("AUTOTUNE_RECIPE") or "{}"), _exported()):
        value = recipe.get(name)
        if value is not None:
            return _like(default, value)
    return default


@lru_cache(maxsize=1)
def _trial(text: str) -> dict[str, Any]:
    return _parse(text, "AUTOTUNE_RECIPE")


@lru_cache(maxsize=1)
def _exported() -> dict[str, Any]:
    if not EXPORTED.exists():
        return {}
    if "AUTOTUNE_TRIAL" in os.environ:
        # A trial that passed thanks to an earlier export would confirm a recipe that lacks the fix.
        print(f"autotune_kit: a trial ignores {EXPORTED}. Put its values in trial.start to keep them.", file=sys.stderr)
        return {}
    return _parse(EXPORTED.read_bytes(), str(EXPORTED))


def _parse(text: str | bytes, source: str) -> dict[str, Any]:
    try:
        recipe = json.loads(text)
    except ValueError as error:
        raise RecipeError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(recipe, dict):
        raise RecipeError(f'{source} must hold a JSON object, such as {{"lr": 0.001}}')
    return recipe


def _like(default: Any, value: Any) -> Any:
    """MindSpore refuses 1 where it wants 1.0, and `range` refuses 20.0."""
    if type(default) is float and type(value) is int:
        return float(value)
    if type(default) is int and type(value) is float and value.is_integer():
        return int(value)
    return list(value) if isinstance(value, list) else value
