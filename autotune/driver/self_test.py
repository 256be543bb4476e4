"""Trains a tiny PyTorch model on this machine's device through attach, the probe and `compare`."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from autotune import compare
from autotune.core.errors import BrokenSetupError
from autotune.core.recipe import Recipe
from autotune.core.spec import EMULATE
from autotune.worker import emulation, probing, run_attached

_SCRIPT = Path(__file__).parents[1] / "kit/autotune_kit/_self_test.py"
_UPDATES, _SCALE = 12, 128

Result = tuple[str, str | None]  # an assumption, and what was seen if it did not hold


def self_test(python: str) -> Iterator[Result]:
    """Raises BrokenSetupError if that interpreter cannot train at all."""
    found, home = shutil.which(python), Path.cwd()
    if not found:
        raise BrokenSetupError(f"{python} was not found. Name your trainer's interpreter with --python.")
    argv = [str(Path(found).absolute()), "train.py"]
    with tempfile.TemporaryDirectory(prefix="autotune-") as folder:
        shutil.copyfile(_SCRIPT, Path(folder, "train.py"))
        os.chdir(folder)
        try:
            yield from _attach(argv)
            for text, check in (
                ("the probe names a line that overflows", _probe),
                ("compare finds no difference from the CPU", _compare),
            ):
                try:
                    yield text, check(argv)
                except BrokenSetupError as error:
                    yield text, str(error)
        finally:
            os.chdir(home)


def _attach(argv: list[str]) -> Iterator[Result]:
    """The script is left to end by itself, so that its framework's exit handlers run."""
    request = {"knobs": {"loss_scale": _SCALE}}
    run = run_attached([*argv, "arithmetic"], request, lambda _: False, may_fail_later=True, quiet=True)
    facts = next((record for record in run.records if "assumptions" in record), None)
    if facts is None:
        raise BrokenSetupError(f"the self-test could not start: {run.failure}")
    yield from ((text, None if held else "the device does otherwise") for text, held in facts["assumptions"].items())
    scaled = sum(record.get("loss_scale") == _SCALE and not record.get("overflows") for record in run.records)
    missed = f"{scaled} of {_UPDATES} updates were taken at that scale" if scaled != _UPDATES else None
    yield f"attach applies a loss scale to a training on {facts['device']}", run.failure or missed


def _probe(argv: list[str]) -> str | None:
    found = probing.probe_command([*argv, "faulty"], probing.STEPS, Recipe({}), quiet=True)
    if any("exp()" in suspect.source for suspect in found.suspects[:1]):
        return None
    return found.failure or f"it named {', '.join(found.faulty) or 'nothing'}"


def _compare(argv: list[str]) -> str | None:
    chip = os.environ.get(EMULATE)
    emulation.request(None)
    compare.record(Path("reference.npz"), [*argv, "reference"])
    emulation.request(chip)
    found = compare.compare(Path("reference.npz"), [*argv, "sound"])
    return None if found.is_clear else "; ".join([*map(str, found.findings), *found.unchecked])
