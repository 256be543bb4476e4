"""The code that applies a recipe. A trial, `autotune exec`, the kit and an exported file all run these same files.

`autotune export` joins the definitions that a recipe needs into one file, so three rules hold for each file here:

- It imports only the standard library, its framework and other files of this package.
- It imports those files at the top, as `from autotune_kit._apply.FILE import NAME`, and never renames.
- Its top-level names, private ones too, are in no other file that it can be joined with.

Each framework's package has a table `FILES`, which gives the knobs that each function `apply_NAME(patcher, knobs)`
applies. Its key is `FILE.NAME`, or `NAME` if the file has that name too. They are called in the table's order.
"""

from __future__ import annotations

from importlib import import_module

from autotune_kit._apply.knobs import Knobs
from autotune_kit._apply.patcher import Patcher


def apply_knobs(framework: str, patcher: Patcher, knobs: Knobs) -> None:
    for file, function in knobs.functions_among(import_module(f"{__name__}.{framework}").FILES):
        getattr(import_module(f"{__name__}.{framework}.{file}"), function)(patcher, knobs)
