"""`autotune probe`: a few updates of the user's command, the lines that half precision breaks in them, and a fix."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Annotated
from uuid import uuid4

import typer

from autotune.cli.options import Command, Emulate, Json, start_emulating


def probe(
    command: Command,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="End the command after this many updates.")] = 4,
    fix: Annotated[bool, typer.Option(help="Look for a fix, which starts the command a few times more.")] = True,
    emulate: Emulate = None,
    as_json: Json = False,
) -> None:
    """Name the lines that half precision breaks, and the pins or the loss scale that cure them.

    Exits 1 with a fault, or if one could hide in what was not checked, and 3 if no training step could be probed.
    """
    from autotune.core.recipe import Recipe
    from autotune.report import probe as report
    from autotune.worker import probing

    start_emulating(emulate)
    folder = Path(tempfile.gettempdir(), f"autotune-kernels-{uuid4().hex[:8]}")  # It is made only for a wrong kernel.
    found = probing.probe_command(command, steps, Recipe({}), {"folder": str(folder)})
    if not as_json:
        print(report.findings_text(found), flush=True)
    if fix and found.has_fault:
        typer.echo("autotune: probing again, to find the smallest fix.", err=True)
        again = probing.prober(command, steps, Recipe({}), {"predicts": found.is_prediction}, quiet=True)
        found = probing.with_smallest_fix(found, again)
    print(report.as_json(found, emulate) if as_json else report.advice_text(found, command, fix, emulate))
    raise typer.Exit(1 if found.has_fault or found.unchecked else 0)
