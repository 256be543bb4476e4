"""The commands that a verdict offers: to put the answer into the user's repo, and to train it again."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from autotune.core.errors import BadInputError
from autotune.core.layout import RunFolder
from autotune.core.snapshot import Export, Snapshot
from autotune.core.trial import TRAINED
from autotune.export import command_for, holds_all, in_process, open_export, own_pins

_HOOK_MODULE = "precision_fix"


@dataclass(frozen=True)
class OfferedCommand:
    purpose: str
    line: str


def answer_of(snapshot: Snapshot) -> Export | None:
    """With today's paths, if the project has moved."""
    if snapshot.export is None or (snapshot.verdict and not snapshot.verdict.has_answer):
        return None
    try:
        return open_export(snapshot.export, RunFolder(snapshot.folder))
    except BadInputError:  # a config that cannot be read must not cost the page
        return snapshot.export


def to_apply(answer: Export, folder: Path, show: Callable[[Path], str] = os.path.abspath) -> list[OfferedCommand]:
    def export(option: str, *paths: Path) -> str:
        return shlex.join(["autotune", "export", show(folder), option, *map(show, paths)])

    commands, script = [], Path(answer.script or Path(answer.workdir, "your script"))
    files = [*([Path(answer.config_path or "")] if answer.patch else []), *own_pins(answer).values()]
    if names := " and ".join(dict.fromkeys(file.name for file in files)):
        commands.append(
            OfferedCommand(f"Change {names} in place. With `--patch` it prints a patch instead.", export("--apply"))
        )
    if answer.attached and not holds_all(answer):
        purpose = (
            f"Write the change as a Python file, then make `import {_HOOK_MODULE}` the first import of {script.name}."
        )
        commands.append(OfferedCommand(purpose, export("--hook", script.with_name(f"{_HOOK_MODULE}.py"))))
    elif answer.uses_kit and not answer.attached and in_process(answer):
        commands.append(
            OfferedCommand(f"Copy the kit and the recipe beside {script.name}.", export("--kit", script.parent))
        )
    if flags := [line for line in answer.elsewhere if "(autotune export --" not in line]:
        purpose = f"Change how you start training: {'; '.join(flags)}. This prints the whole command."
        commands.append(OfferedCommand(purpose, export("--command")))
    return commands


def to_repeat(snapshot: Snapshot, answer: Export | None) -> OfferedCommand | None:
    """One line that needs no other step first, and leaves the user's files as they are."""
    if answer is None:
        return _closest_trial(snapshot)
    folder, steps = RunFolder(snapshot.folder.absolute()), [f"cd {shlex.quote(answer.workdir)}"]
    try:
        line = command_for(answer, None, folder.best)
    except BadInputError:
        line = None
    if line is None:  # the trainer could not read best.yaml as its config
        copy = folder.path / f"recipe{Path(answer.config_path or '').suffix}"
        steps.append(shlex.join(["autotune", "export", str(folder.path), "--output", str(copy)]))
        line = command_for(answer, copy, folder.best)
    purpose = (
        f"Train {'your config' if answer.recipe == snapshot.problem.start else 'with the change'}, on your own seed."
    )
    if answer.attached:
        purpose += " It is for the script as it is now, without the change above."
    if answer.secret_names:
        purpose += f" It takes {', '.join(answer.secret_names)} from your shell."
    return OfferedCommand(purpose, " && ".join([*steps, str(line)]))


def _closest_trial(snapshot: Snapshot) -> OfferedCommand | None:
    ended = [t for t in snapshot.history if t.outcome and t.outcome.ending in TRAINED and t.number >= 0]
    closest = [t for t in ended if snapshot.verdict and t.plan.recipe == snapshot.verdict.recipe]
    if not ended:
        return None
    number = (closest or ended)[-1].number
    purpose = (
        f"The study has no answer to repeat. This runs trial {number} again, the {'closest' if closest else 'latest'}."
    )
    return OfferedCommand(purpose, shlex.join(["sh", str(RunFolder(snapshot.folder.absolute()).trial(number).command)]))
