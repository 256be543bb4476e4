"""`autotune export`: a study's answer, in the form that the user's repo takes."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli.options import Folder, Storage

if TYPE_CHECKING:
    from autotune.values.snapshot import Export, Snapshot


def export(
    folder: Folder,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write best.yaml to this file.")] = None,
    patch: Annotated[bool, typer.Option("--patch", help="Print a patch for `git apply`.")] = False,
    command: Annotated[bool, typer.Option("--command", help="Print the full command line.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print every form as one JSON object.")] = False,
    apply: Annotated[bool, typer.Option("--apply", help="Change your config in place.")] = False,
    kit: Annotated[
        Path | None, typer.Option(metavar="DEST", help="Copy the kit and the recipe into your script's folder.")
    ] = None,
    storage: Storage = None,
) -> None:
    """Print the recovered config, a patch or the command line, or put the recipe into your repo."""
    from autotune import study
    from autotune.scaffold import handover
    from autotune.values.errors import BadInputError
    from autotune.values.layout import RunFolder

    if patch + command + as_json > 1:
        raise BadInputError("give only one of --patch, --command and --json; --json holds the other two.")
    if patch and output:
        raise BadInputError("--output writes the config. To keep the patch, redirect it: --patch > fix.patch")
    snapshot = study.read_snapshot(folder, storage)
    answer = _answer(snapshot)
    _write(answer, output, apply, kit)
    if as_json:
        print(json.dumps(_as_json(snapshot, answer)))
    elif command:
        line = handover.command_for(answer, output, RunFolder(folder).best)
        _say(f"Run it in {answer.workdir}" + ("." if line else ", after `autotune export --apply` or `git apply`."))
        _print(f"{line or answer.command}\n")
    elif patch:
        _print(answer.patch)
        if not answer.patch:
            _say("No config value changes, so the patch is empty.")
    elif not (output or apply or kit):
        _print(answer.best)
    if answer.elsewhere and not (command or as_json or kit):
        _say("\n  ".join(("The recipe also changes how training is started (see --command):", *answer.elsewhere)))


def _answer(snapshot: Snapshot) -> Export:
    kind = snapshot.verdict.kind if snapshot.verdict else None
    if snapshot.export is None or kind == "not-recovered":
        _say(f"Nothing to export: no recipe has {'recovered the reference' if kind else 'passed yet'}.")
        raise typer.Exit(1)
    if kind != "recovered":
        _say(f"This recipe is not confirmed: the study is {kind or 'unfinished'}.")
    return snapshot.export


def _write(answer: Export, output: Path | None, apply: bool, kit: Path | None) -> None:
    from autotune.scaffold import handover

    if output:
        handover.write_best(answer, output)
        _say(f"Wrote {output}.")
    if apply:
        changed = handover.apply(answer)
        unchanged = "Your config holds the recipe already." if answer.patch else "Your config needs no change."
        _say(f"Changed {changed}." if changed else unchanged)
    if kit:
        _say(f"Wrote {handover.put_kit(answer, kit)}, with the recipe in its recipe.json.")
        if answer.script and Path(answer.script).resolve().parent != kit.resolve():
            _say(f"That is not beside {answer.script}, so put {kit} on its PYTHONPATH.")


def _as_json(snapshot: Snapshot, answer: Export) -> dict[str, object]:
    return {
        "verdict": snapshot.verdict.kind if snapshot.verdict else None,
        "recipe": answer.recipe.to_json(),
        "best": answer.best,
        "patch": answer.patch,
        "command": answer.command,
        "elsewhere": answer.elsewhere,
        "config": answer.config_path,
        "workdir": answer.workdir,
    }


def _print(text: str) -> None:
    """As bytes: a BOM, CRLF and Chinese must not depend on the locale."""
    sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
    sys.stdout.buffer.flush()


def _say(text: str) -> None:
    print(text, file=sys.stderr)
