"""`autotune doctor`."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli.options import Address, Engine, Json, Resources, parse_resources

if TYPE_CHECKING:
    from autotune.core.spec import NodeFacts


def doctor(
    target: Annotated[Path | None, typer.Argument(metavar="[TARGET]", help="A target file to look for.")] = None,
    engine: Engine = "ray",
    address: Address = None,
    resources: Resources = None,
    as_json: Json = False,
) -> None:
    """Say what each node has, and whether a target can run there. Starts no training.

    Exits 3 if the target cannot run, or cannot on one of the nodes that would be given its trials.
    """
    from autotune.core.errors import BrokenSetupError
    from autotune.driver.options import Options
    from autotune.engines import open_engine
    from autotune.target import load_target, render_baseline

    declared = parse_resources(resources)
    loaded = load_target(target) if target else None
    spec = render_baseline(loaded, 0, Options().folder(loaded).trial(0)) if loaded else None
    at_once, problems = None, []
    with open_engine(engine, address=address, resources=declared) as opened:
        nodes = opened.inspect(spec)
        try:
            at_once = opened.capacity(spec.request) if spec else None
        except BrokenSetupError as error:
            at_once, problems = 0, [str(error)]
    is_ok = not problems and not any(node.problems for node in nodes)
    if as_json:
        described = [dataclasses.asdict(node) for node in nodes]
        report = {"ok": is_ok, "nodes": described, "trials_at_once": at_once, "problems": problems}
        print(json.dumps(report, indent=2, ensure_ascii=False))
    else:
        verdict = f"{target} can run, {at_once} at a time." if is_ok else f"{target or 'A study'} cannot run here."
        print("\n\n".join([*map(_described, nodes), *problems, *([verdict] if target or not is_ok else [])]))
    raise typer.Exit(0 if is_ok else BrokenSetupError.exit_code)


def _described(node: "NodeFacts") -> str:
    versions = {"chip": "none found", "CANN": "none found", **node.versions}
    rows = [
        ("devices", ", ".join(f"{amount:g} {kind}" for kind, amount in node.resources.items()) or "none"),
        *versions.items(),
        *(("warning", warning) for warning in node.warnings),
        *(("problem", problem) for problem in node.problems),
    ]
    width = max(len(label) for label, _ in rows)
    return "\n".join([node.name, *(f"  {label:<{width}}  {text}" for label, text in rows)])
