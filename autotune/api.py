"""`autotune run` for Python programs."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from os import PathLike
from pathlib import Path

from autotune.driver.options import EngineName, Options
from autotune.driver.run import run_study
from autotune.report.live import Silent, live_view
from autotune.report.result import Result, read_result
from autotune.target import load_target


def run(
    target: str | PathLike[str],
    *,
    out: str | PathLike[str] | None = None,
    parallel: int | None = None,
    seed: int | None = None,
    engine: EngineName = "ray",
    address: str | None = None,
    resources: Mapping[str, float] | None = None,
    storage: str | None = None,
    progress: bool = False,
) -> Result:
    """Search, confirm and export, or resume doing so. The arguments are the command's options.

    Any verdict is returned. A mistaken file raises `BadInputError`, and a broken machine or command
    `BrokenSetupError`. With `progress`, trials are shown on standard error.
    """
    options = Options(None if out is None else Path(out), parallel, seed, engine, address, resources, storage)
    with live_view(stderr=True) if progress else nullcontext(Silent()) as view:
        return read_result(run_study(load_target(Path(target)), options, view).folder)
