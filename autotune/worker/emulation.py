"""Asks a trainer to compute in an Ascend chip's arithmetic, and checks that it did."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from autotune.core.spec import EMULATE


def request(chip: str | None) -> None:
    """Every command that this process starts from now on is emulated, or none is."""
    os.environ.pop(EMULATE, None)
    os.environ.update({EMULATE: chip} if chip else {})


def why_not_emulated(env: Mapping[str, str], events: Path) -> str | None:
    """For a command that has trained. Its result would otherwise be taken for the chip's."""
    if EMULATE not in env:
        return None
    with suppress(OSError), events.open("rb") as lines:
        if any(line.startswith(b'{"emulated"') for line in lines):
            return None
    return (
        f"{env[EMULATE]} was not emulated in any training step. The emulator needs a Python process that keeps "
        "PYTHONPATH, and a backward pass in PyTorch or MindSpore"
    )
