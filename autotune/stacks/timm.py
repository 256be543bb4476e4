"""huggingface/pytorch-image-models: flags, with a flat YAML file as their defaults."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

from autotune.stacks import common, knobs
from autotune.stacks.meaning import (
    PRECISIONS,
    Figure,
    Meaning,
    Precision,
    Schedule,
    every,
    figure,
    optimizer_family,
    span,
    steps_down,
)
from autotune.stacks.scaling import Dynamic, Fixed, Policy
from autotune.stacks.settings import Settings, Syntax, dashed
from autotune.stacks.stack import Stack
from autotune.values.findings import Mismatch
from autotune.values.recipe import (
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

_AMP_SWITCHES = ("amp", "native_amp", "apex_amp")  # the last two are in older copies


def _read_level(settings: Settings) -> str:
    if not any(map(settings.is_on, _AMP_SWITCHES)):
        return "fp32"
    return "bf16" if settings.text("amp_dtype") == "bfloat16" else "fp16"


def _write_level(settings: Settings, level: Value, recipe: Recipe) -> None:
    if level == "fp32":
        for switch in _AMP_SWITCHES:
            settings.set(switch, False)
    else:
        settings.set("amp", True)
        settings.set("amp_dtype", "bfloat16" if level == "bf16" else "float16")


def _batch(settings: Settings) -> Figure | None:
    sharing = {"devices": max(1, int(settings.job.devices)), "accumulated steps": settings.count("grad_accum_steps")}
    return figure(settings, "batch_size", sharing)


def _lr(settings: Settings) -> Figure | None:
    batch = _batch(settings)
    if settings.number("lr") or batch is None:
        return figure(settings, "lr")
    ratio = abs(batch.value) / settings.count("lr_base_size")
    adaptive = any(part in settings.text("opt").lower() for part in ("ada", "lamb"))
    if settings.text("lr_base_scale") == "sqrt" or (adaptive and not settings.text("lr_base_scale")):
        return figure(settings, "lr_base", {"(root of global batch / lr_base_size)": math.sqrt(ratio)})
    return figure(settings, "lr_base", {"(global batch / lr_base_size)": ratio})


def _outputs(settings: Settings) -> None:
    common.send_to_out(settings, "output")
    common.stop_resuming(settings, "resume", None)
    if settings.text("experiment").startswith(("/", "..")):  # it is joined to the output folder
        settings.set("experiment", "trial")


def _rules(settings: Settings, recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    return common.schedule_rules(recipe, changed, length=settings.number("epochs"), floor=settings.number("min_lr"))


def _schedule(settings: Settings) -> Schedule:
    shape, epochs, rate = settings.text("sched"), settings.number("epochs"), settings.number("decay_rate")
    first = _prefix(settings)
    if shape == "step":
        return steps_down(
            every(settings.number("decay_epochs"), _epochs(settings), first), _epochs(settings), "epochs", rate
        )
    if shape == "multistep":
        drops = tuple(first + at for at in settings.numbers("decay_milestones"))
        return steps_down(drops, _epochs(settings), "epochs", rate)
    if shape in ("cosine", "poly"):
        shape = shape if shape == "cosine" else "linear" if rate == 1 else "polynomial"
        return Schedule(shape, span(epochs and first + epochs, "epochs"), settings.number("min_lr"))
    return Schedule("constant" if shape == "none" else shape)


def _prefix(settings: Settings) -> float:
    """Epochs of warm-up that come before the schedule, instead of overlapping its start."""
    return settings.number("warmup_epochs") or 0 if settings.is_on("warmup_prefix") else 0


def _epochs(settings: Settings) -> float | None:
    epochs = settings.number("epochs")
    if epochs is None or settings.text("sched") not in ("cosine", "tanh", "poly"):
        return epochs
    return epochs + _prefix(settings) + (settings.number("cooldown_epochs") or 0)


def _scale(settings: Settings) -> Policy:
    """timm makes a scaler for CUDA alone."""
    scales = _read_level(settings) == "fp16" and settings.text("device").startswith("cuda")
    return Dynamic(65536, 2000) if scales else Fixed(1)


def _meaning(settings: Settings) -> Meaning:
    whole_model = {"float16": Precision("pure fp16"), "bfloat16": PRECISIONS["bf16"]}.get(settings.text("model_dtype"))
    return Meaning(
        batch=_batch(settings),
        lr=_lr(settings),
        schedule=_schedule(settings),
        length=span(_epochs(settings), "epochs"),
        warmup=span(settings.number("warmup_epochs"), "epochs"),
        weight_decay=figure(settings, "weight_decay"),
        optimizer=optimizer_family(settings.given("opt")),
        ema=settings.number("model_ema_decay") if settings.is_on("model_ema") else 0,
        precision=whole_model or PRECISIONS[_read_level(settings)],
        scale=_scale(settings),
    )


def _traps(settings: Settings) -> Iterator[Mismatch]:
    if _read_level(settings) == "fp16" and settings.text("device").startswith("npu"):
        yield Mismatch(
            "unscaled-fp16",
            "timm scales the loss on CUDA alone, so --amp on an NPU is fp16 with no loss scale and small gradients "
            "vanish. Use --amp-dtype bfloat16 (910B and later).",
        )


TIMM = Stack(
    name="timm",
    command="python train.py --config {config}",
    bindings={
        AMP_LEVEL: knobs.Knob(_read_level, _write_level),
        LR: knobs.Knob(lambda s: lr.value if (lr := _lr(s)) else None, lambda settings, lr, _: settings.set("lr", lr)),
        WARMUP: knobs.number("warmup_epochs", whole=True),
        knobs.EMA: knobs.switch("model_ema"),
        knobs.OVERFLOW_MODE: knobs.TORCH_OVERFLOW_MODE,
        SEED: knobs.number("seed"),
    },
    cannot_set={
        **dict.fromkeys(
            (FP32_OPS, LOSS_SCALE, LOSS_SCALE_START, LOSS_SCALE_WINDOW, DROP_OVERFLOW), "timm has no flag for it"
        ),
        knobs.PRECISION_MODE: knobs.TORCH_PRECISION_MODE,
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
    amp_levels=tuple(PRECISIONS),
    outputs=_outputs,
    rules=_rules,
    meaning=_meaning,
    traps=_traps,
)
