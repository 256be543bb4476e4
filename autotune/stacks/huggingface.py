"""Hugging Face's Trainer. The config, if any, is either its arguments (JSON or YAML) or DeepSpeed's JSON."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping

from autotune import configs
from autotune.stacks import common, knobs
from autotune.stacks.job import Job
from autotune.stacks.meaning import (
    PRECISIONS,
    WHOLE_RUN,
    Figure,
    Meaning,
    Schedule,
    figure,
    optimizer_family,
    span,
    warmup_span,
)
from autotune.stacks.scaling import Dynamic, Fixed, Policy, scale_knobs
from autotune.stacks.settings import Settings, Syntax, as_number, dashed, same_name
from autotune.stacks.stack import Stack
from autotune.values.findings import Mismatch
from autotune.values.recipe import (
    AMP_LEVEL,
    DROP_OVERFLOW,
    FP32_OPS,
    LOSS_SCALE_START,
    LR,
    SEED,
    WARMUP,
    Recipe,
    Value,
)

_DEEPSPEED_KEYS = (
    "zero_optimization",
    "train_micro_batch_size_per_gpu",
    "fp16.enabled",
    "fp16.loss_scale",
    "bf16.enabled",
)
# Where DeepSpeed's JSON repeats an argument. The two must agree, unless the JSON says "auto".
_REPEATED = {
    "learning_rate": ("optimizer.params.lr", "scheduler.params.warmup_max_lr"),
    "weight_decay": ("optimizer.params.weight_decay",),
    "warmup_steps": ("scheduler.params.warmup_num_steps",),
    "per_device_train_batch_size": ("train_micro_batch_size_per_gpu",),
    "gradient_accumulation_steps": ("gradient_accumulation_steps",),
    "fp16": ("fp16.enabled",),
    "bf16": ("bf16.enabled",),
}
_DEEPSPEED_SCALE = Syntax({"fp16.initial_scale_power": 16, "fp16.loss_scale_window": 1000}, spell=lambda name: ())


def _is_deepspeed(job: Job) -> bool:
    return job.config is not None and any(key in job.config for key in (*_DEEPSPEED_KEYS, "train_batch_size"))


def _deepspeed(settings: Settings) -> Settings | None:
    """DeepSpeed's JSON, wherever it is. Only writes to the trial's own config are kept."""
    job, config = settings.job, settings.job.config
    if not _is_deepspeed(job):
        named = settings.given("deepspeed")
        if config and isinstance(named, Mapping):
            config = configs.Config(config.path, "", named)
        elif named and (job.workdir / str(named)).is_file():
            config = configs.load(job.workdir / str(named))
        else:
            return None
    view = Settings(Job(config), _DEEPSPEED_SCALE)
    if _is_deepspeed(job):
        view.keys = settings.keys
    return view


def _repeats(settings: Settings, name: str) -> list[str]:
    json = _deepspeed(settings)
    return [key for key in _REPEATED[name] if json and json.given(key) not in (None, "auto")]


def _set(settings: Settings, name: str, value: object) -> None:
    settings.set(name, value)
    if json := _deepspeed(settings):
        for key in _repeats(settings, name):
            json.set(key, max(1, as_number(value) or 0) if name == "warmup_steps" else value)


def _pinned(*names: str) -> knobs.Obstacle:
    def obstacle(settings: Settings) -> str | None:
        keys = [] if _is_deepspeed(settings.job) else [key for name in names for key in _repeats(settings, name)]
        return f'DeepSpeed\'s JSON fixes {keys[0]}: make it "auto", or name that file as trial.config' if keys else None

    return obstacle


def _stated(settings: Settings, name: str) -> Settings:
    """A reference may be DeepSpeed's JSON alone, with no arguments beside it."""
    json, keys = _deepspeed(settings), _repeats(settings, name)
    if json and keys and not settings.has(name):
        return Settings(Job(), Syntax({name: json.get(keys[0])}))
    return settings


def _read_level(settings: Settings) -> str:
    return next((half for half in ("fp16", "bf16") if _stated(settings, half).is_on(half)), "fp32")


def _write_level(settings: Settings, level: Value, recipe: Recipe) -> None:
    for half in ("fp16", "bf16"):
        _set(settings, half, level == half)
    json = _deepspeed(settings)
    if json and level != "fp32" and not json.has(f"{level}.enabled"):  # DeepSpeed's own default is off
        json.set(f"{level}.enabled", True)


def _read_scale(settings: Settings) -> Policy:
    json = _deepspeed(settings)
    if _read_level(settings) != "fp16":
        return Fixed(1)
    if json is None:
        return Dynamic(65536, 2000)  # PyTorch's GradScaler
    if scale := json.number("fp16.loss_scale"):
        return Fixed(scale)
    return Dynamic(2 ** min(json.count("fp16.initial_scale_power"), 128), json.number("fp16.loss_scale_window"))


def _write_scale(settings: Settings, policy: Policy) -> None:
    if json := _deepspeed(settings):
        if isinstance(policy, Fixed) or json.number("fp16.loss_scale"):
            json.set("fp16.loss_scale", policy.scale if isinstance(policy, Fixed) else 0)  # 0 means dynamic
        if isinstance(policy, Dynamic) and policy.start:
            json.set("fp16.initial_scale_power", round(math.log2(policy.start)))
        if isinstance(policy, Dynamic) and policy.window:
            json.set("fp16.loss_scale_window", policy.window)


def _needs_deepspeed(settings: Settings) -> str | None:
    return (
        None if _is_deepspeed(settings.job) else "the Trainer has no such flag; name DeepSpeed's JSON as trial.config"
    )


def _read_warmup(settings: Settings) -> float:
    return _stated(settings, "warmup_steps").number("warmup_steps") or settings.number("warmup_ratio") or 0


def _write_warmup(settings: Settings, value: Value, recipe: Recipe) -> None:
    amount, steps = as_number(value) or 0, settings.number("max_steps") or -1
    if amount < 1 and settings.has("warmup_ratio") and not _repeats(settings, "warmup_steps"):
        settings.set("warmup_steps", None)
        settings.set("warmup_ratio", amount)
        return
    if amount < 1 and steps > 0:
        amount = math.ceil(amount * steps)  # Transformers 4 takes no fraction here, and 5 has no warmup_ratio
    settings.set("warmup_ratio", None)
    _set(settings, "warmup_steps", amount if 0 < amount < 1 else round(amount))


def _outputs(settings: Settings) -> None:
    common.send_to_out(settings, "output_dir")
    if settings.has("logging_dir"):
        common.send_to_out(settings, "logging_dir", "{out}/logs")
    common.stop_resuming(settings, "resume_from_checkpoint", None)
    if settings.is_on("push_to_hub"):
        settings.set("push_to_hub", False)


def _rules(settings: Settings, recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    yield from common.fp16_scale_rules(recipe, changed)
    start, steps = as_number(recipe.get(LOSS_SCALE_START)), settings.number("max_steps") or -1
    if LOSS_SCALE_START in changed and start and not math.log2(start).is_integer():
        yield "DeepSpeed's dynamic scale starts at a power of two"
    is_fraction = 0 < (as_number(recipe.get(WARMUP)) or 0) < 1
    if WARMUP in changed and is_fraction and steps < 0 and _repeats(settings, "warmup_steps"):
        yield "DeepSpeed's JSON counts the warm-up in steps, and without max_steps a fraction has no count"
    yield from common.schedule_rules(recipe, changed, length=steps)


def _batch(settings: Settings) -> Figure | None:
    json, per_device = _deepspeed(settings), "per_device_train_batch_size"
    if json and json.number("train_batch_size") and not settings.has(per_device):
        return figure(json, "train_batch_size")
    accumulated = _stated(settings, "gradient_accumulation_steps").count("gradient_accumulation_steps")
    sharing = {"devices": max(1, int(settings.job.devices)), "accumulated steps": accumulated}
    return figure(_stated(settings, per_device), per_device, sharing)


def _schedule(settings: Settings) -> Schedule | None:
    json, shape = _deepspeed(settings), settings.text("lr_scheduler_type")
    if json and json.has("scheduler.type"):
        shapes = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
        shape = shapes.get(json.text("scheduler.type"), "")
    shape = {"constant_with_warmup": "constant", "cosine_with_min_lr": "cosine"}.get(shape, shape)
    return Schedule(shape, WHOLE_RUN if shape in ("linear", "cosine") else None) if shape else None


def _meaning(settings: Settings) -> Meaning:
    if _is_deepspeed(settings.job) and not settings.argv:  # the arguments are unknown, so their defaults say nothing
        settings = Settings(settings.job, Syntax(in_config=lambda job, name: False))
    steps, is_known = settings.number("max_steps") or -1, settings.get("num_train_epochs") is not None
    level_known = is_known or _repeats(settings, "fp16") or _repeats(settings, "bf16")
    warms_up = settings.text("lr_scheduler_type") != "constant" or _repeats(settings, "warmup_steps")
    warmup = _read_warmup(settings) if warms_up else 0
    return Meaning(
        batch=_batch(settings),
        lr=figure(_stated(settings, "learning_rate"), "learning_rate"),
        schedule=_schedule(settings),
        length=span(steps, "steps") if steps > 0 else span(settings.number("num_train_epochs"), "epochs"),
        warmup=warmup_span(warmup) if warmup or is_known else None,
        weight_decay=figure(_stated(settings, "weight_decay"), "weight_decay"),
        optimizer=optimizer_family(settings.given("optim")),
        precision=PRECISIONS[_read_level(settings)] if level_known else None,
        scale=_read_scale(settings) if level_known else None,
    )


def _traps(settings: Settings) -> Iterator[Mismatch]:
    yield from common.both_halves(settings)
    if json := _deepspeed(settings):
        for name in filter(settings.has, _REPEATED):
            is_switch = name in ("fp16", "bf16")
            for key in _repeats(settings, name):
                if json.is_on(key) != settings.is_on(name) if is_switch else json.number(key) != settings.number(name):
                    yield Mismatch(
                        "refused",
                        f"DeepSpeed's {key} is {json.text(key)} but the Trainer's {name} is {settings.text(name)}, "
                        'which the Trainer refuses. Write "auto" in the JSON.',
                    )


HUGGINGFACE = Stack(
    name="huggingface",
    command="python train.py {config}",
    bindings={
        AMP_LEVEL: knobs.Knob(_read_level, _write_level, _pinned("fp16", "bf16")),
        **scale_knobs(_read_scale, _write_scale, obstacle=_needs_deepspeed),
        LR: knobs.Knob(
            lambda settings: _stated(settings, "learning_rate").number("learning_rate"),
            lambda settings, lr, _: _set(settings, "learning_rate", lr),
            _pinned("learning_rate"),
        ),
        WARMUP: knobs.Knob(_read_warmup, _write_warmup, _pinned("warmup_steps")),
        knobs.OVERFLOW_MODE: knobs.TORCH_OVERFLOW_MODE,
        SEED: knobs.number("seed"),
    },
    cannot_set={
        FP32_OPS: "the Trainer takes no list of fp32 layers",
        DROP_OVERFLOW: common.ALWAYS_SKIPS,
        knobs.EMA: "the Trainer keeps no average",
        knobs.PRECISION_MODE: knobs.TORCH_PRECISION_MODE,
    },
    syntax=Syntax(
        defaults={
            "learning_rate": 5e-5,
            "lr_scheduler_type": "linear",
            "num_train_epochs": 3,
            "per_device_train_batch_size": 8,
            "weight_decay": 0,
        },
        spell=lambda name: tuple(dict.fromkeys(same_name(name) + dashed(name))),
        switches=dict.fromkeys(("fp16", "bf16", "push_to_hub"), 1),
        in_config=lambda job, name: job.config is not None and not _is_deepspeed(job),
    ),
    refusals=(
        r"ValueError: Your setup doesn't support bf16",
        r"ValueError: (fp16|FP16|bf16) [Mm]ixed precision",
        r"ValueError: At most one of fp16 and bf16",
        r"ValueError: Please correct the following DeepSpeed config values",
        r"ValueError: Type (fp16|bf16) is not supported",
        r"error: argument --warmup_steps\S*: invalid int value",
    ),
    signature=("per_device_train_batch_size", "num_train_epochs", "lr_scheduler_type", *_DEEPSPEED_KEYS),
    hints=("model_name_or_path", "logging_steps", "output_dir", "learning_rate", "train_batch_size"),
    amp_levels=tuple(PRECISIONS),
    outputs=_outputs,
    rules=_rules,
    meaning=_meaning,
    traps=_traps,
)
