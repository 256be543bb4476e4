"""`autotune doctor`."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli.options import Address, Emulate, Engine, Json, Resources, parse_resources, start_emulating

if TYPE_CHECKING:
    from autotune.core.spec import NodeFacts


def doctor(
    target: Annotated[Path | None, typer.Argument(metavar="[TARGET]", help="A target file to look for.")] = None,
    engine: Engine = "ray",
    address: Address = None,
    resources: Resources = None,
    self_test: Annotated[
        bool, typer.Option("--self-test", help="Instead, train a tiny PyTorch model on this machine's first card.")
    ] = False,
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="The self-test's interpreter, if it is not `python`.")
    ] = None,
    emulate: Emulate = None,
    as_json: Json = False,
) -> None:
    """Say what each node has, and whether a target can run there.

    Exits 3 if the target cannot run on a node that would be given its trials, or if a part of the self-test fails.
    """
    from autotune.core.errors import BadInputError, BrokenSetupError
    from autotune.driver.options import Options
    from autotune.driver.resume import with_cards
    from autotune.engines import open_engine
    from autotune.target import load_target, render_baseline

    if self_test:
        if target or address or resources:
            raise BadInputError(
                "--self-test tests this machine alone, so it takes no TARGET, --address or --resources."
            )
        raise typer.Exit(0 if _passes_self_test(python or "python", emulate, as_json) else BrokenSetupError.exit_code)
    if python or emulate:
        raise BadInputError("--python and --emulate are for --self-test. A target names its own interpreter and chip.")
    declared = parse_resources(resources)
    options = Options(engine=engine, address=address, resources=declared)
    loaded = with_cards(load_target(target), options) if target else None
    launch = render_baseline(loaded, 0, options.folder(loaded).trial(0)).launch if loaded else None
    at_once, problems = None, []
    with open_engine(engine, address=address, resources=declared) as opened:
        nodes = opened.inspect(launch)
        try:
            at_once = opened.capacity(launch.request) if launch else None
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


def _passes_self_test(python: str, chip: str | None, as_json: bool) -> bool:
    from autotune.driver.self_test import self_test

    start_emulating(chip)
    results = []
    for text, seen in self_test(python):
        results.append({"assumption": text, "held": not seen, "seen": seen})
        if not as_json:
            print(f"FAILED  {text}: {seen}" if seen else f"held    {text}", flush=True)
    is_ok = all(result["held"] for result in results)
    if as_json:
        print(json.dumps({"ok": is_ok, "emulated": chip, "self_test": results}, indent=2, ensure_ascii=False))
    return is_ok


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
