"""Reads and checks the knobs. The trial's value counts first, then an exported one, and then the script's own."""

from __future__ import annotations

import json
import math
import os
import sys
from functools import lru_cache
from pathlib import Path
from typing import Any, Sequence

from autotune_kit._apply.knobs import DYNAMIC, Knobs, RecipeError


def get(name: str, default: Any = None) -> Any:
    """Returns the trial's value for a knob or for "seed". Outside a search it is the exported one, or `default`."""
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


def kit_knobs(arguments: dict[str, Any], levels: Sequence[str]) -> Knobs:
    """Returns the knobs among the arguments of `prepare`, each overridden by the recipe."""
    attach = sys.modules.get("autotune_kit._watch")  # An exported kit has no attach.
    if attach:
        attach.stand_down()
    knobs = checked_knobs({name: get(name, value) for name, value in arguments.items() if name in Knobs._fields})
    one_of("amp_level", knobs.amp_level, levels)
    if knobs.loss_scale is None and (knobs.amp_level, knobs.amp_dtype) == ("O2", "fp16"):
        return knobs._replace(loss_scale=DYNAMIC)  # MindSpore's Model and apex have the same default.
    return knobs


def checked_knobs(values: dict[str, Any]) -> Knobs:
    given = {one_of("A knob", name, Knobs._fields): value for name, value in values.items() if value is not None}
    for name, least in (("loss_scale_window", 1), ("warmup", 0), ("seed", 0)):
        if name in given:
            given[name] = int(at_least(least, name, given[name], whole=True))
    for name, least in (("loss_scale_start", 1), ("optimizer_scale", 1), ("lr_factor", 0)):
        if name in given:
            given[name] = at_least(least, name, given[name])
    if given.get("loss_scale", DYNAMIC) != DYNAMIC:
        given["loss_scale"] = at_least(1, 'loss_scale, unless "dynamic",', given["loss_scale"])
    one_of("amp_dtype", given.get("amp_dtype", "fp16"), ["fp16", "bf16"])
    one_of("drop_overflow", given.get("drop_overflow", True), [True, False])
    given.update((name, pin_names(given.get(name))) for name in ("fp32_ops", "cpu_ops", "switches"))
    for switch in given["switches"]:
        one_of("A switch", switch, ["no-hf32", "no-private-formats"])
    return Knobs(**given)


def ascend_options(**script: Any) -> dict[str, Any]:
    """Returns the options that the recipe or the script sets. The chip's defaults hold for the rest."""
    options = {name: get(name, value) for name, value in script.items()}
    return {name: value for name, value in options.items() if value is not None}


def wants_probe() -> bool:
    """Every rank probes or none does, since a forward pass may hold collective operations."""
    return os.environ.get("AUTOTUNE_PROBE") == "1"


def pin_names(value: Any) -> tuple[str, ...]:
    names = value.split(",") if isinstance(value, str) else value or ()
    if not isinstance(names, (list, tuple)):
        names = [names]
    texts = (name.__name__ if isinstance(name, type) else str(name).strip() for name in names)
    return tuple(text for text in texts if text)


def one_of(knob: str, value: Any, choices: Sequence[Any]) -> Any:
    if value not in choices:
        raise RecipeError(f"{knob} must be one of {', '.join(map(str, choices))}, not {value!r}")
    return value


def at_least(least: int, knob: str, value: Any, whole: bool = False) -> float:
    try:
        amount = float(value)
    except (TypeError, ValueError):
        amount = math.nan
    if not least <= amount < math.inf or (whole and not amount.is_integer()):
        raise RecipeError(f"{knob} must be a {'whole ' if whole else ''}number of at least {least}, not {value!r}")
    return amount
