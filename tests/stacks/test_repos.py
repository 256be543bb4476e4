"""What is particular to each repo: the exact keys and flags, and what it forbids."""

import pytest

from tests.stacks.jobs import applied, edits_for, job_of

NORMS = "nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.LayerNorm"
SCALE = "runner_wrapper.scale_sense"
CONFIGS = {"megatron": "megatron.sh", "huggingface": "deepspeed.json", "nvcaffe": "solver.prototxt"}


@pytest.fixture
def make(tmp_path):
    return lambda stack, flags="", **keys: job_of(tmp_path, stack, CONFIGS.get(stack, f"{stack}.yaml"), flags, **keys)


@pytest.mark.parametrize(
    ("stack", "own", "changes", "keys"),
    [
        ("mindcv", {}, {"loss_scale": 1024}, {"loss_scale": 1024.0}),
        ("mindcv", {}, {"loss_scale": "none"}, {"loss_scale": 1.0}),
        (
            "mindcv",
            {},
            {"loss_scale": "dynamic"},
            {"loss_scale_type": "dynamic", "loss_scale": 65536.0, "drop_overflow_update": True},
        ),
        ("mindcv", {}, {"fp32_ops": ("Softmax",)}, {"amp_cast_list": f"[{NORMS}, nn.Softmax]"}),
        (
            "mindcv",
            {"amp_cast_list": "[nn.LayerNorm, nn.GELU]"},
            {"fp32_ops": ("GELU", "Softmax")},
            {"amp_cast_list": "[nn.LayerNorm, nn.GELU, nn.Softmax]"},
        ),
        ("mindcv", {"amp_cast_list": "[nn.GELU]"}, {"amp_level": "O1"}, {"amp_cast_list": None, "amp_level": "O1"}),
        ("mindyolo", {}, {"drop_overflow": True}, {"overflow_still_update": False}),
        (
            "mindyolo",
            {"ms_loss_scaler": "none"},
            {"loss_scale": 8},
            {"ms_loss_scaler": "static", "ms_loss_scaler_value": 8.0},
        ),
        ("mindocr", {"loss_scaler__type": "dynamic"}, {"loss_scale": 512}, {"loss_scaler.type": "static"}),
        ("mindformers", {}, {"loss_scale": 1024}, {SCALE: 1024.0}),
        (
            "mindformers",
            {"runner_wrapper__scale_sense": 1.0},
            {"loss_scale": "dynamic", "loss_scale_window": 100},
            {
                SCALE: {
                    "type": "DynamicLossScaleUpdateCell",
                    "loss_scale_value": 65536,
                    "scale_factor": 2,
                    "scale_window": 100,
                }
            },
        ),
        (
            "mindformers",
            {"lr_schedule__warmup_ratio": 0.1},
            {"warmup": 200},
            {"lr_schedule.warmup_ratio": None, "lr_schedule.warmup_steps": 200},
        ),
        ("modelzoo", {}, {"loss_scale": "dynamic"}, {"is_dynamic_loss_scale": 1, "loss_scale": 1}),
        ("modelzoo", {}, {"loss_scale": 1024.0, "lr": 0.01}, {"loss_scale": 1024, "learning_rate": 0.01}),
        ("modelzoo", {"net_name": "resnet50", "lr_max": 0.8}, {"lr": 0.4}, {"lr_max": 0.4}),
        ("modelzoo", {"net_name": "resnet101", "lr_max": 0.8}, {"lr": 0.4}, {"lr": 0.4}),
        ("megatron", {}, {"warmup": 0.1}, {"lr_warmup_fraction": 0.1, "lr_warmup_iters": None}),
        ("huggingface", {}, {"loss_scale_start": 1024}, {"fp16.initial_scale_power": 10}),
        ("huggingface", {"fp16__loss_scale": 128}, {"loss_scale": "dynamic"}, {"fp16.loss_scale": 0}),
        ("huggingface", {}, {"amp_level": "bf16"}, {"fp16.enabled": False, "bf16.enabled": True}),
    ],
)
def test_keys_written(make, stack, own, changes, keys):
    assert repr(edits_for(*make(stack, **own), **changes).keys) == repr(keys)  # 1024 is not 1024.0 to every repo


@pytest.mark.parametrize(
    ("stack", "own", "changes", "reason"),
    [
        ("mindcv", {"drop_overflow_update": True}, {"loss_scale": "dynamic", "drop_overflow": False}, "always drops"),
        ("mindcv", {}, {"loss_scale": 0.5}, "below 1"),
        ("mindcv", {}, {"loss_scale": "big"}, "is a number"),
        ("mindcv", {}, {"loss_scale_start": 1024}, "unless the loss scale is dynamic"),
        ("mindcv", {}, {"loss_scale": "dynamic", "loss_scale_start": 65536}, "anyway"),
        ("mindcv", {}, {"amp_level": "fp16"}, "amp levels are"),
        ("mindcv", {}, {"amp_level": "O1", "fp32_ops": ("Softmax",)}, "only at O2"),
        ("mindcv", {}, {"fp32_ops": ("print(1)",)}, "name of a cell class"),
        ("mindcv", {"loss_scale_type": "auto", "ema": False}, {"fp32_ops": ("GELU",)}, "`auto`"),
        ("mindcv", {"scheduler": "one_cycle", "warmup_epochs": 0}, {"warmup": 5}, "no warm-up"),
        ("mindcv", {"opt": "lamb", "ema": False, "loss_scale": 1}, {"loss_scale": 128}, "Lamb"),
        ("mindcv", {}, {"warmup": 100}, "whole run"),
        ("mindcv", {}, {"lr": 1e-7}, "final LR"),
        ("mindyolo", {}, {"fp32_ops": ("Softmax",)}, "only `loss`"),
        ("mindformers", {}, {"fp32_ops": ("layernorm", "residual")}, "has a dtype only for"),
        ("modelzoo", {"is_dynamic_loss_scale": None}, {"loss_scale": "dynamic"}, "only a fixed"),
        ("megatron", {}, {"amp_level": "fp32", "fp32_ops": ("residual",)}, "need fp16 or bf16"),
        ("megatron", {}, {"amp_level": "bf16", "loss_scale": 1024}, "only fp16"),
        ("megatron", {"fp16": False, "bf16": True, "reuse_fp32_param": True}, {"amp_level": "fp32"}, "needs bf16"),
        ("huggingface", {}, {"loss_scale_start": 1000}, "power of two"),
    ],
)
def test_forbidden(make, stack, own, changes, reason):
    stack, job = make(stack, **own)
    assert reason in stack.forbids(job, changes)


@pytest.mark.parametrize(
    ("stack", "flags", "own", "resume"),
    [
        ("mindcv", "--resume_opt --ckpt_path net-3_10.ckpt", {}, "ckpt_path"),
        ("mindocr", "", {"model__resume": "old.ckpt"}, "model.resume"),
        ("mindformers", "--resume_training True --load_checkpoint old", {}, "load_checkpoint"),
        ("modelzoo", "", {"resume_ckpt": "old.ckpt"}, "resume_ckpt"),
        ("megatron", "", {}, "load"),
        ("huggingface", "--resume_from_checkpoint old", {}, "resume_from_checkpoint"),
        ("timm", "", {"resume": "old.pth"}, "resume"),
    ],
)
def test_a_trial_never_resumes_and_says_so(make, stack, flags, own, resume):
    stack, job = make(stack, flags, **own)
    edits = stack.isolate(job)
    assert stack.settings(job).is_on(resume)
    assert not stack.settings(applied(stack, job, edits)).is_on(resume)
    assert "from_checkpoint" in edits.notes[0]


@pytest.mark.parametrize(
    ("stack", "own", "weights"),
    [
        ("mindformers", {"load_checkpoint": "pretrained"}, "load_checkpoint"),
        ("megatron", {"load": "pretrained", "finetune": True}, "load"),
    ],
)
def test_weights_to_fine_tune_are_kept(make, stack, own, weights):
    stack, job = make(stack, **own)
    assert stack.settings(applied(stack, job, stack.isolate(job))).text(weights) == "pretrained"


@pytest.mark.parametrize(("iteration", "is_kept"), [("release", True), ("2000", False)])
def test_megatron_keeps_a_converted_checkpoint(make, tmp_path, iteration, is_kept):
    stack, job = make("megatron", load=str(tmp_path))
    (tmp_path / "latest_checkpointed_iteration.txt").write_text(iteration)
    assert ("load" not in stack.isolate(job).keys) == is_kept


def test_mindcv_turns_dropping_off_by_removing_the_flag(make):
    stack, job = make("mindcv", "--drop_overflow_update False")
    assert stack.read(job)["drop_overflow"] is True
    assert edits_for(stack, job, drop_overflow=False).argv[-1] == "{config}"


def test_a_mindocr_option_stays_a_number_for_yaml(make):
    edits = edits_for(*make("mindocr", "-o scheduler.lr=0.1 system.seed=1"), lr=1e-5)
    assert edits.argv[-3:] == ("-o", "scheduler.lr=1.0e-05", "system.seed=1")


def test_full_precision_in_mindformers_leaves_no_part_in_half(make):
    stack, job = make("mindformers")
    model = applied(stack, job, edits_for(stack, job, amp_level="fp32")).config.get("model.model_config")
    assert set(model.values()) == {"TinyConfig", "float32"}


def test_a_switch_goes_without_the_argument_after_it(make):
    assert edits_for(*make("timm", "--amp /data"), amp_level="fp32").argv[-2:] == ("{config}", "/data")


def test_deepspeed_and_the_trainer_get_the_same_lr(make):
    edits = edits_for(*make("huggingface", "--learning_rate 3e-5"), lr=1e-5)
    assert (edits.keys, edits.argv[-1]) == ({"optimizer.params.lr": 1e-5}, "1e-05")


def test_a_value_fixed_in_a_deepspeed_file_that_we_cannot_edit_is_not_offered(tmp_path):
    stack, job = job_of(tmp_path, "huggingface", None, "--deepspeed deepspeed.json", command="python run.py")
    assert "optimizer.params.lr" in stack.why_not(job, "lr")
    assert stack.why_not(job, "warmup") is None


def test_megatron_flags_hidden_in_a_script_are_not_offered(tmp_path):
    stack, job = job_of(tmp_path, "megatron", command="bash megatron.sh")
    assert stack.knobs_for(job) == ("overflow_mode",)


def test_saturation_mode_in_torch_npu_takes_two_variables(make):
    env = edits_for(*make("timm"), overflow_mode="SATURATION_MODE").env
    assert env == {"INF_NAN_MODE_ENABLE": "0", "INF_NAN_MODE_FORCE_DISABLE": "1"}
