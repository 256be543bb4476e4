"""`check` never calls valid a command that cannot start."""

import json
import sys

import pytest
import yaml
from typer.testing import CliRunner

from autotune.cli.main import app
from autotune.core.spec import Request

PYTHON = f"{sys.executable} -S"


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "")
    (tmp_path / "train.py").write_text('"""Trains."""\nimport os, sys\nimport helper\nimport found_through_helper\n')
    (tmp_path / "helper.py").touch()
    (tmp_path / "broken.py").write_text("import os\nprint 1\n")
    (tmp_path / "ported.py").write_text("import os\nfrom no_such_framework import npu\n")

    def check(command, script="", *options, **trial):
        (tmp_path / "run.sh").write_bytes(script.encode())
        reference = {"metric": "acc", "mode": "max", "value": 1, "tolerance": 0.1}
        target = {"reference": reference, "trial": {"command": command, "attach": True, **trial}}
        (tmp_path / "target.yaml").write_text(yaml.safe_dump(target))
        return CliRunner().invoke(app, ["check", str(tmp_path / "target.yaml"), *options], catch_exceptions=False)

    return check


@pytest.mark.parametrize(
    ("command", "script", "problem"),
    [
        ("no-such-trainer train", "", "runs no-such-trainer"),
        (f"{PYTHON} gone.py", "", "names gone.py"),
        (f"{PYTHON} broken.py", "", "syntax error on line 2"),
        (f"{PYTHON} ported.py", "", "imports no_such_framework"),
        ("bash run.sh", "source env.sh\ntorchrun --nproc_per_node 1 pretrain.py\n", "pretrain.py, is not in"),
        ("bash run.sh", "llamafactory-cli train a.yaml\n", "runs llamafactory-cli"),
        ("bash run.sh", "if true; then\n", "syntax error"),
        ("bash run.sh", f"{PYTHON} train.py\r\n", "Windows line ends"),
        (f"bash -c '{PYTHON} gone.py | tee log'", "", "gone.py, is not in"),
    ],
)
def test_what_stops_a_start_is_named(check, command, script, problem):
    done = check(command, script)
    assert (done.exit_code, "valid" in done.stdout, problem in done.stdout) == (3, False, True), done.stdout


@pytest.mark.parametrize(
    ("command", "script"),
    [
        (f"{PYTHON} train.py", ""),
        ("bash run.sh", "$PYTHON train.py\n"),
        ("bash run.sh", 'if [ "$1" ]; then horovodrun train.py --a; else python3 train.py; fi\n'),
        ("bash run.sh", "cd elsewhere\npython3 main.py\n"),
        ("bash run.sh", "source activate mine\nswift sft --model m\n"),
        ("bash run.sh", 'python3 "$(dirname "$0")/train.py"\n'),
    ],
)
def test_what_may_start_is_not_refused(check, command, script):
    done = check(command, script)
    assert (done.exit_code, "is valid" in done.stdout, "Next: autotune run" in done.stdout) == (0, True, True)


def test_a_job_for_other_machines_is_not_called_valid_and_not_failed(check):
    done = check("no-such-launcher train.py", resources={"NPU": 8})
    assert (done.exit_code, "valid" in done.stdout, "autotune doctor" in done.stdout) == (0, False, True)


@pytest.mark.parametrize(("trial", "count"), [({}, 2), ({"nodes": 2}, 1), ({"nodes": 2, "resources": {"NPU": 8}}, 0)])
def test_a_scripts_ranks_and_nodes_are_compared_with_the_trials(check, trial, count):
    script = "CARDS=8\nNNODES=2\ntorchrun --nproc_per_node $CARDS --nnodes $NNODES train.py\n"
    done = check("bash run.sh", script, "--json", **{"resources": {"NPU": 1}} | trial)
    assert [finding["kind"] for finding in json.loads(done.stdout)["findings"]] == ["card-count"] * count


def test_a_count_that_only_a_run_would_give_is_no_mismatch(check):
    done = check("bash run.sh", "torchrun $(cat flags) train.py\n", "--json", resources={"NPU": 8})
    assert json.loads(done.stdout)["findings"] == []


def test_a_script_that_is_not_copied_is_warned_of(check):
    done = check("bash run.sh", "ASCEND_RT_VISIBLE_DEVICES=0 python3 train.py >log\n", resources={"NPU": 1})
    assert "would share cards" in done.stdout and "trial.log.files" in done.stdout


def test_shared_cards_are_pointed_out_and_this_machines_are_the_default(check, monkeypatch):
    assert "would share cards" in check("CUDA_VISIBLE_DEVICES=3 python3 train.py").stdout
    monkeypatch.setattr("autotune.engines.devices.this_machine", lambda: Request({"CPU": 8, "NPU": 8}))
    assert "switches" in check("python3 train.py").stdout  # By default a trial has one of those NPUs.
    assert "switches" not in check("python3 train.py", resources={"CPU": 1}).stdout
