"""Hugging Face's real Trainer on a small pretrained model, rescued from an LR that wrecks it."""

import json
import shlex
import sys
from pathlib import Path

import yaml

from tests.support.project import autotune

TRAINER = shlex.join([sys.executable, str(Path(__file__).with_name("trainer.py"))])
FLAGS = "--max_steps 12 --logging_steps 1 --eval_strategy steps --eval_steps 12 --save_strategy no --use_cpu"


def test_the_trainer_recovers_with_no_pattern_or_knob_written(tmp_path):
    target = {
        "reference": {"metric": "eval_accuracy", "mode": "max", "value": 1.0, "tolerance": 0.3},
        "trial": {
            "command": f"{TRAINER} --learning_rate 0.5 --output_dir mine {FLAGS}",
            "stack": "huggingface",
            "env": {"OMP_NUM_THREADS": "1"},
        },
        "search": {"lr": {"choices": [0.0005]}},
    }
    (tmp_path / "target.yaml").write_text(yaml.safe_dump(target))
    out = tmp_path / "run"

    done = autotune("run", tmp_path / "target.yaml", "--engine", "local", "--parallel", 1, "--out", out)

    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads((out / "result.json").read_text())
    assert [(change["knob"], change["to"]) for change in result["changes"]] == [("lr", 0.0005)]
    assert "--learning_rate 0.0005" in (out / "best.yaml").read_text()
    assert not (tmp_path / "mine").exists()
    states = [json.loads(path.read_text()) for path in out.glob("trials/*/out/trainer_state.json")]
    firsts = [state["log_history"][0] for state in states]
    # The Trainer's own record: the LR arrived, and each confirming run had a seed of its own.
    assert len({first["loss"] for first in firsts if first["learning_rate"] == 0.0005}) >= 4
