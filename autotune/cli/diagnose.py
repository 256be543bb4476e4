"""`autotune diagnose`: say what went wrong in logs that already exist."""

from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import Json
from autotune.core.errors import BadInputError


def diagnose(
    logs: Annotated[
        list[str],
        typer.Argument(metavar="LOG...", help="Logs, CSV, trainer_state.json or TensorBoard; - is standard input."),
    ],
    reference: Annotated[
        list[Path] | None, typer.Option(metavar="LOG", help="A good run to compare with; may be given again.")
    ] = None,
    target: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A target file, for its patterns, reference and tolerance.")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Watch a running job's log until it should stop.")] = False,
    as_json: Json = False,
) -> None:
    """Say what went wrong in existing logs. Exits 1 if any run should be stopped."""
    from autotune.diagnosis.command import diagnose_logs, follow_log
    from autotune.diagnosis.context import load_context

    if follow and len(logs) > 1:
        raise BadInputError("--follow takes one log. Name the one that prints the loss.")
    context = load_context(reference or [], target)
    raise typer.Exit(
        follow_log(logs[0], context, as_json=as_json) if follow else diagnose_logs(logs, context, as_json=as_json)
    )
