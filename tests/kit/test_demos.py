"""The walkthrough's test runs the down-sampler's whole study."""

import os
import subprocess
import sys

import pytest

from autotune.core.layout import bundled
from autotune.target import load_target

DOWNSAMPLER, VIBRATION = (bundled("targets") / name for name in ("downsampler", "vibration"))


@pytest.mark.parametrize("demo", [DOWNSAMPLER, VIBRATION], ids=lambda demo: demo.name)
def test_a_demo_searches_five_knobs_against_references_that_agree(demo):
    target = load_target(demo / "target.yaml")
    assert len(target.space.keys() - {"cpu_ops"}) == 5
    assert target.space["fp32_ops"].auto
    assert len(target.reference.values) == 3
    assert all(
        abs(value - target.reference.value) < target.reference.tolerance / 3 for value in target.reference.values
    )


def test_the_downsamplers_reference_is_what_its_unedited_script_prints(trial):
    assert not any("autotune" in path.read_text() for path in DOWNSAMPLER.glob("*.py"))
    command = [sys.executable, DOWNSAMPLER / "train.py", "--amp-level", "O0", "--seed", "101"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        printed = [run.stdout.readline() for _ in range(5)]
        run.kill()
    recorded = (DOWNSAMPLER / "reference/fp32-seed101.log").read_text().splitlines()[:5]
    losses = [[float(line.split()[-1]) for line in lines] for lines in (printed, recorded)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)


def test_the_probes_suspect_cures_the_classifier(trial):
    def accuracy():
        env = os.environ | {"OMP_NUM_THREADS": "1"}
        return float(subprocess.check_output([sys.executable, "train.py"], cwd=VIBRATION, env=env).split()[-1])

    trial.set(probe=True)
    assert accuracy() < 0.8
    trial.set(fp32_ops=list(trial.suspects())[:1])
    assert accuracy() > 0.97
