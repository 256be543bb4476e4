"""What is particular to each repo: the exact keys and flags, and what it forbids."""

from dataclasses import replace

import pytest

from tests.stacks.jobs import applied, edits_for, isolated, job_of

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
        (
            "mindyolo",
            {"optimizer__min_warmup_step": 1000},
            {"warmup": 0},
            {"optimizer.warmup_epochs": 0, "optimizer.min_warmup_step": 0},
        ),
        (
            "mindformers",
            {"train_dataset__data_loader__config__seed": 1},
            {"seed": 5},
            {"seed": 5, "train_dataset.data_loader.config.seed": 5},
        ),
        (
            "mindformers",
            {"use_legacy": False, "model__model_config__residual_dtype": "float16"},
            {"fp32_ops": ("layernorm", "residual")},
            {"model.model_config.fp32_residual_connection": True},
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
        ("mindcv", {}, {"loss_scale": 0.5}, "not below 1"),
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
        (
            "mindformers",
            {"model__model_config__use_flash_attention": True},
            {"fp32_ops": ("softmax",)},
            "its own softmax",
        ),
        ("megatron", {"fp16": False, "bf16": True}, {"fp32_ops": ("gradients",)}, "anyway"),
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
    edits = isolated(stack, job)
    assert stack.resolve(job).is_on(resume)
    assert not stack.resolve(applied(stack, job, edits)).is_on(resume)
    assert "from_checkpoint" in edits.notes[0]
    into_a_window = isolated(stack, replace(job, keeps_resume=True))
    assert stack.resolve(applied(stack, job, into_a_window)).is_on(resume)
    assert not into_a_window.notes


@pytest.mark.parametrize(
    ("stack", "own", "weights"),
    [
        ("mindformers", {"load_checkpoint": "pretrained"}, "load_checkpoint"),
        ("megatron", {"load": "pretrained", "finetune": True}, "load"),
    ],
)
def test_weights_to_fine_tune_are_kept(make, stack, own, weights):
    stack, job = make(stack, **own)
    assert stack.resolve(applied(stack, job, isolated(stack, job))).text(weights) == "pretrained"


@pytest.mark.parametrize(("iteration", "is_kept"), [("release", True), ("2000", False)])
def test_megatron_keeps_a_converted_checkpoint(make, tmp_path, iteration, is_kept):
    stack, job = make("megatron", load=str(tmp_path))
    (tmp_path / "latest_checkpointed_iteration.txt").write_text(iteration)
    assert ("load" not in isolated(stack, job).keys) == is_kept


@pytest.mark.parametrize(
    ("stack", "key"), [("mindocr", "system.device_id"), ("modelzoo", "device_id"), ("mindformers", "context.device_id")]
)
def test_a_trial_opens_the_first_of_its_own_cards(make, stack, key):
    stack, job = make(stack, **{key: 7})
    assert isolated(stack, job).keys[key] == 0


@pytest.mark.parametrize(
    ("stack", "own", "saved", "beside", "edits"),
    [
        (
            "mindcv",
            {"pretrained": True},
            "resnet50-3_625.ckpt",
            ["resnet50_best.ckpt", "optim_resnet50.ckpt"],
            {"ckpt_path": "{checkpoint}", "resume_opt": True, "pretrained": False},
        ),
        (
            "huggingface",
            {},
            "checkpoint-500",
            ["tmp-checkpoint-600", "runs"],
            ("--resume_from_checkpoint", "{checkpoint}"),
        ),
        (
            "megatron",
            {"finetune": True, "no_load_rng": True, "save": "saved"},
            "latest_checkpointed_iteration.txt",
            ["iter_0000100"],
            {"load": "saved", "finetune": False, "no_load_rng": False},
        ),
        (
            "megatron",
            {"no_save_rng": True, "ckpt_step": 5, "save": "saved"},
            "saved/latest_checkpointed_iteration.txt",
            [],
            {"load": "saved", "ckpt_step": None, "no_load_rng": True},
        ),
        (
            "mindformers",
            {"use_legacy": False, "data_skip_steps": 10},
            "checkpoint/iteration_00000100/common.json",
            [],
            {
                "load_checkpoint": "{out}/checkpoint",
                "load_ckpt_format": "safetensors",
                "resume_training": True,
                "data_skip_steps": None,
            },
        ),
        (
            "mindformers",
            {"callbacks": [{"type": "CheckpointMonitor", "checkpoint_format": "safetensors"}]},
            "checkpoint/rank_0/meta.json",
            ["checkpoint/rank_0/net_rank_0-1_2.safetensors"],
            {"load_checkpoint": "{out}/checkpoint", "load_ckpt_format": "safetensors", "resume_training": True},
        ),
    ],
)
def test_the_way_to_resume_is_preset(make, tmp_path, stack, own, saved, beside, edits):
    stack, job = make(stack, **own)
    for name in (saved, *beside):
        (tmp_path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "out" / name).touch()
    assert list(tmp_path.glob(stack.resume.checkpoint.format(out="out"))) == [tmp_path / "out" / saved]
    resumed = stack.resolve(job)
    resumed.update(stack.resume_for(resumed).settings)
    assert (resumed.keys or resumed.argv[len(job.argv) :]) == edits


@pytest.mark.parametrize(
    ("stack", "flags"), [("huggingface", "--save_only_model"), ("megatron", "--no-save-optim"), ("timm", "")]
)
def test_a_job_that_saves_no_optimizer_or_has_no_preset_does_not_resume(make, stack, flags):
    stack, job = make(stack, flags)
    assert stack.resume_for(stack.resolve(job)) is None


def test_mindcv_turns_dropping_off_by_removing_the_flag(make):
    stack, job = make("mindcv", "--drop_overflow_update False")
    assert stack.read(job)["drop_overflow"] is True
    assert edits_for(stack, job, drop_overflow=False).argv[-1] == "{config}"


def test_a_mindocr_option_stays_a_number_for_yaml(make):
    edits = edits_for(*make("mindocr", "-o scheduler.lr=0.1 system.seed=1"), lr=1e-5)
    assert edits.argv[-3:] == ("-o", "scheduler.lr=1.0e-05", "system.seed=1")


def test_full_precision_in_mindformers_leaves_no_part_in_half(make):
    stack, job = make("mindformers", model__model_config__use_flash_attention=True)
    model = applied(stack, job, edits_for(stack, job, amp_level="fp32")).config.get("model.model_config")
    assert set(model.values()) == {"TinyConfig", "float32", False}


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
