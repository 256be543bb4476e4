import json
import math
import os
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest

import autotune
from autotune.target import load_target
from autotune.values.layout import bundled

DOWNSAMPLER, VIBRATION = (bundled("targets") / name for name in ("downsampler", "vibration"))


@pytest.fixture(autouse=True)
def this_python(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def first_losses(count, *overrides):
    with subprocess.Popen(["python", DOWNSAMPLER / "train.py", *overrides], stdout=subprocess.PIPE, text=True) as run:
        try:
            return losses(run.stdout, count)
        finally:
            run.kill()


def losses(lines, count):
    return list(islice((float(line.split()[-1]) for line in lines if " loss " in line), count))


@pytest.mark.parametrize("demo", [DOWNSAMPLER, VIBRATION], ids=lambda demo: demo.name)
def test_a_demo_searches_all_five_knobs_against_references_that_agree(demo):
    target = load_target(demo / "target.yaml")
    assert set(target.space) == {"amp_level", "fp32_ops", "loss_scale", "lr", "warmup"}
    assert target.space["fp32_ops"].auto
    assert len(target.reference.values) == 3
    assert max(target.reference.values) - min(target.reference.values) < target.reference.tolerance / 3


def test_the_downsampler_turns_nan_and_the_probe_blames_its_loss(trial):
    trial.set(probe=True)
    first, *_, last = first_losses(20)
    assert math.isfinite(first)
    assert math.isnan(last)
    assert list(trial.suspects()) == ["msssim"]


def test_the_downsamplers_reference_is_what_its_command_prints(trial):
    recorded = losses((DOWNSAMPLER / "reference/fp32-seed101.log").read_text().splitlines(), 5)
    assert first_losses(5, "amp_level=O0", "seed=101") == pytest.approx(recorded, abs=1e-3)


def test_the_search_recovers_the_pytorch_demo_with_one_pin(tmp_path):
    autotune.run(VIBRATION / "target.yaml", out=tmp_path / "run", engine="local", parallel=1)
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert result["verdict"] == "recovered"
    assert [(change["knob"], change["to"]) for change in result["changes"]] == [("fp32_ops", ["gain"])]
