"""NVIDIA's Megatron-LM and Ascend's MindSpeed: flags, in the command or in a shell script named as the config."""

from collections.abc import Collection, Iterator
from itertools import chain

from autotune.commands.flag_script import FlagScript
from autotune.core.recipe import AMP_LEVEL, FP32_OPS, LR, OVERFLOW_MODE, SEED, WARMUP, Recipe, Value
from autotune.core.space import names_in
from autotune.stacks import knobs, switches
from autotune.stacks.job import ResolvedArgs, Syntax, as_number, dashed
from autotune.stacks.knobs import Dynamic, Fixed, Policy
from autotune.stacks.stack import Resume, Stack, StackSignature

_LEVELS = {
    "fp32": {"fp16": False, "bf16": False, "fp16_lm_cross_entropy": False, "fp32_residual_connection": False},
    "bf16": {"fp16": False, "bf16": True, "fp16_lm_cross_entropy": False},
    "fp16": {"fp16": True, "bf16": False},
}
_PARTS = {
    "softmax": "attention_softmax_in_fp32",
    "gradients": "accumulate_allreduce_grads_in_fp32",
    "residual": "fp32_residual_connection",
}
WARMUPS = ("lr_warmup_fraction", "lr_warmup_iters", "lr_warmup_samples")
_LOADS_LESS = ("finetune", "no_load_optim", "load_main_params_from_ckpt")
_SAVES_LESS = ("no_save_optim", "lora_ckpt_filter")  # The second saves only MindSpeed's adapters.
_SWITCHES = ("no_load_rng", "no_save_rng", "reuse_fp32_param", *_LOADS_LESS, *_SAVES_LESS, *_PARTS.values())


def hidden_flags(args: ResolvedArgs) -> str | None:
    hidden = args.job.training.runs_shell_script and not args.first("lr", "micro_batch_size", "fp16", "bf16")
    return "the flags are inside a shell script: name it as trial.config, and run `bash {config}`" if hidden else None


def _read_fp32(args: ResolvedArgs) -> tuple[str, ...]:
    return tuple(part for part, switch in _PARTS.items() if args.is_on(switch))


def _write_fp32(args: ResolvedArgs, names: Value, recipe: Recipe) -> None:
    args.update({switch: part in names_in(names) for part, switch in _PARTS.items()})


def _read_scale(args: ResolvedArgs) -> Policy:
    dynamic = Dynamic(args.number("initial_loss_scale"), args.number("loss_scale_window"))
    return Fixed(scale) if (scale := args.number("loss_scale")) else dynamic if args.is_on("fp16") else Fixed(1)


def _write_scale(args: ResolvedArgs, policy: Policy) -> None:
    args.set("loss_scale", policy.scale if isinstance(policy, Fixed) else None)
    if isinstance(policy, Dynamic):
        given = {"initial_loss_scale": policy.start, "loss_scale_window": policy.window}
        args.update({name: value for name, value in given.items() if value})


def unit(args: ResolvedArgs) -> str:
    return "samples" if args.has("train_samples") else "iters"


def _write_warmup(args: ResolvedArgs, value: Value, recipe: Recipe) -> None:
    amount = as_number(value) or 0
    chosen = {WARMUPS[0]: amount} if 0 < amount < 1 else {f"lr_warmup_{unit(args)}": round(amount)}
    args.update(dict.fromkeys(WARMUPS) | chosen)  # Megatron refuses any two together.


def _weights_to_fine_tune(args: ResolvedArgs) -> object:
    """The value of `--load`, unless that resumes. A converted checkpoint is marked as a release, or as step 1."""
    tracker = args.job.workdir / args.text("load") / "latest_checkpointed_iteration.txt"
    converted = tracker.is_file() and tracker.read_bytes().strip() in (b"release", b"1")
    only_weights = converted or args.is_on("finetune") or args.is_on("no_load_optim")
    return args.get("load") if only_weights and args.text("load") != args.text("save") else None


def _rules(args: ResolvedArgs, recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    if FP32_OPS in changed:
        if set(names_in(recipe[FP32_OPS])) - set(_PARTS):
            yield f"Megatron can keep only these in fp32: {', '.join(_PARTS)}"
        if recipe[AMP_LEVEL] == "bf16" and "gradients" in set(names_in(recipe[FP32_OPS])) - set(_read_fp32(args)):
            yield "under bf16, Megatron keeps the gradients in fp32 anyway"
        if recipe[AMP_LEVEL] == "fp32":
            yield "Megatron's fp32 switches need fp16 or bf16"
    if args.is_on("reuse_fp32_param") and recipe[AMP_LEVEL] != "bf16":
        yield "MindSpeed's --reuse-fp32-param needs bf16"


_FLAGS = {
    AMP_LEVEL: knobs.by_settings(lambda args: next(filter(args.is_on, ("fp16", "bf16")), "fp32"), _LEVELS),
    FP32_OPS: knobs.Knob(_read_fp32, _write_fp32),
    **knobs.scale_knobs(_read_scale, _write_scale),
    LR: knobs.number("lr"),
    WARMUP: knobs.Knob(lambda args: next(filter(None, map(args.number, WARMUPS)), 0), _write_warmup),
    SEED: knobs.number("seed"),
}
STACK = Stack(
    name="megatron",
    framework="torch",
    command="bash {config}",
    signature=StackSignature(
        own="micro_batch_size global_batch_size train_iters tensor_model_parallel_size lr_decay_style",
        suffixes=(".sh",),
        required="micro_batch_size",
    ),
    bindings={**knobs.unless(hidden_flags, _FLAGS), OVERFLOW_MODE: knobs.TORCH_OVERFLOW_MODE},
    syntax=Syntax(
        defaults={
            "initial_loss_scale": 2**32,
            "loss_scale_window": 1000,
            "lr_decay_style": "linear",
            "min_lr": 0,
            "weight_decay": 0.01,
        },
        spell=dashed,
        switches=dict.fromkeys(chain(_SWITCHES, *_LEVELS.values(), *switches.SETTINGS.values()), 0),
        in_config=lambda job, name: isinstance(job.config, FlagScript),
    ),
    isolation={"save": "{out}", "tensorboard_dir": "{out}/tensorboard"},
    fresh_start={"load": {"load": _weights_to_fine_tune}},
    resume=Resume(
        "{out}/**/latest_checkpointed_iteration.txt",  # This file names the last checkpoint that was written whole.
        {
            "load": lambda args: args.get("save"),
            "ckpt_step": None,
            "no_load_rng": lambda args: args.is_on("no_save_rng"),  # Megatron exits if it was not saved.
            **dict.fromkeys(_LOADS_LESS, False),
        },
        unless=(*_SAVES_LESS, "lora_load"),
    ),
    rules=_rules,
    longest_warmup=lambda args: args.number(f"lr_decay_{unit(args)}") or args.number(f"train_{unit(args)}"),
    refusals=(
        r"AssertionError: (residual connection in fp32|lm cross entropy in fp16|can only specify one of lr-warmup)",
    ),
)
