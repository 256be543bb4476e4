"""mindspore-lab/mindformers: nested YAML with `base_config` files, overridden by `--a.b v` or `--options a.b=v`."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from autotune.stacks import common, knobs
from autotune.stacks.meaning import (
    PRECISIONS,
    WHOLE_RUN,
    Figure,
    Meaning,
    Schedule,
    Span,
    figure,
    optimizer_family,
    span,
    warmup_span,
)
from autotune.stacks.scaling import USUAL_START, Dynamic, Fixed, Policy, scale_knobs
from autotune.stacks.settings import Settings, Syntax, as_number
from autotune.stacks.stack import Stack
from autotune.values.findings import Mismatch
from autotune.values.recipe import AMP_LEVEL, DROP_OVERFLOW, FP32_OPS, LR, SEED, WARMUP, Recipe, Value

_MODEL = "model.model_config."
_SCALE = "runner_wrapper.scale_sense"
_RATIO, _EPOCHS, _STEPS = (f"lr_schedule.warmup_{unit}" for unit in ("ratio", "epochs", "steps"))
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_PARTS = {  # each model spells these in one of two ways
    "layernorm": ("layernorm_compute_type", "layernorm_compute_dtype"),
    "softmax": ("softmax_compute_type", "softmax_compute_dtype"),
    "rotary": ("rotary_dtype",),
    "residual": ("res_dtype", "residual_dtype"),
    "params": ("param_init_type", "params_dtype"),
}
_SHAPES = {
    "ConstantWarmUpLR": "constant",
    "CosineWithWarmUpLR": "cosine",
    "LinearWithWarmUpLR": "linear",
    "PolynomialWithWarmUpLR": "polynomial",
}


def _parts(settings: Settings) -> dict[str, str]:
    """Only those in the config: a model accepts a key that it does not use in silence."""
    found = {part: settings.first(*(_MODEL + key for key in keys)) for part, keys in _PARTS.items()}
    return {part: key for part, key in found.items() if key}


def _read_level(settings: Settings) -> str | None:
    return next((level for level, dtype in _DTYPES.items() if dtype == settings.text(f"{_MODEL}compute_dtype")), None)


def _write_level(settings: Settings, level: Value, recipe: Recipe) -> None:
    """Parts in half precision follow, or `fp32` would be no control and `bf16` would keep fp16's range."""
    halves = [key for key in _parts(settings).values() if settings.text(key) != "float32"]
    for key in (f"{_MODEL}compute_dtype", *halves):
        settings.set(key, _DTYPES[str(level)])


def _read_fp32(settings: Settings) -> Value:
    return tuple(part for part, key in _parts(settings).items() if settings.text(key) == "float32")


def _write_fp32(settings: Settings, names: Value, recipe: Recipe) -> None:
    for part, key in _parts(settings).items():
        if part in knobs.names_in(names):
            settings.set(key, "float32")


def _read_scale(settings: Settings) -> Policy:
    if (plain := settings.number(_SCALE)) is not None:
        return Fixed(plain)
    if not settings.has(_SCALE):  # the template fills in a missing section, but never a missing key
        return Fixed(1) if settings.has("runner_wrapper") else Dynamic(USUAL_START, 1000)
    scale = settings.number(f"{_SCALE}.loss_scale_value")
    if settings.text(f"{_SCALE}.type").startswith("Fixed") or settings.number(f"{_SCALE}.scale_factor") == 1:
        return Fixed(scale or 1)
    return Dynamic(scale, settings.number(f"{_SCALE}.scale_window"))


def _write_scale(settings: Settings, policy: Policy) -> None:
    is_cell = settings.has(f"{_SCALE}.type")
    if not settings.has("runner_wrapper"):
        settings.set("runner_wrapper.type", "MFTrainOneStepCell")
        settings.set("runner_wrapper.use_clip_grad", True)
    if isinstance(policy, Fixed):
        stays_a_cell = is_cell and isinstance(_read_scale(settings), Fixed)
        # A float: the wrapper makes a tensor of the number's own type.
        settings.set(f"{_SCALE}.loss_scale_value" if stays_a_cell else _SCALE, float(policy.scale))
        return
    was_dynamic = isinstance(_read_scale(settings), Dynamic)
    cell = {
        "type": "DynamicLossScaleUpdateCell",
        "loss_scale_value": policy.start or USUAL_START,
        "scale_factor": settings.number(f"{_SCALE}.scale_factor") if is_cell and was_dynamic else 2,
        "scale_window": policy.window or 1000,
    }
    if not is_cell:
        settings.set(_SCALE, None)  # takes it off the command line, where a mapping cannot stand
        settings.keys[_SCALE] = cell
        return
    for key, value in cell.items():
        settings.set(f"{_SCALE}.{key}", value)


def _read_warmup(settings: Settings) -> Value:
    return settings.number(settings.first(_RATIO, _EPOCHS, _STEPS) or _STEPS) or 0


def _write_warmup(settings: Settings, value: Value, recipe: Recipe) -> None:
    amount = as_number(value) or 0
    if 0 < amount < 1 or (amount == 0 and settings.has(_RATIO)):
        settings.set(_RATIO, amount)
    else:
        settings.set(_RATIO, None)
        settings.set(_EPOCHS if settings.has(_EPOCHS) else _STEPS, round(amount))


def _needs_schedule(settings: Settings) -> str | None:
    return None if settings.has("lr_schedule") else "the config has no lr_schedule section"


def _outputs(settings: Settings) -> None:
    common.send_to_out(settings, "output_dir")
    if settings.is_on("resume_training"):  # without it, load_checkpoint is the weights to fine-tune
        common.stop_resuming(settings, "resume_training", False)
        settings.set("load_checkpoint", "")


def _rules(settings: Settings, recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    if FP32_OPS in changed:
        added = set(knobs.names_in(recipe[FP32_OPS])) - set(knobs.names_in(_read_fp32(settings)))
        if added - set(_PARTS) or not added & set(_parts(settings)):
            yield f"this config has a dtype only for: {', '.join(_parts(settings)) or 'the whole model'}"
    in_epochs = settings.has(_EPOCHS)
    length = settings.number("runner_config.epochs" if in_epochs else "lr_schedule.total_steps")
    yield from common.schedule_rules(recipe, changed, length=length, floor=settings.number("lr_schedule.lr_end"))


def _devices(settings: Settings) -> int:
    return common.replicas(settings, "use_parallel")


def _splits_model(settings: Settings) -> bool:
    in_parallel = _devices(settings) > 1 or settings.is_on("use_parallel")
    mode = settings.text("parallel.parallel_mode").lower()
    return in_parallel and mode in ("1", "2", "semi_auto_parallel", "auto_parallel")


def _batch(settings: Settings) -> Figure | None:
    if not _splits_model(settings):  # accumulation is reset to 1 here
        return figure(settings, "runner_config.batch_size", {"devices": _devices(settings)})
    pipelined = settings.count("parallel_config.pipeline_stage") > 1
    names = (
        "parallel_config.data_parallel",
        "parallel_config.micro_batch_num" if pipelined else "runner_config.gradient_accumulation_steps",
        "micro_batch_interleave_num",
    )
    return figure(settings, "runner_config.batch_size", {f"({name})": settings.count(name) for name in names})


def _lr(settings: Settings, batch: Figure | None) -> Figure | None:
    per = settings.number("lr_scale_factor")
    if not (batch and per and settings.is_on("lr_scale")):
        return figure(settings, "lr_schedule.learning_rate")
    # lr_scale multiplies the devices by the batch that one device loads, which under full_batch is all of it.
    shards = 1 if settings.is_on("parallel.full_batch") else settings.count("parallel_config.data_parallel")
    samples = batch.value / shards * _devices(settings) if _splits_model(settings) else batch.value
    return figure(settings, "lr_schedule.learning_rate", {"(lr_scale)": samples / per})


def _schedule(settings: Settings) -> Schedule | None:
    shape = _SHAPES.get(settings.text("lr_schedule.type"))
    if shape in (None, "constant"):
        return Schedule(shape) if shape else None
    total = settings.number("lr_schedule.decay_steps") or settings.number("lr_schedule.total_steps") or -1
    if shape == "polynomial" and settings.number("lr_schedule.power") in (None, 1):
        shape = "linear"
    return Schedule(str(shape), WHOLE_RUN if total < 0 else Span(total, "steps"), settings.number("lr_schedule.lr_end"))


def _meaning(settings: Settings) -> Meaning:
    warmup = as_number(_read_warmup(settings)) or 0
    return Meaning(
        batch=_batch(settings),
        lr=_lr(settings, _batch(settings)),
        schedule=_schedule(settings),
        length=span(settings.number("runner_config.epochs"), "epochs"),
        warmup=Span(warmup, "epochs") if settings.first(_RATIO, _EPOCHS) == _EPOCHS else warmup_span(warmup),
        weight_decay=figure(settings, "optimizer.weight_decay"),
        optimizer=optimizer_family(settings.given("optimizer.type")),
        precision=PRECISIONS.get(_read_level(settings) or ""),
        scale=_read_scale(settings),
        drops_overflow=True,
    )


def _traps(settings: Settings) -> Iterator[Mismatch]:
    yield from common.undistributed(settings, "use_parallel")
    if settings.has(_RATIO) and not settings.number(_RATIO) and settings.number(_STEPS):
        yield Mismatch("ignored-setting", f"{_RATIO} 0 overrides {_STEPS}, so there is no warm-up. Remove one.")


MINDFORMERS = Stack(
    name="mindformers",
    command="python run_mindformer.py --config {config}",
    bindings={
        AMP_LEVEL: knobs.Knob(
            _read_level, _write_level, lambda s: None if _read_level(s) else f"the config has no {_MODEL}compute_dtype"
        ),
        FP32_OPS: knobs.Knob(_read_fp32, _write_fp32, knobs.needs_config),
        **scale_knobs(_read_scale, _write_scale, obstacle=knobs.needs_config),
        LR: knobs.number("lr_schedule.learning_rate", obstacle=_needs_schedule),  # it beats the optimizer's
        WARMUP: knobs.Knob(_read_warmup, _write_warmup, _needs_schedule),
        knobs.PRECISION_MODE: knobs.word("context.ascend_config.precision_mode", obstacle=knobs.needs_config),
        knobs.OVERFLOW_MODE: knobs.MINDSPORE_OVERFLOW_MODE,
        SEED: knobs.number("seed"),
    },
    cannot_set={DROP_OVERFLOW: common.ALWAYS_SKIPS, knobs.EMA: "mindformers' wrapper keeps no average"},
    syntax=Syntax(
        defaults={
            "optimizer.weight_decay": 0,
            "parallel.full_batch": True,
            "parallel.parallel_mode": 1,
            "runner_config.batch_size": 1,
        },
        aliases={
            f"runner_config.{name}": (f"--{name}",) for name in ("batch_size", "epochs", "gradient_accumulation_steps")
        },
        overrides=("--options",),
    ),
    base_key="base_config",
    refusals=(r"ValueError: lr_end \(.*\) must be", r"ValueError: The warmup_ratio's value range"),
    signature=(
        *("runner_config", "runner_wrapper", "lr_schedule", "model.model_config", "parallel_config", "run_mode"),
        "use_parallel",
    ),
    amp_levels=tuple(_DTYPES),
    outputs=_outputs,
    rules=_rules,
    meaning=_meaning,
    traps=_traps,
)
