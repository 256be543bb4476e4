"""The table of commands, and the one place where an error becomes a message and an exit status."""

from __future__ import annotations

import sys

import typer

from autotune.values.errors import AutotuneError

app = typer.Typer(
    help="Find the smallest change to a training config that recovers a reference run's accuracy.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


@app.callback()
def _options() -> None:
    pass


def main() -> None:
    try:
        app(prog_name="autotune")
    except AutotuneError as error:
        print(f"autotune: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
