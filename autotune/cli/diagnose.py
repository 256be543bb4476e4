"""`autotune diagnose`: say what went wrong in logs that already exist."""

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli.options import Json
from autotune.core.errors import BadInputError

if TYPE_CHECKING:
    from autotune.diagnosis.context import Context
    from autotune.diagnosis.result import DiagnosedLog, Diagnosis

_STOP, _INTERRUPTED = 1, 130
_PROBE = "Next, find where the arithmetic goes wrong: autotune probe -- YOUR COMMAND"
_COMPARE = (
    "Next, find where the two differ: autotune record ref.npz -- THEIR COMMAND, then autotune compare ref.npz -- YOURS"
)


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
    from autotune.diagnosis.context import load_context

    if follow and len(logs) > 1:
        raise BadInputError("--follow takes one log. Name the one that prints the loss.")
    context = load_context(reference or [], target)
    raise typer.Exit(_follow(logs[0], context, as_json) if follow else _read_all(logs, context, as_json))


def _read_all(logs: list[str], context: "Context", as_json: bool) -> int:
    from autotune.diagnosis.inputs import read_log
    from autotune.diagnosis.result import Diagnosis
    from autotune.diagnosis.spread import RunResult, Spread, spread_of
    from autotune.diagnosis.text import mismatches, spread_text

    status, next_step = 0, ""
    runs: list[RunResult] = []
    spread: Spread | None = None
    for log in logs:
        try:
            result = read_log(log, context, keep_values=as_json)
        except BadInputError as error:
            status = error.exit_code
            _warn(str(error))
            if as_json:
                _print_json(Diagnosis(log, error=str(error)))
            continue
        runs += result.runs
        so_far = spread_of(runs, context.reference) if result.runs else None
        spread = so_far or spread
        result = dataclasses.replace(result, diagnosis=dataclasses.replace(result.diagnosis, spread=so_far))
        status = max(status, _show(result, context, as_json))
        if any(mismatches(result.diagnosis.comparison)) and next_step != _PROBE:
            next_step = _COMPARE
        next_step = _PROBE if result.diagnosis.advice else next_step
    if spread and not as_json:
        typer.echo(spread_text(spread))
    if next_step and not as_json:
        typer.echo(next_step)
    return status


def _follow(log: str, context: "Context", as_json: bool) -> int:
    from autotune.diagnosis.inputs import Follower

    follower = Follower(log, context, _warn, keep_values=as_json)
    if sys.stderr.isatty():
        _warn(f"watching {log}. Ctrl-C ends the watch, not the job.")
    status = _show(follower.result(), context, as_json)
    return _INTERRUPTED if follower.was_interrupted else status


def _show(result: "DiagnosedLog", context: "Context", as_json: bool) -> int:
    from autotune.diagnosis.text import body, headline

    if as_json:
        _print_json(result.diagnosis)
    else:
        typer.secho(headline(result, context), bold=True, fg="red" if result.should_stop else None)
        typer.echo(body(result, context) + "\n")
    return _STOP if result.should_stop else 0


def _print_json(diagnosis: "Diagnosis") -> None:
    from autotune.diagnosis.result import json_pieces

    sys.stdout.writelines(json_pieces(diagnosis))
    print(flush=True)


def _warn(message: str) -> None:
    from autotune.diagnosis.text import printable

    typer.echo(f"autotune: {printable(message)}", err=True)
