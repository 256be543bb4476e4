"""What only a card shows: its own kernels, Triton, and a backward pass in another thread."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.attached import invoke

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")

SOUND = Path(__file__).parents[2] / "benchmarks" / "gpu" / "train.py"
ROUNDING_LINE = "train.py:23"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("distances.py"), tmp_path / "train.py")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def answer(*words):
    status, out, errors = invoke(*words)
    assert status in (0, 1), errors
    return json.loads(out)


def study(folder, setup, **trial):
    reference = {"metric": "val_rmse", "mode": "min", "value": [0.04, 0.05, 0.06], "tolerance": 0.06}
    trial = {"command": f"{sys.executable} train.py {setup}", "attach": True, **trial}
    (folder / "target.yaml").write_text(json.dumps({"reference": reference, "trial": trial}))
    return answer("run", "target.yaml", "--out", "run", "--engine", "local", "--parallel", 1, "--json")


def rmse(setup):
    done = subprocess.run([sys.executable, "train.py", setup], capture_output=True, text=True, check=True)
    return float(done.stdout.split()[-1])


@pytest.mark.parametrize("setup", ["eager", "compile", "checkpoint", "reentrant", "ddp"])
def test_a_study_pins_the_line_and_the_edited_script_trains(folder, setup):
    result = study(folder, setup)
    assert (result["verdict"], result["recipe"]["fp32_ops"]) == ("recovered", [ROUNDING_LINE])
    assert rmse(setup) > 0.2
    assert invoke("export", "run", "--apply")[0] == 0
    assert rmse(setup) < 0.11


def test_only_the_cpu_cures_an_fp32_product_on_an_emulated_first_generation_chip(folder):
    probed = answer("probe", "--json", "--emulate", "ascend910a", "--", sys.executable, "train.py", "fp32")
    assert probed["fix"] == {"cpu_ops": [ROUNDING_LINE]}


@pytest.mark.parametrize("flags", ["encoder", "encoder --dtype float16", "lstm"])
def test_the_cards_fused_kernels_are_not_blamed(folder, flags):
    probed = answer("probe", "--json", "--", sys.executable, SOUND, *flags.split())
    assert (probed["suspects"], probed["unchecked"]) == ([], [])
    assert 0 < probed["gradient_error"] < 0.05
