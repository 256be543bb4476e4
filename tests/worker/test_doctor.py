"""What `autotune doctor` finds. The Ascend tools here are stand-ins, in the layout that their manuals show."""

import importlib.metadata
import json
import os
import subprocess
import sys

import pytest

from autotune.core.spec import Evaluation
from autotune.worker import Placement
from autotune.worker.node_info import inspect_node
from tests.support.project import Project, autotune
from tests.worker.support import spec_for

TABLES = {
    "910B3": """
| npu-smi 23.0.6                   Version: 23.0.6                                               |
| NPU   Name                | Health        | Power(W)    Temp(C)           Hugepages-Usage(page)|
| 0     910B3               | OK            | 93.6        40                0    / 0             |
| 0                         | 0000:C1:00.0  | 0           0    / 0          3161 / 65536         |
| 0       0                 | 3910          | python                   | 30000                   |
""",
    "910ProB": "| npu-smi 23.0.6   Version: 23.0.6 |\n| 7     910ProB   | OK   | 68.2   39 |",
}


@pytest.mark.parametrize("chip", TABLES)
def test_the_chip_and_cann_are_read_from_their_own_tools(tmp_path, chip):
    tool = tmp_path / "npu-smi"
    tool.write_text(f"#!/bin/sh\ncat <<'END'\n{TABLES[chip]}\nEND\n")
    tool.chmod(0o755)
    (tmp_path / "aarch64-linux").mkdir()
    (tmp_path / "aarch64-linux" / "ascend_toolkit_install.info").write_text("innerversion=V100\nversion=8.0.RC3\n")
    environ = {"PATH": f"{tmp_path}:{os.defpath}", "ASCEND_TOOLKIT_HOME": str(tmp_path)}
    versions = inspect_node(None, Placement(environ=environ)).versions
    assert (versions["chip"], versions["driver"], versions["CANN"]) == (chip, "23.0.6", "8.0.RC3")


def test_frameworks_are_those_of_the_trainers_interpreter(tmp_path):
    ours = next((found.version for found in importlib.metadata.distributions(name="torch")), None)
    assert inspect_node(spec_for(tmp_path).launch).versions.get("torch") == ours
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "old"], check=True)
    (next(tmp_path.glob("old/lib/*/site-packages")) / "mindspore_ascend-1.10.1.dist-info").mkdir()
    versions = inspect_node(spec_for(tmp_path, argv=("old/bin/msrun", "train0.py")).launch).versions
    assert (versions.get("torch"), versions["mindspore_ascend"]) == (None, "1.10.1")


def test_the_trainers_revision_shows_edits(tmp_path):
    spec = spec_for(tmp_path)
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *words], check=True)
    revision = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)[:12]
    assert inspect_node(spec.launch).versions["git"] == revision
    spec_for(tmp_path, "train()")
    assert inspect_node(spec.launch).versions["git"] == f"{revision}-dirty"


@pytest.mark.parametrize(
    ("fields", "problem", "warning"),
    [
        ({}, None, None),
        ({"argv": ("no-such-launcher", "train0.py")}, "runs no-such-launcher", None),
        ({"argv": ("./train0.py",)}, "not an executable", None),
        ({"argv": (sys.executable, "trian.py")}, "names trian.py", None),
        ({"argv": ("env", "--chdir=elsewhere", "python", "train.py")}, None, None),
        ({"argv": (sys.executable, "-m", "train0", "--name", "new.py")}, None, None),
        ({"argv": (sys.executable, "-m", "json.trainer")}, "the module json.trainer", None),
        pytest.param(
            {"argv": (sys.executable, "-m", "torch.distributed.run", "trian.py")},
            "names trian.py",
            None,
            id="needs_torch",
        ),
        ({"argv": ("sh", "-c", "cd elsewhere && python train.py")}, None, None),
        ({"argv": (sys.executable, "train0.py", "--data=/no/such/data", "{out}/a")}, None, "/no/such/data"),
        ({"evaluation": Evaluation((sys.executable, "eval.py"), "(1)")}, "trial.evaluate.command names eval.py", None),
        ({"min_free_gb": 1e9}, None, "will pause"),
    ],
)
def test_what_is_missing_is_named(tmp_path, fields, problem, warning):
    facts = inspect_node(spec_for(tmp_path, **fields).launch)
    for expected, found in ((problem, facts.problems), (warning, facts.warnings)):
        assert [expected in text for text in found] == ([True] if expected else [])


def test_a_script_that_is_the_trials_own_config_need_not_exist_yet(tmp_path):
    folder = spec_for(tmp_path).launch.folder
    spec = spec_for(tmp_path, argv=("bash", str(folder / "pretrain.sh")), files={"pretrain.sh": "true"})
    assert inspect_node(spec.launch).problems == ()


def test_doctor_says_whether_a_target_can_run_and_writes_nothing(tmp_path):
    project = Project(tmp_path).edit({"trial.resources": {"NPU": 4}})
    before = sorted(tmp_path.rglob("*"))
    done = autotune("doctor", project.target, "--engine=local", "--resources=NPU=8", "--json", cwd=tmp_path)
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["trials_at_once"]) == (0, True, 2)
    assert report["nodes"][0]["resources"]["NPU"] == 8
    assert sorted(tmp_path.rglob("*")) == before

    done = autotune("doctor", project.target, "--engine=local", "--resources=NPU=2", cwd=tmp_path)
    assert done.returncode == 3
    assert "2 NPU" in done.stdout and "cannot run" in done.stdout


def test_doctor_needs_no_target():
    done = autotune("doctor", "--engine=local")
    assert done.returncode == 0
    assert "CANN" in done.stdout and "python" in done.stdout


@pytest.mark.parametrize("chip", [pytest.param("ascend910a", id="needs_torch")])
def test_the_self_test_trains_through_attach_the_probe_and_compare(tmp_path, chip):
    done = autotune("doctor", "--self-test", "--python", sys.executable, "--emulate", chip, "--json", cwd=tmp_path)
    report = json.loads(done.stdout)
    assert (done.returncode, report["emulated"]) == (0, chip), report
    assert [each["assumption"].split()[0] for each in report["self_test"][-3:]] == ["attach", "the", "compare"]
    assert not list(tmp_path.iterdir())


def test_the_self_test_names_an_interpreter_that_cannot_train(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    done = autotune("doctor", "--self-test", "--python", "bare/bin/python", cwd=tmp_path)
    assert done.returncode == 3
    assert "torch" in done.stderr
