"""Hugging Face's real Trainer, with no pattern, knob or way to resume written in the target."""

import json
import re
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import yaml

from autotune.core.layout import TrialFolder
from autotune.core.trial import Ending, Plan, Purpose, Trial
from autotune.target import load_target, render_trial, with_observed
from tests.worker.support import run

TRAINER = shlex.join([sys.executable, str(Path(__file__).with_name("trainer.py"))])
FLAGS = "--max_steps 12 --logging_steps 1 --eval_strategy steps --eval_steps 12 --save_steps 4 --use_cpu"


def test_a_trial_takes_its_recipe_and_goes_on_from_a_checkpoint(tmp_path):
    reference = {"metric": "eval_accuracy", "mode": "max", "value": 1.0, "tolerance": 0.1}
    trial = {"command": f"{TRAINER} --learning_rate 5 --output_dir mine {FLAGS}", "stack": "huggingface"}
    (tmp_path / "target.yaml").write_text(yaml.safe_dump({"reference": reference, "trial": trial}))
    target, first = load_target(tmp_path / "target.yaml"), TrialFolder(tmp_path / "0")
    plan = Plan(target.start | {"lr": 0.02}, 7, Purpose.TRIED, "a test")

    whole = run(render_trial(target, 0, plan, first))

    assert (whole.ending, whole.metric, len(whole.curve.loss)) == (Ending.FINISHED, 1.0, 12), whole.log_tail
    assert not (tmp_path / "mine").exists()
    state = json.loads((first.out / "checkpoint-12/trainer_state.json").read_text())
    assert state["log_history"][0]["learning_rate"] == 0.02

    shutil.rmtree(first.out / "checkpoint-12")
    spec = render_trial(target, 1, plan, TrialFolder(tmp_path / "1"))
    so_far = replace(whole.curve, loss=whole.curve.loss[:10], metric=())
    resumed = run(replace(spec, resume=replace(spec.resume, attempts=((first.path, so_far),))))

    assert (resumed.checkpoint, resumed.metric) == ("checkpoint-8", 1.0), resumed.log_tail
    assert resumed.curve.loss == whole.curve.loss


def test_the_fp32_control_has_fp32_weights_although_the_script_casts_them(tmp_path):
    reference = {"metric": "eval_accuracy", "mode": "max", "value": 1.0, "tolerance": 0.1}
    trial = {"command": f"HALVE=1 {TRAINER} --bf16 {FLAGS}", "stack": "huggingface", "attach": True}
    (tmp_path / "target.yaml").write_text(yaml.safe_dump({"reference": reference, "trial": trial}))
    target, saved = load_target(tmp_path / "target.yaml"), []
    for number, level in enumerate(["bf16", "fp32"]):
        plan, folder = Plan(target.start | {"amp_level": level}, None, Purpose.TRIED, ""), TrialFolder(tmp_path / level)
        outcome = run(render_trial(target, number, plan, folder))
        assert outcome.ending is Ending.FINISHED, outcome.log_tail
        target = with_observed(target, (Trial(number, plan, outcome),))
        weights = (folder.out / "checkpoint-12/model.safetensors").read_bytes()
        saved.append(set(re.findall(rb'"dtype":"(\w+)"', weights)))
    assert saved == [{b"BF16"}, {b"F32"}]
