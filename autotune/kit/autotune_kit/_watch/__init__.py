"""Applies a recipe inside a script that nobody edited, through its framework's hooks.

`site/sitecustomize.py` calls `start` in every Python of the command. No framework is imported here, and the hooks do
nothing until a training step, so launchers and data-loader workers need no special case.
"""

from __future__ import annotations

import os
import random
import sys
from functools import partial
from importlib import import_module
from typing import Any

from autotune_kit import _events
from autotune_kit._apply.knobs import RecipeError
from autotune_kit._frameworks import FRAMEWORKS
from autotune_kit._watch.request import REPLAY_MODES, parse_request
from autotune_kit._watch.run import AttachedProcess, announce_error

_run: AttachedProcess | None = None


def start() -> None:
    global _run
    if _run:  # Another copy of our sitecustomize is further down the path.
        return
    _announce(None)
    try:
        _run = run = AttachedProcess(parse_request(os.environ["AUTOTUNE_ATTACH"]))
    except RecipeError as error:
        announce_error(error)
        print(f"autotune: {error}", file=sys.stderr, flush=True)
        os._exit(2)  # Python would go on after an exception, and train without the recipe.
    for name in FRAMEWORKS:
        run.on_import(name, partial(_install, run))
    with run.guard():
        if run.request.mode in REPLAY_MODES:
            import_module("autotune_kit._compare").install(run)
        else:
            run.shift_seed(random, "seed")
            run.on_import("numpy.random", lambda module: run.shift_seed(module, "seed"))


def stand_down() -> None:
    """Detaches, because the script has called `prepare`, which applies the recipe and reports by itself."""
    if _run and _run.active and _run.request.mode not in REPLAY_MODES:
        _run.stand_down("the script calls autotune_kit's prepare, so its target needs `stack: kit`")


def _install(run: AttachedProcess, framework: Any) -> None:
    _announce(framework.__name__)
    if run.request.mode not in REPLAY_MODES:
        import_module(f"{__name__}.{framework.__name__}").install(run)


def _announce(framework: str | None) -> None:
    _events.announce({"attached": {"pid": os.getpid(), "framework": framework}})
