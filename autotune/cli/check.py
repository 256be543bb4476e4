"""`autotune check`: validate a target, and compare the port's config with the reference's."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import Json


def check(
    path: Annotated[Path, typer.Argument(metavar="TARGET", help="A target file.")], as_json: Json = False
) -> None:
    """Validate a target, and compare the port's config with the reference's. Uses no device; exits 1 on a mismatch."""
    from autotune import preflight
    from autotune.target import load_target

    target = load_target(path)
    found = preflight.examine(target)
    notes = (*target.notes, *preflight.cautions(target), *found.notes)
    if as_json:
        findings = [asdict(mismatch) for mismatch in found.mismatches]
        print(json.dumps({"findings": findings, "same": found.same, "not_compared": found.unknown, "notes": notes}))
    else:
        count = len(found.mismatches)
        agreed = "No mismatch." if target.reference_setup.config else "It has no reference.config to compare with."
        summary = {0: agreed, 1: "1 mismatch:"}.get(count, f"{count} mismatches:")
        print(f"{path} is valid. {summary}")
        for mismatch in found.mismatches:
            print(f"  {mismatch.kind}: {mismatch.evidence}")
        lists = {"The same in both": found.same, "Not compared": found.unknown, "Searching": tuple(target.space)}
        for heading, items in lists.items():
            if items:
                print(f"{heading}: {', '.join(items)}.")
        for note in notes:
            print(f"Note: {note}")
    if found.mismatches:
        raise typer.Exit(1)
