"""`autotune exec`: the user's command, with the changes of a study that no file holds."""

from __future__ import annotations

import typer

from autotune.cli.export import passing_export, say
from autotune.cli.options import Command, Emulate, Folder, start_emulating


def execute(folder: Folder, command: Command, emulate: Emulate = None) -> None:
    """Run your command with the study's in-process changes, and exit with its status."""
    from autotune import export, worker
    from autotune.core.errors import BadInputError
    from autotune.core.layout import RunFolder
    from autotune.core.recipe import Recipe
    from autotune.study.manifest import load_manifest

    manifest = load_manifest(RunFolder(folder))
    answer = passing_export(manifest.export, manifest.verdict)
    if answer is None:
        raise BadInputError(f"{folder} has no recipe that has passed, so there is nothing to apply.")
    if outside := [knob for knob in answer.changes or () if knob not in export.in_process(answer)]:
        names = ", ".join(outside)
        say(f"autotune: exec does not apply {names}. Check your config or command against `autotune export --command`.")
    knobs = Recipe(export.trainer_knobs(export.open_export(answer, RunFolder(folder))))
    start_emulating(emulate)
    raise typer.Exit(worker.run_in_foreground(command, knobs, export.kit_variables(answer)))
