"""`autotune compare`: replay the reference's first update on the port."""

from __future__ import annotations

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import Command, Emulate, Json, start_emulating


def compare(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="What `autotune record` wrote.")],
    command: Command,
    emulate: Emulate = None,
    as_json: Json = False,
) -> None:
    """Replay the reference's first updates on the port, and name each difference. Exits 1 for any, or for a gap."""
    import autotune.compare

    start_emulating(emulate)
    found = autotune.compare.compare(path, command)
    if as_json:
        print(json.dumps(asdict(found) | {"emulated": emulate}))
    else:
        print("\n".join(found.lines()))
        words = [*(["--emulate", emulate] if emulate else []), "--", *command]
        if found.findings:
            print(f"Fix the first, and run again: autotune compare {shlex.join([str(path), *words])}")
        else:
            print(f"Next, see what half precision does to it: autotune probe {shlex.join(words)}")
    if not found.is_clear:
        raise typer.Exit(1)
