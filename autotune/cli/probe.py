"""`autotune probe`: a few updates of the user's command, and the modules that half precision breaks in them."""

from __future__ import annotations

from typing import Annotated

import typer

from autotune.cli.options import Command, Json


def probe(
    command: Command,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="End the command after this many updates.")] = 4,
    as_json: Json = False,
) -> None:
    """Name the modules that half precision breaks, and the loss scale that is needed.

    Exits 1 with a suspect, a needed scale or a loss that is not finite, and 3 if no training step could be probed.
    """
    from autotune import worker
    from autotune.report import probe

    run = worker.run_attached(command, {"mode": "probe", "updates": steps}, may_fail_later=True)
    findings = probe.findings_of(run.records, run.report, run.failure)
    print(probe.as_json(findings) if as_json else probe.as_text(findings, run.report, command))
    raise typer.Exit(0 if findings.is_clear else 1)
