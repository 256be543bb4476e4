"""Where a knob's value comes from: the trial or else an exported recipe, then the script."""

from __future__ import annotations

import json
import os
import sys
from functools import lru_cache
from pathlib import Path
from typing import Any

from autotune_kit._apply.knobs import RecipeError as RecipeError


def get(name: str, default: Any = None) -> Any:
    """The trial's value for a knob or for "seed"; outside a search, the exported value or else `default`."""
    for recipe in (_trial(os.environ.get("AUTOTUNE_RECIPE") or "{}"), _exported()):
        value = recipe.get(name)
        if value is not None:
            return _like(default, value)
    return default


@lru_cache(maxsize=1)
def _trial(text: str) -> dict[str, Any]:
    return parse_object(text, "AUTOTUNE_RECIPE")


@lru_cache(maxsize=1)
def _exported() -> dict[str, Any]:
    """Under attach our own copy of the kit is running, and the recipe is in the script's."""
    folders = (Path(__file__).parent, *(Path(entry, "autotune_kit") for entry in sys.path))
    path = next(filter(os.path.exists, (folder / "recipe.json" for folder in folders)), None)
    if path and "AUTOTUNE_TRIAL" in os.environ:
        # A trial that passed thanks to an earlier export would confirm a recipe that lacks the fix.
        print(f"autotune_kit: a trial ignores {path}. Put its values in trial.start to keep them.", file=sys.stderr)
        return {}
    return parse_object(path.read_bytes(), str(path)) if path else {}


def parse_object(text: str | bytes, source: str) -> dict[str, Any]:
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
