"""`autotune init`: a first target file, or a demo."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import parse_resources
from autotune.core.errors import BadInputError

_ARGUMENTS = "Your training command, or only the config that it reads."


def init(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[CONFIG] [-- COMMAND]", help=_ARGUMENTS)] = None,
    reference: Annotated[
        list[Path] | None, typer.Option(metavar="LOG", help="The GPU run's log. Repeat it for several seeds.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "--out", "-o", help="Default: target.yaml, or a folder for a demo.")
    ] = None,
    command: Annotated[str | None, typer.Option(help="The command as one text, in place of -- COMMAND.")] = None,
    workdir: Annotated[Path | None, typer.Option(help="Where it runs. Default: here, or the script's folder.")] = None,
    resources: Annotated[
        list[str] | None, typer.Option(metavar="NPU=8", help="What one trial needs. Default: from the command.")
    ] = None,
    stack: Annotated[str | None, typer.Option(help="The training repo. Default: recognised.")] = None,
    metric: Annotated[str | None, typer.Option(help="Default: the log's main metric.")] = None,
    mode: Annotated[str | None, typer.Option(metavar="max|min", help="Default: by the log's trend.")] = None,
    value: Annotated[
        list[float] | None, typer.Option(metavar="X", help="What the GPU run reached. Default: the log's.")
    ] = None,
    take: Annotated[str, typer.Option(metavar="last|best|curve", help="Which value is scored.")] = "last",
    tolerance: Annotated[str | None, typer.Option(help="Such as 0.3 or 0.5%. Default: a guess from the log.")] = None,
    reference_config: Annotated[Path | None, typer.Option(help="The GPU run's config, for `check`.")] = None,
    reference_devices: Annotated[int | None, typer.Option(help="How many devices the GPU run used.")] = None,
    name: Annotated[str | None, typer.Option(help="Names the run folder. Default: the config's name.")] = None,
    demo: Annotated[str | None, typer.Option(metavar="NAME", help="Copy out a demo, such as downsampler.")] = None,
    schema: Annotated[bool, typer.Option("--schema", help="Print the target file's JSON Schema.")] = False,
) -> None:
    """Write a commented target file from your training command and a reference log, or copy out a demo."""
    from autotune.init.demos import copy_demo
    from autotune.init.launch import config_and_command, find_launch
    from autotune.init.reference import ReferenceDraft, completed
    from autotune.init.template import write_target
    from autotune.target.schema import json_schema

    if schema:
        print(json_schema(), end="")
        return
    logs, values, mode = reference or (), tuple(value or ()), mode and mode.lower()
    given = ReferenceDraft(logs, metric, mode, values, take.lower(), tolerance, reference_config, reference_devices)
    path, notes, is_ready = output or Path("target.yaml"), list[str](), True
    if demo:
        if given != ReferenceDraft() or any((arguments, command, workdir, resources, stack, name)):
            raise BadInputError("--demo copies a finished target, and takes only --output, the folder to make.")
        path = copy_demo(demo, output)
    elif os.path.lexists(path):
        raise BadInputError(f"{path} exists already, and init overwrites nothing. Name another file with --output.")
    else:
        config, words = config_and_command(arguments or (), command)
        launch = find_launch(config, words, stack and stack.lower(), workdir, parse_resources(resources))
        notes, is_ready = write_target(path, name, launch, completed(given))
    print(f"Wrote {path}.", *(f"  {line}".rstrip() for line in notes), sep="\n")
    print("Next:", "autotune run" if is_ready else "edit it, then autotune check", shlex.quote(str(path)))
