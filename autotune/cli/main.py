"""The table of commands, and the one place where an error becomes a message and an exit status."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from autotune import __version__
from autotune.cli import check, compare, diagnose, doctor, exec, export, init, inspect, probe, record, run
from autotune.core.errors import AutotuneError, BadInputError
from autotune.core.secrets import redact, secrets_in_text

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
app.command()(record.record)
app.command()(compare.compare)
app.command()(probe.probe)
app.command()(inspect.status)
app.command()(inspect.report)
app.command()(export.export)
app.command("exec")(exec.execute)
app.command()(inspect.dashboard)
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
        message = str(error)  # it may quote a line of the user's file
        print(f"autotune: {redact(message, secrets_in_text(message))}", file=sys.stderr)
        sys.exit(error.exit_code)
    except UnicodeEncodeError as error:  # Python's own exit status, 1, would read as a verdict
        text = error.object[error.start : error.end]
        print(
            f"autotune: this locale's encoding, {error.encoding}, cannot hold {text!a}. "
            "Set PYTHONUTF8=1, and run the same command again.",
            file=sys.stderr,
        )
        sys.exit(BadInputError.exit_code)
