"""The table of commands, and the one place where an error becomes a message and an exit status."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from autotune import __version__
from autotune.cli import check, diagnose, doctor, export, init, look, run
from autotune.values.errors import AutotuneError

app = typer.Typer(
    help="Find the smallest change to a training config that recovers a reference run's accuracy.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(init.init)
app.command()(check.check)
app.command()(run.run)
app.command()(diagnose.diagnose)
app.command()(look.status)
app.command()(look.report)
app.command()(export.export)
app.command()(look.dashboard)
app.command()(doctor.doctor)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"autotune {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="autotune")
    except AutotuneError as error:
        print(f"autotune: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
