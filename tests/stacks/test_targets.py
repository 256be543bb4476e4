"""The shipped targets load, and render a trial, once a config stands where they say."""

import shutil
from pathlib import Path

import pytest
import yaml

from autotune import check
from autotune.core.layout import TrialFolder
from autotune.core.trial import Plan, Purpose
from autotune.target import load_target, render_trial
from tests.stacks.jobs import SAMPLES

TARGETS = Path(__file__).parents[2] / "targets"
GPU_LOG = "".join(f"{{ Epoch:[  1/  1], step:[{step:5}/   40], loss: {9 / step:.3f},\n" for step in range(1, 41))


@pytest.mark.parametrize("name", ["mindcv-coat-tiny", "modelzoo-alexnet", "mindformers-two-nodes"])
def test_a_shipped_target_passes_check_and_renders(tmp_path, name):
    path = Path(shutil.copy(TARGETS / f"{name}.yaml", tmp_path))
    trial = yaml.safe_load(path.read_text())["trial"]
    config = tmp_path / trial["config"]
    (tmp_path / trial["workdir"]).mkdir(parents=True)
    shutil.copytree(SAMPLES, config.parent, dirs_exist_ok=True)
    shutil.copy(SAMPLES / f"{trial['stack']}.yaml", config)
    config.write_text(config.read_text() + "parallel_config: {data_parallel: 8}\n" * ("nodes" in trial))
    (tmp_path / "gpu.log").write_text(GPU_LOG)

    target = load_target(path)
    plan = Plan(target.start | {"loss_scale": 8192}, 5, Purpose.TRIED, "a test")
    spec = render_trial(target, 0, plan, TrialFolder(tmp_path / "trial")).launch

    assert not check.compare(target)
    assert "8192" in spec.files[spec.config_name]
    assert str(tmp_path / "trial" / spec.config_name) in " ".join(spec.argv)
