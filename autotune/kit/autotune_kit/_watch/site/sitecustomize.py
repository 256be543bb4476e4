"""Python imports this at start-up when its folder is on PYTHONPATH. It attaches, and runs the user's own file too."""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

HERE = Path(__file__).resolve().parent


def _start(name: str) -> None:
    kit = str(HERE.parents[2])
    sys.path.insert(0, kit)
    try:
        part = importlib.import_module(f"autotune_kit.{name}")
    finally:
        sys.path.remove(kit)
    part.start()


def _run_the_next() -> None:
    # Another copy of the kit would run this file again.
    others = [entry for entry in sys.path if Path(entry).resolve().parts[-3:] != HERE.parts[-3:]]
    spec = PathFinder.find_spec(__name__, others)
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


try:
    if os.environ.get("AUTOTUNE_EMULATE"):  # It comes first, so that its patches lie under attach's.
        _start("_emulate")
    if os.environ.get("AUTOTUNE_ATTACH"):
        _start("_watch")
finally:
    _run_the_next()
