"""Trials to the same recipe with the probe and without: `python -m benchmarks.probe.trials [--seeds N]`

Real searches of the PyTorch demo. Without the probe the same candidates are listed in an order shuffled by the seed,
as the place of a model's culprit is a matter of chance. The first run and the confirming ones are not counted.
"""

import argparse
import json
import random
import shutil
import tempfile
from pathlib import Path

import yaml

import autotune
from autotune.core.layout import RunFolder, bundled
from autotune.core.recipe import show_changes
from autotune.core.trial import Purpose
from autotune.study import read_snapshot


def search(folder: Path, seed: int, candidates: list[str] | None) -> list[str]:
    demo = shutil.copytree(bundled("targets") / "vibration", folder / "demo", dirs_exist_ok=True)
    target = yaml.safe_load((demo / "target.yaml").read_bytes())
    target["budget"] = {"trials": 60}
    if candidates:
        target["search"]["fp32_ops"] = {"subset_of": random.Random(seed).sample(candidates, len(candidates))}
    (demo / "target.yaml").write_text(yaml.safe_dump(target))
    out = RunFolder(folder / "run")
    autotune.run(demo / "target.yaml", out=out.path, seed=seed, parallel=1, engine="local")
    result, history = json.loads(out.result.read_bytes()), read_snapshot(out.path).history
    counted = [trial for trial in history if trial.plan.purpose not in (Purpose.BASELINE, Purpose.CONFIRM)]
    changes = show_changes(history[0].plan.recipe | (result["recipe"] or {}), history[0].plan.recipe)
    names = candidates or [suspect.name for suspect in history[0].outcome.probe.ranking]
    probe = "no" if candidates else "yes"
    print(f"| {seed} | {probe} | {len(names)} | {len(counted)} | {result['verdict']} | {changes} |", flush=True)
    return names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--out", type=Path, help="keep the searches here, so that the command can be resumed")
    arguments = parser.parse_args()
    print("| Seed | Probe | Candidates | Trials | Verdict | Change |")
    print("|" + " --- |" * 6)
    with tempfile.TemporaryDirectory() as scratch:
        out = arguments.out or Path(scratch)
        for seed in range(arguments.seeds):
            candidates = search(out / f"probe-{seed}", seed, None)
            search(out / f"plain-{seed}", seed, candidates)


if __name__ == "__main__":
    main()
