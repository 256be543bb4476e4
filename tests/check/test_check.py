"""Configs are compared by what they mean."""

import json
import shutil
from dataclasses import replace

import pytest
import yaml
from typer.testing import CliRunner

from autotune import check, stacks
from autotune.cli.main import app
from autotune.core.errors import BadInputError
from autotune.stacks.repos import mindcv
from autotune.target import load_target
from tests.stacks.jobs import SAMPLES, applied, edits_for
from tests.support.project import autotune

CONFIGS = {
    "caffe": "solver.prototxt",
    "nvcaffe": "solver.prototxt",
    "megatron": "megatron.sh",
    "huggingface": "huggingface.json",
}


def side(stack, config=None, **keys):
    """A sample config with `keys` (`__` for a dot) changed."""
    return stack, config or CONFIGS.get(stack, f"{stack}.yaml"), {k.replace("__", "."): v for k, v in keys.items()}


@pytest.fixture
def write(tmp_path):
    def place(folder, stack, name, keys):
        shutil.copytree(SAMPLES, tmp_path / folder, dirs_exist_ok=True)
        path = tmp_path / folder / name
        path.write_text(stacks.load_config(path, stacks.STACKS[stack]).rewrite(keys))
        return {"stack": stack, "config": f"{folder}/{name}"}

    def write(port, reference=None, *, cards=8, gpus=8, flags=""):
        trial = {"command": f"{stacks.STACKS[port[0]].command} {flags}", "resources": {"NPU": cards}, "workdir": "port"}
        goal = {"metric": "accuracy", "mode": "max", "value": 70, "tolerance": 1}
        if reference:
            goal |= place("gpu", *reference) | {"devices": gpus}
        path = tmp_path / "target.yaml"
        path.write_text(yaml.safe_dump({"reference": goal, "trial": trial | place("port", *port)}))
        return path

    return write


def found(path):
    return {mismatch.kind: mismatch.evidence for mismatch in check.compare(load_target(path))}


@pytest.mark.parametrize("stack", [name for name in stacks.STACKS if name != "kit"])
def test_a_config_matches_itself(write, stack):
    comparison = check.examine(load_target(write(side(stack), side(stack))))
    assert not comparison.mismatches
    assert {"global batch", "effective LR", "warm-up", "LR schedule", "loss scale"} <= set(comparison.same)


def test_the_same_prototxt_is_64_in_caffe_and_8_in_nvcaffe(write):
    done = CliRunner().invoke(app, ["check", str(write(side("nvcaffe"), side("caffe"))), "--json"])
    (finding,) = json.loads(done.stdout)["findings"]
    assert (done.exit_code, finding["kind"]) == (1, "global-batch")
    assert "is 64 (batch_size 8 is per GPU" in finding["evidence"]
    assert "but 8 (batch_size 8 is global" in finding["evidence"]


def test_the_two_caffes_agree_on_one_gpu_or_with_iter_size(write):
    assert not found(write(side("nvcaffe"), side("caffe"), cards=1, gpus=1))
    assert not found(write(side("nvcaffe", iter_size=8), side("caffe")))


def test_a_missing_net_is_bad_input(write):
    with pytest.raises(BadInputError, match=r"no file gone\.prototxt"):
        found(write(side("nvcaffe"), side("caffe", net="gone.prototxt")))


def test_alexnet_divides_twice_on_imagenet(write):
    findings = found(write(side("modelzoo", is_dynamic_loss_scale=1, loss_scale=1024)))
    assert list(findings) == ["divided-twice"]
    assert "1024 times too small" in findings["divided-twice"]
    assert not found(write(side("modelzoo", is_dynamic_loss_scale=1, loss_scale=1)))
    assert "divided-twice" in found(write(side("modelzoo"), flags="--is_dynamic_loss_scale=1"))


def test_alexnet_multiplies_the_lr_and_ignores_the_scale_on_cifar(write):
    findings = found(write(side("modelzoo", dataset_name="cifar10", is_dynamic_loss_scale=1)))
    assert list(findings) == ["lr-multiplied", "ignored-setting"]
    assert "0.04 × 8 devices = 0.32" in findings["lr-multiplied"]
    assert "ignores the loss scale" in findings["ignored-setting"]
    assert not found(write(side("modelzoo", dataset_name="cifar10", loss_scale=None), cards=1))


DIVIDES = (
    "import mindspore\nopt = nn.SGD(weights(net), config.learning_rate, loss_scale=config.loss_scale)\nModel(net)\n"
)


@pytest.mark.parametrize(
    ("script", "keys", "kinds"),
    [
        (DIVIDES, {"is_dynamic_loss_scale": 1}, ["divided-twice"]),
        (f"config.loss_scale = 1\n{DIVIDES}", {"is_dynamic_loss_scale": 1}, []),
        ("import mindspore\nModel(net)", {"is_dynamic_loss_scale": 1}, []),
        (f"{DIVIDES}FixedLossScaleManager(scale, drop_overflow_update=True)", {}, ["divided-twice"]),
        (DIVIDES, {"dataset_name": "cifar10"}, ["ignored-setting"]),
    ],
)
def test_the_users_own_copy_of_a_modelzoo_script_has_the_last_word(write, script, keys, kinds):
    path = write(side("modelzoo", **keys))
    (path.parent / "port/train.py").write_text(script)
    assert list(found(path)) == kinds


# The timm sample in mindcv's words: the LR is scaled by the root of 512 / 256, and accumulation makes up the batch.
PORTED = {"lr": 0.00283, "gradient_accumulation_steps": 2, "loss_scale_type": "dynamic", "drop_overflow_update": True}


@pytest.mark.parametrize(
    ("change", "kinds"),
    [
        ({}, []),
        ({"lr": "2.83e-3", "scheduler": "warmup_cosine_decay", "batch_size": 64, "gradient_accumulation_steps": 1}, []),
        ({"gradient_accumulation_steps": 1}, ["global-batch"]),
        ({"distribute": False}, ["global-batch", "not-distributed"]),
        ({"lr": 0.002}, ["lr"]),
        ({"scheduler": "step_decay"}, ["schedule"]),
        ({"decay_epochs": 50}, ["schedule"]),
        ({"min_lr": 0.001}, ["schedule"]),
        ({"epoch_size": 200, "decay_epochs": 196}, ["length"]),
        ({"warmup_epochs": 0, "decay_epochs": 100}, ["warmup"]),
        ({"weight_decay": 0.005}, ["weight-decay"]),
        ({"opt": "adam"}, ["optimizer"]),
        ({"ema": False}, ["ema"]),
        ({"ema_decay": 0.9999}, ["ema"]),
        ({"amp_level": "O3"}, ["amp-level"]),
        ({"loss_scale_type": "fixed"}, ["loss-scale"]),
    ],
)
def test_timm_against_mindcv(write, change, kinds):
    assert list(found(write(side("mindcv", **PORTED | change), side("timm")))) == kinds


def test_a_flag_beats_the_config(write):
    assert list(found(write(side("mindcv"), side("mindcv"), flags="--batch_size 4"))) == ["global-batch"]
    assert not found(write(side("mindcv"), side("mindcv"), cards=4, flags="--batch_size 64"))


def test_megatron_against_mindformers(write):
    reference = side("megatron", lr=2e-5, global_batch_size=24, weight_decay=0)
    assert not found(write(side("mindformers"), reference))
    assert not found(write(side("mindformers", lr_schedule__warmup_ratio=0.008), reference))  # 40 steps of 5000
    assert list(found(write(side("mindformers", lr_schedule__warmup_ratio=0.03), reference))) == ["warmup"]
    pipelined = found(write(side("mindformers", parallel_config__pipeline_stage=2), reference))
    assert "but 128 (" in pipelined["global-batch"]


def test_deepspeeds_json_alone_settles_only_what_it_states(write):
    reference = side("huggingface", "deepspeed.json", train_batch_size=32)
    comparison = check.examine(load_target(write(side("huggingface", weight_decay=0.1), reference)))
    assert not comparison.mismatches
    assert {"weight decay", "warm-up"} <= set(comparison.unknown)
    assert {"global batch", "effective LR", "amp level"} <= set(comparison.same)


def test_mindyolo_scales_weight_decay_with_the_batch(write):
    assert list(found(write(side("mindyolo"), side("mindyolo"), cards=4))) == ["global-batch", "weight-decay"]


@pytest.mark.parametrize(
    ("port", "flags", "kind"),
    [
        (side("mindcv"), "--drop_overflow_update False", "misread-setting"),
        (side("mindcv", loss_scale_type="dynamic"), "", "refused"),
        (side("mindcv", amp_cast_list="[nn.Softmax]"), "", "norms-in-fp16"),
        (side("mindyolo", optimizer__loss_scale=512.0), "", "divided-twice"),
        (side("mindocr", loss_scaler__type="fixed"), "", "refused"),
        (side("mindocr"), "-o common.batch_size=4", "ignored-setting"),
        (side("mindformers", lr_schedule__warmup_ratio=0), "", "ignored-setting"),
        (side("megatron", bf16=True), "", "refused"),
        (side("huggingface", "deepspeed.json"), "--learning_rate 1e-4", "refused"),
        (side("mindyolo", is_parallel=None), "", "not-distributed"),
        (side("modelzoo", run_distribute=False), "", "not-distributed"),
        (side("modelzoo", run_distribute=True, device_num=1), "", "card-count"),
        (side("mindformers", parallel_config__pipeline_stage=2), "", "card-count"),
        (side("timm"), "--device npu", "unscaled-fp16"),
    ],
)
def test_a_pitfall_needs_no_reference_config(write, port, flags, kind):
    assert list(found(write(port, flags=flags))) == [kind]


def test_a_reference_from_an_unknown_repo_is_not_read_as_defaults(write):
    path = write(side("mindcv"), side("mindcv"))
    (path.parent / "gpu/mindcv.yaml").write_text("solver: {rate: 0.1}\nloader: {size: 8}\n")
    target = yaml.safe_load(path.read_text())
    del target["reference"]["stack"]
    path.write_text(yaml.safe_dump(target))
    comparison = check.examine(load_target(path))
    assert not comparison.mismatches
    assert "not compared" in comparison.notes[0]


def test_what_would_waste_a_run_is_pointed_out(write):
    def cautions(port, **options):
        return " ".join(check.cautions(load_target(write(port, **options))))

    assert not cautions(side("mindcv", distribute=False), cards=1)
    assert "no launcher" in cautions(side("mindcv"), cards=1)
    assert "val_while_train" in cautions(side("mindcv", val_while_train=False))
    assert "run_eval" in cautions(side("modelzoo", run_eval=False))
    assert "no metric" not in cautions(side("modelzoo")) + cautions(side("modelzoo", run_eval=True))
    assert "do_eval" in cautions(side("mindformers"))


def test_exit_0_when_all_is_well_and_2_on_a_bad_target(write):
    path = write(side("mindcv"), side("mindcv"))
    done = CliRunner().invoke(app, ["check", str(path)])
    assert (done.exit_code, "No mismatch" in done.stdout) == (0, True)
    path.write_text(path.read_text().replace("tolerance", "tolerence"))
    done = autotune("check", path, "--json")
    assert (done.returncode, done.stdout, "tolerance" in done.stderr) == (2, "", True)


DROPS = f"{DIVIDES}FixedLossScaleManager(config.loss_scale, drop_overflow_update=True)\nconfig.is_dynamic_loss_scale"


@pytest.mark.parametrize(
    ("port", "flags", "changes"),
    [
        (side("modelzoo", is_dynamic_loss_scale=1), "", {"optimizer_scale": 1}),
        (side("modelzoo"), "--is_dynamic_loss_scale=1 --loss_scale=64", {"optimizer_scale": 1}),
        (side("modelzoo"), "", {"loss_scale": "dynamic"}),
        (side("modelzoo", is_dynamic_loss_scale=None), "", {"loss_scale": 1}),
        (side("mindyolo", optimizer__loss_scale=512.0), "", {"optimizer_scale": 1}),
        (side("mindcv"), "--drop_overflow_update False", {"drop_overflow": False}),
        (side("mindcv", loss_scale_type="dynamic"), "", {"drop_overflow": True}),
        (side("mindcv", amp_cast_list="[nn.GELU]"), "", {"fp32_ops": ("GELU", *mindcv.NORMS)}),
        (side("mindformers", lr_schedule__warmup_ratio=0, lr_schedule__warmup_steps=30), "", {"warmup": 30}),
        (side("timm"), "--device npu", {"amp_level": "bf16"}),
    ],
)
def test_a_pitfall_carries_a_recipe_after_which_it_is_gone(write, port, flags, changes):
    path = write(port, flags=flags)
    (path.parent / "port/train.py").write_text(DROPS)
    target = load_target(path)
    (cure,) = check.cures(target)
    assert dict(cure.changes) == changes
    cured = applied(target.stack, target.job, edits_for(target.stack, target.job, **changes))
    assert not check.compare(replace(target, wiring=replace(target.wiring, job=cured)))


def test_a_script_that_drops_overflowed_steps_is_given_no_fixed_scale(write):
    path = write(side("modelzoo", is_dynamic_loss_scale=1))
    (path.parent / "port/train.py").write_text(DROPS)
    target, done = load_target(path), CliRunner().invoke(app, ["check", str(path), "--json"])
    (finding,) = json.loads(done.stdout)["findings"]
    assert finding["evidence"].endswith("Set loss_scale to 1.")  # turning the dynamic scale off would not help
    assert finding["recipe"] == {"optimizer_scale": 1}
    assert check.cures(target)[0].reason == "the gradient is divided twice"
    assert "twice" in target.forbids(target.start | {"loss_scale": 128})


def test_the_references_lr_is_a_cure_unless_the_batch_differs_too(write):
    (cure,) = check.cures(load_target(write(side("mindcv", lr=0.02), side("mindcv"))))
    assert dict(cure.changes) == {"lr": 0.002}
    assert not check.cures(load_target(write(side("mindcv", lr=0.02), side("mindcv"), gpus=4)))


def test_what_rests_on_an_unknown_number_of_gpus_is_not_called_the_same(write):
    comparison = check.examine(load_target(write(side("timm"), side("timm"), gpus=None)))
    assert {"global batch", "effective LR"} <= set(comparison.unknown)
    assert "weight decay" in comparison.same


def test_configs_that_were_not_compared_are_not_said_to_match(write):
    path = write(side("mindcv"), side("mindcv"))
    path.write_text(path.read_text().replace("stack: mindcv", "stack: kit"))
    assert "Nothing was compared" in CliRunner().invoke(app, ["check", str(path)]).stdout
