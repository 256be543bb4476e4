"""A launch script as the config: each trial's copy, run by bash."""

import subprocess

import pytest
import yaml

from autotune.core.layout import TrialFolder
from autotune.core.placeholders import fill
from autotune.core.trial import Plan, Purpose
from autotune.target import load_target, render_trial
from tests.support.project import Project

SCRIPT = """#!/bin/bash
export ASCEND_RT_VISIBLE_DEVICES=0,1
MASTER_PORT=6000
LR=${{LR:-0.1}}
ARGS="--nproc_per_node 2 --node_rank 0 --master_port $MASTER_PORT"
"$(dirname "$0")/torchrun" $ARGS pretrain_gpt.py --micro-batch-size 1 --train-iters 20 --lr $LR --seed 42 {output}
"""


def write(folder, output, **trial):
    (folder / "torchrun").write_text('#!/bin/sh\necho "$ASCEND_RT_VISIBLE_DEVICES $*"\n')
    (folder / "torchrun").chmod(0o755)
    (folder / "pretrain.sh").write_text(SCRIPT.format(output=output))
    trial |= {"command": "LR=0.3 bash {config}", "config": "pretrain.sh", "stack": "megatron"}
    reference = {"metric": "acc", "mode": "max", "value": 1, "tolerance": 0.1}
    (folder / "target.yaml").write_text(yaml.safe_dump({"reference": reference, "trial": trial}))
    return load_target(folder / "target.yaml")


def run_copy(target, folder):
    spec = render_trial(target, 0, Plan(target.start, 7, Purpose.BASELINE, ""), TrialFolder(folder)).launch
    (folder / "out").mkdir(parents=True)
    (folder / spec.config_name).write_text(spec.files[spec.config_name])
    place = {"port": 7001, "node_rank": 1, "master_addr": "n1"}
    env = {name: fill(text, place) for name, text in spec.env.items()} | {"ASCEND_RT_VISIBLE_DEVICES": "4,5"}
    return subprocess.run(
        spec.argv, cwd=spec.workdir, env=env | {"PATH": "/usr/bin:/bin"}, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    "output", ["", "| tee logs/a.log", "2>&1 | tee -a logs/a.log", "> logs/a.log 2>&1", "&>logs/a.log"]
)
def test_a_copy_uses_the_trials_cards_port_and_console(tmp_path, output):
    target = write(tmp_path, output)
    done = run_copy(target, tmp_path / "trial")
    expected = (
        "--node_rank 1 --master_port 7001 pretrain_gpt.py --micro-batch-size 1 --train-iters 20 --lr 0.3 --seed 7"
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, f"4,5 --nproc_per_node 2 {expected}\n", "")
    assert target.start["lr"] == 0.3


@pytest.mark.parametrize(("output", "trial"), [("> a.log", {"log": {"files": ["a.log"]}}), ("> a.log; wc a.log", {})])
def test_a_log_that_is_read_afterwards_stays_in_place(tmp_path, output, trial):
    run_copy(write(tmp_path, output, **trial), tmp_path / "trial")
    assert "--seed 7" in (tmp_path / "a.log").read_text()


def test_a_study_runs_through_a_script_whose_log_folder_is_missing(tmp_path):
    project = Project(tmp_path)
    (tmp_path / "train.py").write_text(
        "import sys\n"
        "lr, seed = float(sys.argv[2]), int(sys.argv[4])\n"
        "for step in range(1, 101):\n"
        "    print('step', step, 'loss', (2 + seed % 97 / 100) / step if lr < 0.1 else 'nan')\n"
        "print('accuracy', 0.9 + seed % 97 / 1e4 if lr < 0.1 else 0.1)\n"
    )
    (tmp_path / "run.sh").write_text("python3 -S train.py --lr 0.1 --seed 5 | tee logs/train.log\n")
    knobs = {"lr": {"key": "lr"}, "seed": {"key": "seed"}}
    project.edit(
        {"trial.command": "bash {config}", "trial.config": "run.sh", "trial.knobs": knobs, "search": {"lr": [0.01]}}
    )
    done = project.run()
    assert done.returncode == 0, done.stdout + done.stderr
    assert "python3 -S train.py --lr 0.01 --seed 5 | tee logs/train.log" in (project.out / "best.yaml").read_text()
