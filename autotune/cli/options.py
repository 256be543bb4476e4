"""Arguments and options that several commands take."""

import math
from pathlib import Path
from typing import Annotated, Literal

import typer

from autotune.core.errors import BadInputError

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, such as runs/NAME.")]
Command = Annotated[list[str], typer.Argument(metavar="-- CMD", help="Your training command, as you would type it.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]
Engine = Annotated[Literal["ray", "local"], typer.Option(help="Where trials run; local needs no Ray.")]
Emulate = Annotated[
    Literal["ascend910a", "ascend910b"] | None,
    typer.Option(help="Run it in this chip's documented arithmetic, on your CPU or GPU."),
]
Address = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Join this Ray cluster instead of starting one on loopback.")
]
Resources = Annotated[
    list[str] | None,
    typer.Option(metavar="KIND=N", help="Declare this machine's devices instead of detecting them, as in NPU=8."),
]
Storage = Annotated[
    str | None,
    typer.Option(metavar="URL", envvar="AUTOTUNE_STORAGE", help="The study's database, if not the folder's study.db."),
]


def start_emulating(chip: str | None) -> None:
    from autotune.worker import emulation

    emulation.request(chip)
    if chip:
        typer.echo(
            f"autotune: emulating {chip}. This is its documented arithmetic, and no result from a card.", err=True
        )


def parse_resources(words: list[str] | None) -> dict[str, float] | None:
    resources = {}
    for pair in (pair for word in words or () for pair in word.split(",")):
        kind, _, amount = (part.strip() for part in pair.partition("="))
        try:
            number = float(amount)
        except ValueError:
            number = math.nan
        if kind.upper() not in ("NPU", "GPU", "CPU") or not (number >= 0 and number.is_integer()):
            raise BadInputError(f"--resources {pair}: give NPU, GPU or CPU and a whole number, as in NPU=8,CPU=32.")
        resources[kind.upper()] = number
    return resources or None
