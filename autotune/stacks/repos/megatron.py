"""NVIDIA's Megatron-LM and Ascend's MindSpeed: flags, in the command or in a shell script named as the config."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from autotune.configs.flag_script import FlagScript
from autotune.core.findings import Mismatch
from autotune.core.recipe import AMP_LEVEL, DROP_OVERFLOW, FP32_OPS, LR, SEED, WARMUP, Recipe, Value
from autotune.core.space import names_in
from autotune.stacks import common, knob_types
from autotune.stacks.resolved_args import ResolvedArgs, Syntax, as_number, dashed
from autotune.stacks.scaling import Dynamic, Fixed, Policy, scale_knobs
from autotune.stacks.stack import Resume, Stack
from autotune.stacks.training_setup import (
    PRECISIONS,
    WHOLE_RUN,
    Quantity,
    Schedule,
    Span,
    TrainingSetup,
    Unit,
    quantity,
    span,
)

_PARTS = {
    "softmax": "attention_softmax_in_fp32",
    "gradients": "accumulate_allreduce_grads_in_fp32",
    "residual": "fp32_residual_connection",
}
_WARMUPS = ("lr_warmup_fraction", "lr_warmup_iters", "lr_warmup_samples")
_LOADS_LESS = ("finetune", "no_load_optim", "load_main_params_from_ckpt")
_SAVES_LESS = ("no_save_optim", "lora_ckpt_filter")  # the second keeps only MindSpeed's adapters
_SWITCHES = (
    "fp16",
    "bf16",
    *_LOADS_LESS,
    *_SAVES_LESS,
    "no_load_rng",
    "no_save_rng",
    "fp16_lm_cross_entropy",
    "reuse_fp32_param",
    *_PARTS.values(),
)


def _hidden(args: ResolvedArgs) -> str | None:
    runs_script = any(word.endswith(".sh") for word in args.argv) and not common.shows_flags(args)
    if runs_script and not args.first("lr", "micro_batch_size", "fp16", "bf16"):
        return "the flags are inside a shell script: name it as trial.config, and run `bash {config}`"
    return None


def _write_level(args: ResolvedArgs, level: Value, recipe: Recipe) -> None:
    common.write_half_switches(args, level)
    if level != "fp16":
        args.set("fp16_lm_cross_entropy", False)
    if level == "fp32":
        args.set(_PARTS["residual"], False)


def _read_fp32(args: ResolvedArgs) -> tuple[str, ...]:
    return tuple(part for part, switch in _PARTS.items() if args.is_on(switch))


def _write_fp32(args: ResolvedArgs, names: Value, recipe: Recipe) -> None:
    for part, switch in _PARTS.items():
        args.set(switch, part in names_in(names))


def _read_scale(args: ResolvedArgs) -> Policy:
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


def _unit(args: ResolvedArgs) -> str:
    return "samples" if args.has("train_samples") else "iters"


def _read_warmup(args: ResolvedArgs) -> Value:
    return next(filter(None, map(args.number, _WARMUPS)), 0)


def _write_warmup(args: ResolvedArgs, value: Value, recipe: Recipe) -> None:
    amount = as_number(value) or 0
    chosen = _WARMUPS[0] if 0 < amount < 1 else f"lr_warmup_{_unit(args)}"
    for name in _WARMUPS:  # Megatron refuses any two together
        args.set(name, None if name != chosen else amount if 0 < amount < 1 else round(amount))


def _loads_only_weights(args: ResolvedArgs) -> bool:
    """A checkpoint that was converted from another format is marked as a release, or as step 1."""
    tracker = args.job.workdir / args.text("load") / "latest_checkpointed_iteration.txt"
    converted = tracker.is_file() and tracker.read_bytes().strip() in (b"release", b"1")
    return converted or args.is_on("finetune") or args.is_on("no_load_optim")


def _fresh_start(args: ResolvedArgs) -> None:
    if not _loads_only_weights(args) or args.text("load") == args.text("save"):
        args.stop_resuming("load", None)


def _outputs(args: ResolvedArgs) -> None:
    if args.has("save"):
        args.send_to_out("save")
    if args.has("tensorboard_dir"):
        args.send_to_out("tensorboard_dir", "{out}/tensorboard")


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
    yield from common.fp16_scale_rules(recipe, changed)


def _batch(args: ResolvedArgs) -> Quantity | None:
    if args.has("global_batch_size"):
        return quantity(args, "global_batch_size")
    sizes = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
    replicas = args.job.devices
    for size in sizes:
        replicas /= args.count(size)
    return quantity(args, "micro_batch_size", {"data-parallel replicas": max(1, replicas)})


def _setup(args: ResolvedArgs) -> TrainingSetup:
    batch, counted = _batch(args), _unit(args)
    per_step = batch.value if batch and batch.value and counted == "samples" else 1
    unit: Unit = "samples" if counted == "samples" and not batch else "steps"

    def steps(name: str) -> Span | None:
        amount = args.number(f"{name}_{counted}")
        return span(amount and amount / per_step, unit)

    length, decay, shape = steps("train"), steps("lr_decay"), args.text("lr_decay_style")
    fraction, whole = args.number("lr_warmup_fraction"), decay or length or WHOLE_RUN
    return TrainingSetup(
        batch=batch,
        lr=quantity(args, "lr"),
        schedule=Schedule(shape) if shape == "constant" else Schedule(shape, whole, args.number("min_lr")),
        length=length,
        warmup=Span(fraction * whole.amount, whole.unit) if fraction else steps("lr_warmup") or Span(0, unit),
        weight_decay=quantity(args, "weight_decay"),
        precision=PRECISIONS[common.read_half_switches(args)],
        scale=_read_scale(args),
    )


def _pitfalls(args: ResolvedArgs) -> Iterator[Mismatch]:
    yield from common.both_halves(args)
    if sum(bool(args.number(name)) for name in _WARMUPS) > 1:
        yield Mismatch("refused", "Megatron refuses two of --lr-warmup-fraction, -iters and -samples together.")


_FLAGS = {
    AMP_LEVEL: knob_types.Knob(common.read_half_switches, _write_level),
    FP32_OPS: knob_types.Knob(_read_fp32, _write_fp32),
    **scale_knobs(_read_scale, _write_scale),
    LR: knob_types.number("lr"),
    WARMUP: knob_types.Knob(_read_warmup, _write_warmup),
    SEED: knob_types.number("seed"),
}

MEGATRON = Stack(
    name="megatron",
    command="bash {config}",
    launcher="torchrun",
    bindings={
        **{name: replace(knob, why_not=_hidden) for name, knob in _FLAGS.items()},
        knob_types.OVERFLOW_MODE: knob_types.TORCH_OVERFLOW_MODE,
    },
    cannot_set={
        DROP_OVERFLOW: common.ALWAYS_SKIPS,
        knob_types.EMA: "Megatron keeps no average",
        knob_types.PRECISION_MODE: common.ONLY_SET_OPTION,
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
            "no_load_rng": lambda args: args.is_on("no_save_rng"),  # it exits if asked for what was not saved
            **dict.fromkeys(_LOADS_LESS, False),
        },
        unless=(*_SAVES_LESS, "lora_load"),
    ),
    amp_levels=tuple(PRECISIONS),
    outputs=_outputs,
    fresh_start=_fresh_start,
    rules=_rules,
    longest_warmup=lambda args: args.number(f"lr_decay_{_unit(args)}") or args.number(f"train_{_unit(args)}"),
    setup=lambda args: TrainingSetup() if _hidden(args) else _setup(args),
    pitfalls=_pitfalls,
)
