"""`autotune diagnose`: say what went wrong in logs that already exist."""

import dataclasses
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli.options import Json
from autotune.values.errors import BadInputError

if TYPE_CHECKING:
    from autotune.diagnosis.record import Case, Diagnosis
    from autotune.diagnosis.standard import Standard

_STOP, _INTERRUPTED = 1, 130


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
    from autotune.diagnosis.standard import load_standard

    if follow and len(logs) > 1:
        raise BadInputError("--follow takes one log. Name the one that prints the loss.")
    standard = load_standard(reference or [], target)
    raise typer.Exit(_follow(logs[0], standard, as_json) if follow else _read_all(logs, standard, as_json))


def _read_all(logs: list[str], standard: "Standard", as_json: bool) -> int:
    from autotune.diagnosis.cases import read_case
    from autotune.diagnosis.record import Diagnosis
    from autotune.diagnosis.spread import Run, Spread, spread_of
    from autotune.diagnosis.wording import spread_text

    status = 0
    runs: list[Run] = []
    spread: Spread | None = None
    for log in logs:
        try:
            case = read_case(log, standard, keep_values=as_json)
        except BadInputError as error:
            status = error.exit_code
            _warn(str(error))
            if as_json:
                _print_json(Diagnosis(log, error=str(error)))
            continue
        runs += case.runs
        so_far = spread_of(runs, standard.reference) if case.runs else None
        spread = so_far or spread
        case = dataclasses.replace(case, diagnosis=dataclasses.replace(case.diagnosis, spread=so_far))
        status = max(status, _show(case, standard, as_json))
    if spread and not as_json:
        typer.echo(spread_text(spread))
    return status


def _follow(log: str, standard: "Standard", as_json: bool) -> int:
    from autotune.diagnosis.cases import Follower

    follower = Follower(log, standard, _warn, keep_values=as_json)
    if sys.stderr.isatty():
        _warn(f"watching {log}. Ctrl-C ends the watch, not the job.")
    status = _show(follower.case(), standard, as_json)
    return _INTERRUPTED if follower.was_interrupted else status


def _show(case: "Case", standard: "Standard", as_json: bool) -> int:
    from autotune.diagnosis.wording import body, headline

    should_stop = case.diagnosis.stop_at is not None
    if as_json:
        _print_json(case.diagnosis)
    else:
        typer.secho(headline(case), bold=True, fg="red" if should_stop else None)
        typer.echo(body(case, standard) + "\n")
    return _STOP if should_stop else 0


def _print_json(diagnosis: "Diagnosis") -> None:
    from autotune.diagnosis.record import json_pieces

    sys.stdout.writelines(json_pieces(diagnosis))
    print(flush=True)


def _warn(message: str) -> None:
    from autotune.diagnosis.wording import printable

    typer.echo(f"autotune: {printable(message)}", err=True)
