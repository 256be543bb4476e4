"""huggingface/pytorch-image-models: flags, with a flat YAML file as their defaults."""

from __future__ import annotations

import math
from collections.abc import Iterator

from autotune.core.findings import Mismatch
from autotune.core.recipe import (
    AMP_LEVEL,
    DROP_OVERFLOW,
    FP32_OPS,
    LOSS_SCALE,
    LOSS_SCALE_START,
    LOSS_SCALE_WINDOW,
    LR,
    SEED,
    WARMUP,
    Recipe,
    Value,
)
from autotune.stacks import common, knob_types
from autotune.stacks.resolved_args import ResolvedArgs, Syntax, dashed
from autotune.stacks.scaling import Dynamic, Fixed, Policy
from autotune.stacks.stack import Stack
from autotune.stacks.training_setup import (
    PRECISIONS,
    Precision,
    Quantity,
    Schedule,
    TrainingSetup,
    every,
    optimizer_family,
    quantity,
    span,
    steps_down,
)

_AMP_SWITCHES = ("amp", "native_amp", "apex_amp")  # the last two are in older copies


def _read_level(args: ResolvedArgs) -> str:
    if not any(map(args.is_on, _AMP_SWITCHES)):
        return "fp32"
    return "bf16" if args.text("amp_dtype") == "bfloat16" else "fp16"


def _write_level(args: ResolvedArgs, level: Value, recipe: Recipe) -> None:
    if level == "fp32":
        for switch in _AMP_SWITCHES:
            args.set(switch, False)
    else:
        args.set("amp", True)
        args.set("amp_dtype", "bfloat16" if level == "bf16" else "float16")


def _batch(args: ResolvedArgs) -> Quantity | None:
    sharing = {"devices": args.devices, "accumulated steps": args.count("grad_accum_steps")}
    return quantity(args, "batch_size", sharing)


def _lr(args: ResolvedArgs) -> Quantity | None:
    batch = _batch(args)
    if args.number("lr") or batch is None:
        return quantity(args, "lr")
    ratio = abs(batch.value) / args.count("lr_base_size")
    adaptive = any(part in args.text("opt").lower() for part in ("ada", "lamb"))
    if args.text("lr_base_scale") == "sqrt" or (adaptive and not args.text("lr_base_scale")):
        return quantity(args, "lr_base", {"(root of global batch / lr_base_size)": math.sqrt(ratio)})
    return quantity(args, "lr_base", {"(global batch / lr_base_size)": ratio})


def _read_lr(args: ResolvedArgs) -> float | None:
    lr = _lr(args)
    return lr.value if lr else None


def _outputs(args: ResolvedArgs) -> None:
    args.send_to_out("output")
    if args.text("experiment").startswith(("/", "..")):  # it is joined to the output folder
        args.set("experiment", "trial")


def _schedule(args: ResolvedArgs) -> Schedule:
    shape, epochs, rate = args.text("sched"), args.number("epochs"), args.number("decay_rate")
    first = _prefix(args)
    if shape == "step":
        return steps_down(every(args.number("decay_epochs"), _epochs(args), first), _epochs(args), "epochs", rate)
    if shape == "multistep":
        drops = tuple(first + at for at in args.numbers("decay_milestones"))
        return steps_down(drops, _epochs(args), "epochs", rate)
    if shape in ("cosine", "poly"):
        shape = shape if shape == "cosine" else "linear" if rate == 1 else "polynomial"
        return Schedule(shape, span(epochs and first + epochs, "epochs"), args.number("min_lr"))
    return Schedule("constant" if shape == "none" else shape)


def _prefix(args: ResolvedArgs) -> float:
    """Epochs of warm-up that come before the schedule, instead of overlapping its start."""
    return (args.number("warmup_epochs") or 0) if args.is_on("warmup_prefix") else 0


def _epochs(args: ResolvedArgs) -> float | None:
    epochs = args.number("epochs")
    if epochs is None or args.text("sched") not in ("cosine", "tanh", "poly"):
        return epochs
    return epochs + _prefix(args) + (args.number("cooldown_epochs") or 0)


def _scale(args: ResolvedArgs) -> Policy:
    """timm makes a scaler for CUDA alone."""
    scales = _read_level(args) == "fp16" and args.text("device").startswith("cuda")
    return Dynamic(65536, 2000) if scales else Fixed(1)


def _setup(args: ResolvedArgs) -> TrainingSetup:
    whole_model = {"float16": Precision("pure fp16"), "bfloat16": PRECISIONS["bf16"]}.get(args.text("model_dtype"))
    return TrainingSetup(
        batch=_batch(args),
        lr=_lr(args),
        schedule=_schedule(args),
        length=span(_epochs(args), "epochs"),
        warmup=span(args.number("warmup_epochs"), "epochs"),
        weight_decay=quantity(args, "weight_decay"),
        optimizer=optimizer_family(args.given("opt")),
        ema=args.number("model_ema_decay") if args.is_on("model_ema") else 0,
        precision=whole_model or PRECISIONS[_read_level(args)],
        scale=_scale(args),
    )


def _pitfalls(args: ResolvedArgs) -> Iterator[Mismatch]:
    if _read_level(args) == "fp16" and args.text("device").startswith("npu"):
        yield Mismatch(
            "unscaled-fp16",
            "timm scales the loss on CUDA alone, so --amp on an NPU is fp16 with no loss scale and small gradients "
            "vanish. Use --amp-dtype bfloat16 (910B and later).",
        )


TIMM = Stack(
    name="timm",
    command="python train.py --config {config}",
    launcher="torchrun",
    bindings={
        AMP_LEVEL: knob_types.Knob(_read_level, _write_level),
        LR: knob_types.Knob(_read_lr, lambda args, lr, _: args.set("lr", lr)),
        WARMUP: knob_types.number("warmup_epochs", whole=True),
        knob_types.EMA: knob_types.switch("model_ema"),
        knob_types.OVERFLOW_MODE: knob_types.TORCH_OVERFLOW_MODE,
        SEED: knob_types.number("seed"),
    },
    cannot_set={
        **dict.fromkeys(
            (FP32_OPS, LOSS_SCALE, LOSS_SCALE_START, LOSS_SCALE_WINDOW, DROP_OVERFLOW), "timm has no flag for it"
        ),
        knob_types.PRECISION_MODE: common.ONLY_SET_OPTION,
    },
    syntax=Syntax(
        defaults={
            "amp_dtype": "float16",
            "batch_size": 128,
            "decay_epochs": 90,
            "decay_milestones": [90, 180, 270],
            "decay_rate": 0.1,
            "device": "cuda",
            "epochs": 300,
            "lr_base": 0.1,
            "lr_base_size": 256,
            "min_lr": 0,
            "model_ema_decay": 0.9998,
            "sched": "cosine",
            "warmup_epochs": 5,
            "weight_decay": 2e-5,
        },
        spell=dashed,
        aliases={"batch_size": ("-b",), "decay_rate": ("--dr",)},
        switches=dict.fromkeys((*_AMP_SWITCHES, "model_ema", "warmup_prefix"), 0),
    ),
    signature=("sched", "lr_base", "model_ema", "warmup_lr", "cooldown_epochs", "reprob"),
    hints=("amp", "amp_dtype", "grad_accum_steps", "smoothing", "epochs", "warmup_epochs", "opt", "model"),
    suffixes=(".yaml", ".yml", ".sh"),
    code_marker=r"(?s)\A(?=.*\btimm\b)(?=.*--(amp-dtype|native-amp))",
    amp_levels=tuple(PRECISIONS),
    outputs=_outputs,
    fresh_start=lambda args: args.stop_resuming("resume", None),
    longest_warmup=lambda args: args.number("epochs"),
    setup=_setup,
    pitfalls=_pitfalls,
)
