"""`autotune check`: validate a target, and compare the port's config with the reference's."""

from __future__ import annotations

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import Json
from autotune.core.errors import BrokenSetupError
from autotune.core.recipe import show_changes

_NO_SUCH_CARDS = "this machine has no such cards, so ask those that have"


def check(
    path: Annotated[Path, typer.Argument(metavar="TARGET", help="A target file.")], as_json: Json = False
) -> None:
    """Validate a target, and compare the port's config with the reference's. Uses no device.

    Exits 1 on a mismatch, and 3 if the command cannot start.
    """
    from autotune import audit, check
    from autotune.core.spec import Request
    from autotune.engines.devices import this_machine
    from autotune.target import load_target

    here = this_machine().resources
    target = load_target(path, device=Request(here).device)
    if target.record:
        from autotune import compare  # NumPy is slow to import.

        compare.read_recording(target.record)
    facts = audit.Facts(target.problem(), target.tried, target.value_is_logged, tuple(target.file.accept))
    audit.require_premises(facts, path)
    found, problems = check.examine(target), check.start_problems(target)
    notes = (*target.notes, *check.cautions(target), *audit.warnings(facts), *found.notes)
    # Without the cards, this is not the machine that will run the trials.
    runs_elsewhere = bool(problems) and target.request.device not in here
    recipes = [(mismatch, check.recipe_of(mismatch, target)) for mismatch in found.mismatches]
    if as_json:
        findings = [{"kind": m.kind, "evidence": m.evidence, "recipe": r and r.to_json()} for m, r in recipes]
        report = {"findings": findings, "same": found.same}
        print(json.dumps(report | {"not_compared": found.unknown, "notes": notes, "problems": problems}))
    else:
        count = len(found.mismatches)
        agreed = "No mismatch in what was compared." if found.same else "Nothing was compared with the reference."
        summary = {0: agreed, 1: "1 mismatch:"}.get(count, f"{count} mismatches:")
        if problems:
            print(f"{path} cannot start on this machine:", *problems, sep="\n  ")
        print(summary if problems else f"{path} is valid. {summary}")
        for mismatch, recipe in recipes:
            cure = f" If your config fails, a study first tries {show_changes(recipe, target.start)}." if recipe else ""
            print(f"  {mismatch.kind}: {mismatch.evidence}{cure}")
        lists = {"The same in both": found.same, "Not compared": found.unknown, "Searching": tuple(target.space)}
        for heading, items in lists.items():
            if items:
                print(f"{heading}: {', '.join(items)}.")
        for note in notes:
            print(f"Note: {note}")
        name, has_faults = shlex.quote(str(path)), problems or not all(recipe for _, recipe in recipes)
        if runs_elsewhere:
            print(f"Next: {_NO_SUCH_CARDS}: autotune doctor {name} --address HOST:PORT")
        else:
            print("Next:", f"put that right, then autotune check {name}" if has_faults else f"autotune run {name}")
    if found.mismatches:
        raise typer.Exit(1)
    if problems and not runs_elsewhere:
        raise typer.Exit(BrokenSetupError.exit_code)
