"""`autotune record`: save the reference's first update."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import Command
from autotune.core.comparison import DEFAULT_MEBIBYTES, MOST_MEBIBYTES


def record(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="The .npz file to write.")],
    command: Command,
    max_size: Annotated[
        int,
        typer.Option(metavar="MIB", min=1, max=MOST_MEBIBYTES, help="A model that needs more is recorded in part."),
    ] = DEFAULT_MEBIBYTES,
) -> None:
    """Save the first updates of the reference's script, for `autotune compare`, and then end the script."""
    from autotune import compare

    reference = compare.record(path, command, max_size)
    size = path.stat().st_size / (1 << 20)
    print(f"Wrote {path} ({size:.1f} MiB): {len(reference.calls)} calls and {len(reference.weights)} weights.")
    if extent := compare.extent(reference):
        print(extent)
    if not reference.groups:
        print("No optimizer's step was seen, so the update and the schedule will not be compared.")
    print("It holds your model's weights and a batch of your data: share it only where you would share those.")
    print(f"Next, on the port's machine: autotune compare {shlex.quote(str(path))} -- CMD")
