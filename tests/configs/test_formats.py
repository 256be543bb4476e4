"""Prototxt and shell scripts as configs."""

import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.commands import flag_script
from autotune.commands.flags import get_flag, has_flag
from autotune.configs import Config, prototxt
from autotune.core.errors import BadInputError
from tests.stacks.jobs import SAMPLES

SOLVER = (SAMPLES / "solver.prototxt").read_text()
SCRIPT = (SAMPLES / "megatron.sh").read_text()


def proto(text):
    return prototxt.read(Config(Path("solver.prototxt"), text))


def script(text=SCRIPT):
    return flag_script.read(Config(Path("train.sh"), text))


def test_prototxt_fields_repeat_and_nest():
    net = proto((SAMPLES / "net.prototxt").read_text())
    assert net.get("layer.0.data_param") == {"source": "val # not a comment", "batch_size": 50}
    assert net.get("layer.1.transform_param.mean_value") == [104, 117, 123]
    assert proto(SOLVER).get("stepvalue") == [3000, 4000]


@given(st.floats(1e-9, 10), st.sampled_from(["/a b/试验", 'x"y', "a\\b"]), st.sampled_from(["\n", "\r\n"]))
def test_a_rewritten_prototxt_differs_in_those_values_alone(lr, prefix, newline):
    before = proto("\ufeff" + (SOLVER + "net_param { base_lr: 7 }").replace("\n", newline))
    values = {"base_lr": lr, "snapshot_prefix": prefix, "random_seed": 3}
    text = before.rewrite(values)
    assert proto(text).data == before.data | values
    assert text.startswith("\ufeff")
    assert f"  # base_lr: 0.1 diverged{newline}" in text


@pytest.mark.parametrize("text", ["layer {", "a: [1, 2", "a: 'open", "a: }", "a {" * 100, "5: 5", "a:"])
def test_a_broken_prototxt_names_its_file(text):
    with pytest.raises(BadInputError, match=r"solver\.prototxt is not valid prototxt"):
        proto(text)


def test_a_script_is_read_through_its_variables_and_past_its_comments():
    data = script().data
    assert (data["micro_batch_size"], data["save"], data["fp16"]) == (2, "/data/checkpoints", True)
    assert "bf16" not in data


def test_bash_hands_the_trainer_the_rewritten_flags(tmp_path):
    text = script().rewrite({"lr": 1e-5, "fp16": False, "bf16": True, "load": None, "seed": 4, "save": "/trial/out"})
    echoing = text.replace("torchrun", "echo")
    argv = subprocess.run(["bash", "-c", echoing], cwd=tmp_path, capture_output=True, text=True).stdout.split()
    assert [get_flag(argv, flag) for flag in ("--lr", "--seed", "--save")] == ["1e-05", "4", "/trial/out"]
    assert [has_flag(argv, flag) for flag in ("--bf16", "--fp16", "--load")] == [True, False, False]


@pytest.mark.parametrize(
    ("before", "values", "after"),
    [
        ("t --learning-rate=0.4 --x", {"learning_rate": 0.1}, "t --learning-rate=0.1 --x"),
        (
            "t --output_dir out/$(date +%s) --x",
            {"output_dir": "/o", "warmup_steps": 5},
            "t --output_dir /o --warmup_steps 5 --x",
        ),
        ('t --save "a b" --lr "$A"/x', {"save": "/o", "lr": 1}, "t --save /o --lr 1"),
        ('A="--lr 2"; t $A', {"lr": 1}, 'A="--lr 1"; t $A'),
        ("t --fp16 $MORE", {"fp16": False}, "t  $MORE"),
        ("t --fp16 true --bf16=0", {"fp16": False, "bf16": True}, "t --fp16 False --bf16=True"),
        (
            "[[ $p == --lr* ]]; case $1 in --lr) ;; esac; t --lr 2",
            {"lr": 1},
            "[[ $p == --lr* ]]; case $1 in --lr) ;; esac; t --lr 1",
        ),
    ],
)
def test_a_flag_keeps_its_spelling_and_its_neighbours(before, values, after):
    assert script(before).rewrite(values) == after


@pytest.mark.parametrize("value", ["a b", "$(id)", "a;b", 'a"b'])
def test_no_value_escapes_into_a_script(value):
    with pytest.raises(BadInputError, match="safely"):
        script().rewrite({"save": value})
