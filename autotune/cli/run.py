"""`autotune run`."""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import Address, Engine, Json, Resources, Storage, parse_resources

_INTERRUPTED = 130


def run(
    target: Annotated[Path, typer.Argument(metavar="TARGET", help="The target file.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder.  [default: runs/NAME]")] = None,
    parallel: Annotated[
        int | None, typer.Option(metavar="N", help="Trials at once, at most.  [default: as many as fit]")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="The search's seed. Fresh seeds follow it.  [default: 0]")
    ] = None,
    engine: Engine = "ray",
    address: Address = None,
    resources: Resources = None,
    storage: Storage = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and its least cost; run nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Search, confirm and export. Run it again to resume.

    Exits 0 if recovered, 1 if inconclusive or not recovered, 2 on bad input, 3 if the machines or the command are
    broken, and 130 if interrupted.
    """
    from autotune.driver.options import Options
    from autotune.target import load_target

    options = Options(out, parallel, seed, engine, address, parse_resources(resources), storage)
    loaded = load_target(target)  # before the slow imports, so that a mistake is reported at once

    from autotune.driver.run import outline_study, run_study
    from autotune.report.live import live_view
    from autotune.report.terminal import print_verdict

    if dry_run:
        outline = outline_study(loaded, options)
        lines = [*outline["plan"], *(f"warning: {warning}" for warning in outline["warnings"])]
        print(json.dumps(outline, indent=2, ensure_ascii=False) if as_json else "\n".join(lines))
        return
    os.environ.pop("AUTOTUNE_STORAGE", None)  # trainers have no business with its password
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    try:
        with live_view(stderr=as_json) as view:
            snapshot = run_study(loaded, options, view)
    except KeyboardInterrupt:
        print("autotune: interrupted. Run the same command to resume.", file=sys.stderr)
        raise typer.Exit(_INTERRUPTED) from None
    if as_json:
        print(options.folder(loaded).result.read_text(encoding="utf-8"), end="")
    else:
        print()
        print_verdict(snapshot)
    raise typer.Exit(0 if snapshot.verdict and snapshot.verdict.kind == "recovered" else 1)
