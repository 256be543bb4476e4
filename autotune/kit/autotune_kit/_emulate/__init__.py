"""Runs a script in an Ascend chip's documented arithmetic, on the CPU or GPU that it uses anyway.

`site/sitecustomize.py` calls `start` in every Python of the command, before attach. No framework is imported here.
"""

from __future__ import annotations

import os
import sys
from functools import partial
from importlib import import_module

from autotune_kit._apply.imports import on_import
from autotune_kit._apply.patcher import Patcher

FIRST_GENERATION, SECOND_GENERATION = "ascend910a", "ascend910b"

_patcher = Patcher()


def start() -> None:
    chip = os.environ["AUTOTUNE_EMULATE"]
    if chip not in (FIRST_GENERATION, SECOND_GENERATION):
        message = f"AUTOTUNE_EMULATE is {chip!r}, but must be {FIRST_GENERATION} or {SECOND_GENERATION}"
        print(f"autotune: {message}", file=sys.stderr, flush=True)
        os._exit(2)  # Python would go on after an exception, and train in the machine's own arithmetic.
    if _patcher.is_first("emulation"):  # Another copy of our sitecustomize may be further down the path.
        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Compiled code would hide its operators.
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # A GPU would round the operands of a product a second time.
        for framework in ("torch", "mindspore"):
            on_import(_patcher, framework, partial(_install, framework, chip))


def _install(framework: str, chip: str, _: object) -> None:
    import_module(f"{__name__}.{framework}").install(_patcher, chip)
