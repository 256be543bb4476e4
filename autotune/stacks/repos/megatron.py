"""NVIDIA's Megatron-LM and Ascend's MindSpeed: flags, in the command or in a shell script named as the config."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain

from autotune.commands.flag_script import FlagScript
from autotune.core.recipe import AMP_LEVEL, FP32_OPS, LR, OVERFLOW_MODE, SEED, WARMUP, Recipe, Value
from autotune.core.space import names_in
from autotune.stacks import knobs, switches
from autotune.stacks.knobs import Dynamic, Fixed, Policy, scale_knobs
from autotune.stacks.resolved_args import ResolvedArgs, Syntax, as_number, dashed
from autotune.stacks.stack import Resume, Stack

_PARTS = {
    "softmax": "attention_softmax_in_fp32",
    "gradients": "accumulate_allreduce_grads_in_fp32",
    "residual": "fp32_residual_connection",
}
WARMUPS = ("lr_warmup_fraction", "lr_warmup_iters", "lr_warmup_samples")
_LOADS_LESS = ("finetune", "no_load_optim", "load_main_params_from_ckpt")
_SAVES_LESS = ("no_save_optim", "lora_ckpt_filter")  # The second saves only MindSpeed's adapters.
_SWITCHES = (
    *("fp16", "bf16", "no_load_rng", "no_save_rng", "fp16_lm_cross_entropy", "reuse_fp32_param"),
    *chain(_LOADS_LESS, _SAVES_LESS, _PARTS.values(), *switches.SETTINGS.values()),
)


def hidden_flags(args: ResolvedArgs) -> str | None:
    runs_script = args.job.training.script or args.job.training.trainer.endswith(".sh")
    if runs_script and not args.first("lr", "micro_batch_size", "fp16", "bf16"):
        return "the flags are inside a shell script: name it as trial.config, and run `bash {config}`"
    return None


def read_level(args: ResolvedArgs) -> str:
    return next(filter(args.is_on, ("fp16", "bf16")), "fp32")


def _write_level(args: ResolvedArgs, level: Value, recipe: Recipe) -> None:
    for half in ("fp16", "bf16"):
        args.set(half, level == half)
    if level != "fp16":
        args.set("fp16_lm_cross_entropy", False)
    if level == "fp32":
        args.set(_PARTS["residual"], False)


def _read_fp32(args: ResolvedArgs) -> tuple[str, ...]:
    return tuple(part for part, switch in _PARTS.items() if args.is_on(switch))


def _write_fp32(args: ResolvedArgs, names: Value, recipe: Recipe) -> None:
    for part, switch in _PARTS.items():
        args.set(switch, part in names_in(names))


def read_scale(args: ResolvedArgs) -> Policy:
    if scale := args.number("loss_scale"):
        return Fixed(scale)
    if args.is_on("fp16"):
        return Dynamic(args.number("initial_loss_scale"), args.number("loss_scale_window"))
    return Fixed(1)


def _write_scale(args: ResolvedArgs, policy: Policy) -> None:
    args.set("loss_scale", policy.scale if isinstance(policy, Fixed) else None)
    if isinstance(policy, Dynamic):
        for name, value in (("initial_loss_scale", policy.start), ("loss_scale_window", policy.window)):
            if value:
                args.set(name, value)


def unit(args: ResolvedArgs) -> str:
    return "samples" if args.has("train_samples") else "iters"


def read_warmup(args: ResolvedArgs) -> Value:
    return next(filter(None, map(args.number, WARMUPS)), 0)


def _write_warmup(args: ResolvedArgs, value: Value, recipe: Recipe) -> None:
    amount = as_number(value) or 0
    chosen = WARMUPS[0] if 0 < amount < 1 else f"lr_warmup_{unit(args)}"
    for name in WARMUPS:  # Megatron refuses any two together
        args.set(name, None if name != chosen else amount if 0 < amount < 1 else round(amount))


def _weights_to_fine_tune(args: ResolvedArgs) -> object:
    """`--load`, unless it resumes. A checkpoint that was converted is marked as a release, or as step 1."""
    tracker = args.job.workdir / args.text("load") / "latest_checkpointed_iteration.txt"
    converted = tracker.is_file() and tracker.read_bytes().strip() in (b"release", b"1")
    only_weights = converted or args.is_on("finetune") or args.is_on("no_load_optim")
    return args.get("load") if only_weights and args.text("load") != args.text("save") else None


def _rules(args: ResolvedArgs, recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    if FP32_OPS in changed:
        if set(names_in(recipe[FP32_OPS])) - set(_PARTS):
            yield f"Megatron can keep only these in fp32: {', '.join(_PARTS)}"
        added = set(names_in(recipe[FP32_OPS])) - set(_read_fp32(args))
        if recipe[AMP_LEVEL] == "bf16" and "gradients" in added:
            yield "under bf16, Megatron keeps the gradients in fp32 anyway"
        if recipe[AMP_LEVEL] == "fp32":
            yield "Megatron's fp32 switches need fp16 or bf16"
    if args.is_on("reuse_fp32_param") and recipe[AMP_LEVEL] != "bf16":
        yield "MindSpeed's --reuse-fp32-param needs bf16"
    yield from knobs.fp16_scale_rules(recipe, changed)


_FLAGS = {
    AMP_LEVEL: knobs.Knob(read_level, _write_level),
    FP32_OPS: knobs.Knob(_read_fp32, _write_fp32),
    **scale_knobs(read_scale, _write_scale),
    LR: knobs.number("lr"),
    WARMUP: knobs.Knob(read_warmup, _write_warmup),
    SEED: knobs.number("seed"),
}

MEGATRON = Stack(
    name="megatron",
    command="bash {config}",
    launcher="torchrun",
    bindings={
        **{name: replace(knob, why_not=hidden_flags) for name, knob in _FLAGS.items()},
        OVERFLOW_MODE: knobs.TORCH_OVERFLOW_MODE,
    },
    syntax=Syntax(
        defaults={
            "initial_loss_scale": 2**32,
            "loss_scale_window": 1000,
            "lr_decay_style": "linear",
            "min_lr": 0,
            "weight_decay": 0.01,
        },
        spell=dashed,
        switches=dict.fromkeys(_SWITCHES, 0),
        in_config=lambda job, name: isinstance(job.config, FlagScript),
    ),
    refusals=(
        r"AssertionError: (residual connection in fp32|lm cross entropy in fp16|can only specify one of lr-warmup)",
    ),
    signature=("micro_batch_size", "global_batch_size", "train_iters", "tensor_model_parallel_size", "lr_decay_style"),
    required=("micro_batch_size",),
    suffixes=(".sh",),
    # The tracker names the last checkpoint that was written whole.
    resume=Resume(
        "{out}/**/latest_checkpointed_iteration.txt",
        {
            "load": lambda args: args.get("save"),
            "ckpt_step": None,
            "no_load_rng": lambda args: args.is_on("no_save_rng"),  # Megatron exits if it was not saved.
            **dict.fromkeys(_LOADS_LESS, False),
        },
        unless=(*_SAVES_LESS, "lora_load"),
    ),
    amp_levels=knobs.HALF_TYPES,
    isolation={"save": "{out}", "tensorboard_dir": "{out}/tensorboard"},
    fresh_start={"load": {"load": _weights_to_fine_tune}},
    rules=_rules,
    longest_warmup=lambda args: args.number(f"lr_decay_{unit(args)}") or args.number(f"train_{unit(args)}"),
)
