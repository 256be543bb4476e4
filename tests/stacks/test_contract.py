"""What every stack must do, whether its values sit in the config or in the command."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from autotune import stacks
from autotune.check.repo_setups import setup_of
from autotune.logs import FORMAT_NAMES
from tests.stacks.jobs import SAMPLES, applied, edits_for, isolated, job_of

SPACES = Path(__file__).parents[2] / "search_spaces"
KNOBS = ("amp_level", "fp32_ops", "loss_scale", "lr", "warmup")


@dataclass
class Case:
    stack: str
    config: str | None
    lr: float
    output: str  # the setting that says where checkpoints go
    flags: str = ""
    command: str | None = None


MEGATRON = "--micro-batch-size 2 --train-iters 5000 --lr 2e-4 --fp16 --loss-scale 512 --save ck --load ck"
TRAINER = "--learning_rate 3e-5 --fp16 --max_steps 1000 --warmup_ratio 0.05 --output_dir results"
CASES = {
    "mindcv": Case("mindcv", "mindcv.yaml", 0.002, "ckpt_save_dir"),
    "mindcv flags": Case(
        "mindcv",
        "mindcv.yaml",
        0.004,
        "ckpt_save_dir",
        "--lr=0.004 --amp_level O2 --loss_scale 64 --ema --drop_overflow_update True --seed 3 --ckpt_save_dir ck",
    ),
    "mindyolo": Case("mindyolo", "mindyolo.yaml", 0.02, "save_dir"),
    "mindyolo flags": Case(
        "mindyolo", "mindyolo.yaml", 0.02, "save_dir", "--ms_loss_scaler dynamic --ema True --save_dir ck"
    ),
    "mindocr": Case("mindocr", "mindocr.yaml", 0.002, "train.ckpt_save_dir"),
    "mindocr options": Case(
        "mindocr",
        "mindocr.yaml",
        0.0001,
        "train.ckpt_save_dir",
        "-o scheduler.lr=0.0001 loss_scaler.type=dynamic train.ema=True train.ckpt_save_dir=ck",
    ),
    "mindformers": Case("mindformers", "mindformers.yaml", 2e-5, "output_dir"),
    "mindformers launcher": Case(
        "mindformers",
        "mindformers.yaml",
        1e-4,
        "output_dir",
        command="bash scripts/msrun_launcher.sh 'run_mindformer.py --config {config} --seed 3 --output_dir ck "
        "--options lr_schedule.learning_rate=1e-4 --lr_schedule.warmup_ratio 0.05' 8",
    ),
    "modelzoo": Case("modelzoo", "modelzoo.yaml", 0.04, "ckpt_path"),
    "modelzoo flags": Case("modelzoo", "modelzoo.yaml", 0.1, "ckpt_path", "--learning_rate=0.1 --loss_scale=64"),
    "megatron script": Case("megatron", "megatron.sh", 2e-4, "save"),
    "megatron flags": Case("megatron", None, 2e-4, "save", MEGATRON, "torchrun pretrain_gpt.py"),
    "huggingface": Case("huggingface", "huggingface.json", 3e-5, "output_dir"),
    "huggingface flags": Case("huggingface", None, 3e-5, "output_dir", TRAINER, "python run.py"),
    "deepspeed": Case("huggingface", "deepspeed.json", 3e-5, "output_dir", TRAINER, "run.py --deepspeed {config}"),
    "timm": Case("timm", "timm.yaml", 0.002 * 2**0.5, "output"),
    "timm flags": Case("timm", "timm.yaml", 0.01, "output", "--amp /data --lr 0.01 --model-ema --output ck"),
    "caffe": Case("caffe", "solver.prototxt", 0.02, "snapshot_prefix"),
    "nvcaffe": Case("nvcaffe", "solver.prototxt", 0.02, "snapshot_prefix"),
}


@pytest.fixture(params=CASES.values(), ids=CASES)
def case(request):
    return request.param


@pytest.fixture
def pair(case, tmp_path):
    return job_of(tmp_path, case.stack, case.config, case.flags, command=case.command)


def default_space(stack):
    return yaml.safe_load((SPACES / f"{stack.name}.yaml").read_text())


def single_changes(stack, start):
    for knob, dimension in default_space(stack).items():
        if knob not in start:
            continue
        if "subset_of" in dimension:
            values = [(*start[knob], name) for name in dimension["subset_of"] if name not in start[knob]]
        else:
            values = dimension.get("choices") or [start[knob] * dimension[end] for end in ("low", "high")]
        needs = {"loss_scale": "dynamic"} if knob.startswith("loss_scale_") else {}
        yield from ({**needs, knob: value} for value in values if value != start[knob])


def test_every_stack_but_the_kit_has_a_case():
    assert {case.stack for case in CASES.values()} | {"kit"} == set(stacks.STACKS)


def test_the_starting_lr_is_the_one_that_takes_effect(case, pair):
    stack, job = pair
    assert stack.read(job)["lr"] == pytest.approx(case.lr)


def test_the_users_own_recipe_is_allowed_and_changes_nothing(pair):
    stack, job = pair
    start = stack.read(job)
    edits = edits_for(stack, job)
    assert stack.forbids(job, start) is None
    assert (edits.keys, edits.argv, edits.env) == ({}, job.argv, {})


def test_each_value_of_the_default_space_reads_back_and_disturbs_no_other_knob(pair):
    stack, job = pair
    start, written = stack.read(job), set()
    follows = {
        "amp_level": {"fp32_ops", "loss_scale", "loss_scale_start", "loss_scale_window"},
        "loss_scale": {"loss_scale_start", "loss_scale_window", "drop_overflow"},
    }
    for changes in single_changes(stack, start):
        if stack.forbids(job, changes):
            continue
        after = stack.read(applied(stack, job, edits_for(stack, job, **changes)))
        written |= set(changes)
        if 0 < changes.get("warmup", 0) < 1 and after["warmup"] >= 1:
            changes["warmup"] *= 1000  # written as steps of max_steps
        free = {knob for changed in changes for knob in follows.get(changed, ())} - set(changes)
        expected = {knob: value for knob, value in (start | changes).items() if knob not in free}
        if "fp32_ops" in changes:
            expected["fp32_ops"], after["fp32_ops"] = set(changes["fp32_ops"]), set(after["fp32_ops"])
        assert {knob: after[knob] for knob in expected} == expected, changes
    assert written >= set(start) & set(KNOBS)


def test_a_seed_arrives(pair):
    stack, job = pair
    if stack.why_not(job, "seed"):
        assert "code" in stack.why_not(job, "seed")
    else:
        seeded = applied(stack, job, edits_for(stack, job, seed=12345))
        assert stack.bindings["seed"].read(stack.resolve(seeded)) == 12345


def test_isolation_moves_the_output_and_keeps_the_recipe(case, pair):
    stack, job = pair
    trial = applied(stack, job, isolated(stack, job))
    assert stack.resolve(trial).text(case.output).startswith(("{out}", "/trial/out"))
    assert stack.read(trial) == stack.read(job)


def test_each_knob_is_settable_or_says_why_not(pair):
    stack, job = pair
    for knob in KNOBS:
        assert (knob in stack.knobs_for(job)) != bool(stack.why_not(job, knob))


@pytest.mark.parametrize(("name", "config"), sorted({(c.stack, c.config) for c in CASES.values() if c.config}))
def test_its_config_is_recognised(name, config):
    twin = stacks.STACKS[name] if name == "nvcaffe" else None  # one prototxt suits both Caffes
    assert stacks.recognise(stacks.load_config(SAMPLES / config), prefer=twin).name == name


def test_a_healthy_job_has_a_batch(pair):
    stack, job = pair
    assert setup_of(stack, job).batch.value >= 8


@pytest.mark.parametrize("name", [name for name in stacks.STACKS if name != "kit"])
def test_its_space_log_format_and_refusals_exist(name):
    stack = stacks.STACKS[name]
    assert set(default_space(stack)) <= set(stack.bindings)
    assert name in FORMAT_NAMES
    assert not any(re.search(refusal, "ValueError: something else") for refusal in stack.refusals)


def test_an_unknown_config_is_not_guessed_at(tmp_path):
    (tmp_path / "own.yaml").write_text("lr: 0.1\nepochs: 3\nbatch_size: 8\nmodel: mine\namp_level: O2\nopt: sgd\n")
    assert stacks.recognise(stacks.load_config(tmp_path / "own.yaml")) is None
