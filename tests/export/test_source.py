"""A pinned line under attach, in the hook file and in the user's own source, each in a process of its own."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from autotune import export, worker
from autotune.core.attach import AttachReport
from autotune.core.errors import BadInputError
from autotune.core.recipe import Recipe
from autotune.core.snapshot import Export
from autotune.logs.kit import read_attach_line
from tests.kit.test_attach_start import SITE

LAYERS = """import torch

TABLE = torch.tensor([2049.0]).half()


def norm(x):
    return (x * x).sum().sqrt()
"""
TRAIN = '''"""The package imports PyTorch, so both files are under way when the pins are applied."""
from __future__ import annotations

from nets.layers import TABLE, norm
import torch

model = torch.nn.Linear(2, 2)
torch.nn.init.constant_(model.weight, 300)
torch.nn.init.zeros_(model.bias)
model.half()  # 半精度
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(2):
    loss = norm(model(torch.ones(2).half()))
    loss.backward()
    optimizer.step()
print(loss.item(), TABLE.item(), model.weight.dtype)
'''.replace("\n", "\r\n")
PINS = ["train.py:10", "nets/layers.py:3", "nets/layers.py:norm"]


def python(folder, script="train.py", **variables):
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | variables
    return subprocess.run([sys.executable, script], cwd=folder, env=env, capture_output=True, text=True)


def write_project(folder):
    (folder / "nets").mkdir()
    (folder / "nets/__init__.py").touch()
    (folder / "nets/layers.py").write_text(LAYERS)
    (folder / "train.py").write_bytes(TRAIN.encode())


@pytest.fixture(scope="module")
def confirmed(tmp_path_factory):
    """What the trial printed, and what it observed."""
    write_project(folder := tmp_path_factory.mktemp("trial"))
    request, events = json.dumps({"knobs": {"fp32_ops": PINS}}), folder / "events"
    done = python(folder, PYTHONPATH=str(SITE), AUTOTUNE_ATTACH=request, AUTOTUNE_EVENTS=str(events))
    report = AttachReport()
    for line in events.read_text().splitlines():
        report = read_attach_line(line, report)
    assert done.stdout.split()[1:] == ["2049.0", "torch.float32"], done.stderr
    assert (float(done.stdout.split()[0]), set(report.in_force.pins)) == (pytest.approx(848, abs=1), set(PINS))
    sites = {pin: replace(site, path=os.path.relpath(site.path, folder)) for pin, site in report.sites.items()}
    return done.stdout, replace(report.observed, sites=sites)


@pytest.fixture
def answer(tmp_path, confirmed):
    write_project(tmp_path)
    recipe, places = Recipe({"fp32_ops": PINS}), {"workdir": str(tmp_path), "script": str(tmp_path / "train.py")}
    return Export(recipe, attached=recipe, observed=confirmed[1], **places)


def edit(path, old, new):
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))


def test_the_hook_finds_lines_that_moved_and_fails_once_they_change(tmp_path, answer, confirmed):
    export.write_hook(answer, tmp_path / "fix.py")
    edit(tmp_path / "train.py", "from nets", "import fix\r\n\r\nfrom nets")
    edit(tmp_path / "nets/layers.py", "(x * x)", "(x*x)")
    shutil.copy(tmp_path / "train.py", tmp_path / "renamed.py")
    assert python(tmp_path, "renamed.py").stdout == confirmed[0]
    edit(tmp_path / "train.py", "model.half()", "model.bfloat16()")
    failed = python(tmp_path)
    assert (failed.returncode, failed.stdout) == (1, "")
    assert "train.py:10 pinned, in <module>, has changed" in failed.stderr


def test_apply_writes_a_few_lines_that_train_as_the_trial_did(tmp_path, answer, confirmed):
    patch = export.source_patch(answer)
    subprocess.run(["git", "apply", "--check"], input=patch.encode(), cwd=tmp_path, check=True)
    assert {path.name for path in export.apply(answer)} == {"fp32_pins.py", "layers.py", "train.py"}
    header = "import torch\r\nfrom nets.fp32_pins import keep_fp32\r\n"
    expected = TRAIN.replace("import torch\r\n", header).replace(
        "model.half()", "with keep_fp32():\r\n    model.half()"
    )
    assert (tmp_path / "train.py").read_bytes() == expected.encode()
    assert "@keep_fp32()\ndef norm" in (tmp_path / "nets/layers.py").read_text()
    assert python(tmp_path).stdout == confirmed[0]
    assert (export.apply(answer), export.trainer_knobs(answer)) == ([], {})


def test_apply_changes_nothing_if_one_pinned_line_has_changed(tmp_path, answer):
    edit(tmp_path / "train.py", "model.half()", "model.bfloat16()")
    with pytest.raises(BadInputError, match="has changed"):
        export.apply(answer)
    assert (tmp_path / "nets/layers.py").read_text() == LAYERS
    assert not list(tmp_path.rglob("fp32_pins.py"))


def test_exec_says_which_changes_did_not_act(tmp_path, monkeypatch, capfd):
    write_project(tmp_path)
    monkeypatch.chdir(tmp_path)
    edit(tmp_path / "train.py", "model.half()", "model.spare = torch.nn.Tanh(); model.half()")
    (tmp_path / "nets/layers.py").write_text(f"{LAYERS}\n\ndef unused(x):\n    return x * x\n")
    knobs = Recipe({"fp32_ops": ["nets/layers.py:norm", "nets/layers.py:unused", "spare"], "amp_level": "O2"})
    assert worker.run_in_foreground([sys.executable, "train.py"], knobs, {}) == 0
    assert sorted(line for line in capfd.readouterr().err.splitlines() if line.startswith("autotune")) == [
        "autotune: amp_level cannot be applied: this script can run at O0 or O1 or O3, not at O2",
        "autotune: fp32_ops cannot be applied: nothing that spare names has run in a training step",
        "autotune: nets/layers.py:unused never ran, so it had no effect",
    ]


def test_apply_leaves_a_library_alone(tmp_path, answer):
    sites = answer.observed.sites
    moved = {
        pin: replace(site, path=site.path.replace("nets", ".venv/site-packages/nets")) for pin, site in sites.items()
    }
    answer = replace(answer, observed=replace(answer.observed, sites=moved))
    assert [path.name for path in export.apply(answer)] == ["fp32_pins.py", "train.py"]
    assert export.trainer_knobs(answer)["fp32_ops"] == PINS[1:]
