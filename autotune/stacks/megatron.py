"""NVIDIA's Megatron-LM and Ascend's MindSpeed: flags, in the command or in a shell script named as the config."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from autotune.stacks import common, knobs
from autotune.stacks.flag_script import FlagScript
from autotune.stacks.meaning import (
    PRECISIONS,
    WHOLE_RUN,
    Figure,
    Meaning,
    Schedule,
    Span,
    Unit,
    figure,
    span,
)
from autotune.stacks.scaling import Dynamic, Fixed, Policy, scale_knobs
from autotune.stacks.settings import Settings, Syntax, as_number, dashed
from autotune.stacks.stack import Stack
from autotune.values.findings import Mismatch
from autotune.values.recipe import AMP_LEVEL, DROP_OVERFLOW, FP32_OPS, LR, SEED, WARMUP, Recipe, Value

_PARTS = {
    "softmax": "attention_softmax_in_fp32",
    "gradients": "accumulate_allreduce_grads_in_fp32",
    "residual": "fp32_residual_connection",
}
_WARMUPS = ("lr_warmup_fraction", "lr_warmup_iters", "lr_warmup_samples")
_SWITCHES = ("fp16", "bf16", "finetune", "no_load_optim", "fp16_lm_cross_entropy", "reuse_fp32_param", *_PARTS.values())


def _hidden(settings: Settings) -> str | None:
    runs_script = any(word.endswith(".sh") for word in settings.argv) and not common.shows_flags(settings)
    if runs_script and not settings.first("lr", "micro_batch_size", "fp16", "bf16"):
        return "the flags are inside a shell script: name it as trial.config, and run `bash {config}`"
    return None


def _write_level(settings: Settings, level: Value, recipe: Recipe) -> None:
    common.write_half_switches(settings, level)
    if level != "fp16":
        settings.set("fp16_lm_cross_entropy", False)
    if level == "fp32":
        settings.set(_PARTS["residual"], False)


def _write_fp32(settings: Settings, names: Value, recipe: Recipe) -> None:
    for part, switch in _PARTS.items():
        settings.set(switch, part in knobs.names_in(names))


def _read_scale(settings: Settings) -> Policy:
    if scale := settings.number("loss_scale"):
        return Fixed(scale)
    if settings.is_on("fp16"):
        return Dynamic(settings.number("initial_loss_scale"), settings.number("loss_scale_window"))
    return Fixed(1)


def _write_scale(settings: Settings, policy: Policy) -> None:
    settings.set("loss_scale", policy.scale if isinstance(policy, Fixed) else None)
    if isinstance(policy, Dynamic):
        for name, value in (("initial_loss_scale", policy.start), ("loss_scale_window", policy.window)):
            if value:
                settings.set(name, value)


def _unit(settings: Settings) -> str:
    return "samples" if settings.has("train_samples") else "iters"


def _read_warmup(settings: Settings) -> Value:
    return next(filter(None, map(settings.number, _WARMUPS)), 0)


def _write_warmup(settings: Settings, value: Value, recipe: Recipe) -> None:
    amount = as_number(value) or 0
    chosen = _WARMUPS[0] if 0 < amount < 1 else f"lr_warmup_{_unit(settings)}"
    for name in _WARMUPS:  # Megatron refuses any two together
        settings.set(name, None if name != chosen else amount if 0 < amount < 1 else round(amount))


def _loads_only_weights(settings: Settings) -> bool:
    """A checkpoint that was converted from another format is marked as a release, or as step 1."""
    tracker = settings.job.workdir / settings.text("load") / "latest_checkpointed_iteration.txt"
    converted = tracker.is_file() and tracker.read_bytes().strip() in (b"release", b"1")
    return converted or settings.is_on("finetune") or settings.is_on("no_load_optim")


def _outputs(settings: Settings) -> None:
    if not _loads_only_weights(settings) or settings.text("load") == settings.text("save"):
        common.stop_resuming(settings, "load", None)
    if settings.has("save"):
        common.send_to_out(settings, "save")
    if settings.has("tensorboard_dir"):
        common.send_to_out(settings, "tensorboard_dir", "{out}/tensorboard")


def _rules(settings: Settings, recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    if FP32_OPS in changed:
        if set(knobs.names_in(recipe[FP32_OPS])) - set(_PARTS):
            yield f"Megatron can keep only these in fp32: {', '.join(_PARTS)}"
        if recipe[AMP_LEVEL] == "fp32":
            yield "Megatron's fp32 switches need fp16 or bf16"
    if settings.is_on("reuse_fp32_param") and recipe[AMP_LEVEL] != "bf16":
        yield "MindSpeed's --reuse-fp32-param needs bf16"
    yield from common.fp16_scale_rules(recipe, changed)
    length = settings.number(f"lr_decay_{_unit(settings)}") or settings.number(f"train_{_unit(settings)}")
    yield from common.schedule_rules(recipe, changed, length=length, floor=settings.number("min_lr"))


def _batch(settings: Settings) -> Figure | None:
    if settings.has("global_batch_size"):
        return figure(settings, "global_batch_size")
    sizes = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
    replicas = settings.job.devices
    for size in sizes:
        replicas /= settings.count(size)
    return figure(settings, "micro_batch_size", {"data-parallel replicas": max(1, replicas)})


def _meaning(settings: Settings) -> Meaning:
    batch, counted = _batch(settings), _unit(settings)
    per_step = batch.value if batch and batch.value and counted == "samples" else 1
    unit: Unit = "samples" if counted == "samples" and not batch else "steps"

    def steps(name: str) -> Span | None:
        amount = settings.number(f"{name}_{counted}")
        return span(amount and amount / per_step, unit)

    length, decay, shape = steps("train"), steps("lr_decay"), settings.text("lr_decay_style")
    fraction, whole = settings.number("lr_warmup_fraction"), decay or length or WHOLE_RUN
    return Meaning(
        batch=batch,
        lr=figure(settings, "lr"),
        schedule=Schedule(shape) if shape == "constant" else Schedule(shape, whole, settings.number("min_lr")),
        length=length,
        warmup=Span(fraction * whole.amount, whole.unit) if fraction else steps("lr_warmup") or Span(0, unit),
        weight_decay=figure(settings, "weight_decay"),
        precision=PRECISIONS[common.read_half_switches(settings)],
        scale=_read_scale(settings),
    )


def _traps(settings: Settings) -> Iterator[Mismatch]:
    yield from common.both_halves(settings)
    if sum(bool(settings.number(name)) for name in _WARMUPS) > 1:
        yield Mismatch("refused", "Megatron refuses two of --lr-warmup-fraction, -iters and -samples together.")


_FLAGS = {
    AMP_LEVEL: knobs.Knob(common.read_half_switches, _write_level),
    FP32_OPS: knobs.Knob(lambda s: tuple(part for part, switch in _PARTS.items() if s.is_on(switch)), _write_fp32),
    **scale_knobs(_read_scale, _write_scale),
    LR: knobs.number("lr"),
    WARMUP: knobs.Knob(_read_warmup, _write_warmup),
    SEED: knobs.number("seed"),
}

MEGATRON = Stack(
    name="megatron",
    command="bash {config}",
    bindings={
        **{name: replace(knob, obstacle=_hidden) for name, knob in _FLAGS.items()},
        knobs.OVERFLOW_MODE: knobs.TORCH_OVERFLOW_MODE,
    },
    cannot_set={
        DROP_OVERFLOW: common.ALWAYS_SKIPS,
        knobs.EMA: "Megatron keeps no average",
        knobs.PRECISION_MODE: knobs.TORCH_PRECISION_MODE,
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
    amp_levels=tuple(PRECISIONS),
    outputs=_outputs,
    rules=_rules,
    meaning=lambda settings: Meaning() if _hidden(settings) else _meaning(settings),
    traps=_traps,
)
