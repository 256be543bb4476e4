"""Hugging Face's Trainer. The config, if any, is either its arguments (JSON or YAML) or DeepSpeed's JSON."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterator, Mapping

from autotune import configs
from autotune.configs.flag_script import FlagScript
from autotune.core.findings import Mismatch
from autotune.core.programs import trainer_versions
from autotune.core.recipe import (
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
from autotune.stacks import common, knob_types
from autotune.stacks.job import Job
from autotune.stacks.resolved_args import ResolvedArgs, Syntax, as_number, dashed, same_name
from autotune.stacks.scaling import Dynamic, Fixed, Policy, scale_knobs
from autotune.stacks.stack import Resume, Stack
from autotune.stacks.training_setup import (
    PRECISIONS,
    WHOLE_RUN,
    Quantity,
    Schedule,
    TrainingSetup,
    optimizer_family,
    quantity,
    span,
    warmup_span,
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
    config = job.config
    has_its_keys = config is not None and any(key in config for key in (*_DEEPSPEED_KEYS, "train_batch_size"))
    return has_its_keys and not isinstance(config, FlagScript)


def _deepspeed(args: ResolvedArgs) -> ResolvedArgs | None:
    """DeepSpeed's JSON, wherever it is. Only writes to the trial's own config are kept."""
    job, config = args.job, args.job.config
    if not _is_deepspeed(job):
        named = args.given("deepspeed")
        if config and isinstance(named, Mapping):
            config = configs.Config(config.path, "", named)
        elif named and (job.workdir / str(named)).is_file():
            config = configs.load(job.workdir / str(named))
        else:
            return None
    view = ResolvedArgs(Job(config), _DEEPSPEED_SCALE)
    if _is_deepspeed(job):
        view.keys = args.keys
    return view


def _repeats(args: ResolvedArgs, name: str) -> list[str]:
    json = _deepspeed(args)
    return [key for key in _REPEATED[name] if json and json.given(key) not in (None, "auto")]


def _set(args: ResolvedArgs, name: str, value: object) -> None:
    args.set(name, value)
    if json := _deepspeed(args):
        for key in _repeats(args, name):
            json.set(key, max(1, as_number(value) or 0) if name == "warmup_steps" else value)


def _pinned(*names: str) -> knob_types.WhyNot:
    def why_not(args: ResolvedArgs) -> str | None:
        keys = [] if _is_deepspeed(args.job) else [key for name in names for key in _repeats(args, name)]
        return f'DeepSpeed\'s JSON fixes {keys[0]}: make it "auto", or name that file as trial.config' if keys else None

    return why_not


def _stated(args: ResolvedArgs, name: str) -> ResolvedArgs:
    """A reference may be DeepSpeed's JSON alone, with no arguments beside it."""
    json, keys = _deepspeed(args), _repeats(args, name)
    if json and keys and not args.has(name):
        return ResolvedArgs(Job(), Syntax({name: json.get(keys[0])}))
    return args


def _read_level(args: ResolvedArgs) -> str:
    return next((half for half in ("fp16", "bf16") if _stated(args, half).is_on(half)), "fp32")


def _write_level(args: ResolvedArgs, level: Value, recipe: Recipe) -> None:
    for half in ("fp16", "bf16"):
        _set(args, half, level == half)
    json = _deepspeed(args)
    if json and level != "fp32" and not json.has(f"{level}.enabled"):  # DeepSpeed's own default is off
        json.set(f"{level}.enabled", True)


def _read_scale(args: ResolvedArgs) -> Policy:
    json = _deepspeed(args)
    if _read_level(args) != "fp16":
        return Fixed(1)
    if json is None:
        return Dynamic(65536, 2000)  # PyTorch's GradScaler
    if scale := json.number("fp16.loss_scale"):
        return Fixed(scale)
    return Dynamic(2 ** min(json.count("fp16.initial_scale_power"), 128), json.number("fp16.loss_scale_window"))


def _write_scale(args: ResolvedArgs, policy: Policy) -> None:
    if json := _deepspeed(args):
        if isinstance(policy, Fixed) or json.number("fp16.loss_scale"):
            json.set("fp16.loss_scale", policy.scale if isinstance(policy, Fixed) else 0)  # 0 means dynamic
        if isinstance(policy, Dynamic) and policy.start:
            json.set("fp16.initial_scale_power", round(math.log2(policy.start)))
        if isinstance(policy, Dynamic) and policy.window:
            json.set("fp16.loss_scale_window", policy.window)


def _needs_deepspeed(args: ResolvedArgs) -> str | None:
    return None if _is_deepspeed(args.job) else "the Trainer has no such flag; name DeepSpeed's JSON as trial.config"


def _read_warmup(args: ResolvedArgs) -> float:
    return _stated(args, "warmup_steps").number("warmup_steps") or args.number("warmup_ratio") or 0


def _is_version_4(job: Job) -> bool:
    """By the trainer's interpreter on this machine."""
    return trainer_versions(job.argv, job.workdir, {**os.environ, **job.env}).get("transformers", "").startswith("4.")


def _write_warmup(args: ResolvedArgs, value: Value, recipe: Recipe) -> None:
    amount, steps = as_number(value) or 0, args.number("max_steps") or -1
    has_ratio = args.has("warmup_ratio") or (0 < amount < 1 and steps < 0 and _is_version_4(args.job))
    if amount < 1 and has_ratio and not _repeats(args, "warmup_steps"):
        args.set("warmup_steps", None)
        args.set("warmup_ratio", amount)
        return
    if amount < 1 and steps > 0:
        amount = math.ceil(amount * steps)  # Transformers 4 takes no fraction here, and 5 has no warmup_ratio
    args.set("warmup_ratio", None)
    _set(args, "warmup_steps", amount if 0 < amount < 1 else round(amount))


def _outputs(args: ResolvedArgs) -> None:
    args.send_to_out("output_dir")
    if args.has("logging_dir"):
        args.send_to_out("logging_dir", "{out}/logs")
    args.set("push_to_hub", False)


def _rules(args: ResolvedArgs, recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    yield from common.fp16_scale_rules(recipe, changed)
    start, steps = as_number(recipe.get(LOSS_SCALE_START)), args.number("max_steps") or -1
    if LOSS_SCALE_START in changed and start and not math.log2(start).is_integer():
        yield "DeepSpeed's dynamic scale starts at a power of two"
    is_fraction = 0 < (as_number(recipe.get(WARMUP)) or 0) < 1
    if WARMUP in changed and is_fraction and steps < 0 and _repeats(args, "warmup_steps"):
        yield "DeepSpeed's JSON counts the warm-up in steps, and without max_steps a fraction has no count"


def _batch(args: ResolvedArgs) -> Quantity | None:
    json, per_device = _deepspeed(args), "per_device_train_batch_size"
    if json and json.number("train_batch_size") and not args.has(per_device):
        return quantity(json, "train_batch_size")
    accumulated = _stated(args, "gradient_accumulation_steps").count("gradient_accumulation_steps")
    sharing = {"devices": args.devices, "accumulated steps": accumulated}
    return quantity(_stated(args, per_device), per_device, sharing)


def _schedule(args: ResolvedArgs) -> Schedule | None:
    json, shape = _deepspeed(args), args.text("lr_scheduler_type")
    if json and json.has("scheduler.type"):
        shapes = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
        shape = shapes.get(json.text("scheduler.type"), "")
    shape = {"constant_with_warmup": "constant", "cosine_with_min_lr": "cosine"}.get(shape, shape)
    return Schedule(shape, WHOLE_RUN if shape in ("linear", "cosine") else None) if shape else None


def _setup(args: ResolvedArgs) -> TrainingSetup:
    if _is_deepspeed(args.job) and not args.argv:  # the arguments are unknown, so their defaults say nothing
        args = ResolvedArgs(args.job, Syntax(in_config=lambda job, name: False))
    steps, is_known = args.number("max_steps") or -1, args.get("num_train_epochs") is not None
    level_known = is_known or _repeats(args, "fp16") or _repeats(args, "bf16")
    warms_up = args.text("lr_scheduler_type") != "constant" or _repeats(args, "warmup_steps")
    warmup = _read_warmup(args) if warms_up else 0
    return TrainingSetup(
        batch=_batch(args),
        lr=quantity(_stated(args, "learning_rate"), "learning_rate"),
        schedule=_schedule(args),
        length=span(steps, "steps") if steps > 0 else span(args.number("num_train_epochs"), "epochs"),
        warmup=warmup_span(warmup) if warmup or is_known else None,
        weight_decay=quantity(_stated(args, "weight_decay"), "weight_decay"),
        optimizer=optimizer_family(args.given("optim")),
        precision=PRECISIONS[_read_level(args)] if level_known else None,
        scale=_read_scale(args) if level_known else None,
    )


def _pitfalls(args: ResolvedArgs) -> Iterator[Mismatch]:
    yield from common.both_halves(args)
    if json := _deepspeed(args):
        for name in filter(args.has, _REPEATED):
            is_switch = name in ("fp16", "bf16")
            for key in _repeats(args, name):
                if json.is_on(key) != args.is_on(name) if is_switch else json.number(key) != args.number(name):
                    yield Mismatch(
                        "refused",
                        f"DeepSpeed's {key} is {json.text(key)} but the Trainer's {name} is {args.text(name)}, "
                        'which the Trainer refuses. Write "auto" in the JSON.',
                    )


HUGGINGFACE = Stack(
    name="huggingface",
    command="python train.py {config}",
    launcher="torchrun",
    bindings={
        AMP_LEVEL: knob_types.Knob(_read_level, _write_level, _pinned("fp16", "bf16")),
        **scale_knobs(_read_scale, _write_scale, why_not=_needs_deepspeed),
        LR: knob_types.Knob(
            lambda args: _stated(args, "learning_rate").number("learning_rate"),
            lambda args, lr, _: _set(args, "learning_rate", lr),
            _pinned("learning_rate"),
        ),
        WARMUP: knob_types.Knob(_read_warmup, _write_warmup, _pinned("warmup_steps")),
        knob_types.OVERFLOW_MODE: knob_types.TORCH_OVERFLOW_MODE,
        SEED: knob_types.number("seed"),
    },
    cannot_set={
        FP32_OPS: "the Trainer takes no list of fp32 layers",
        DROP_OVERFLOW: common.ALWAYS_SKIPS,
        knob_types.EMA: "the Trainer keeps no average",
        knob_types.PRECISION_MODE: common.ONLY_SET_OPTION,
    },
    syntax=Syntax(
        defaults={
            "learning_rate": 5e-5,
            "lr_scheduler_type": "linear",
            "num_train_epochs": 3,
            "per_device_train_batch_size": 8,
            "weight_decay": 0,
        },
        spell=lambda name: tuple(dict.fromkeys((*same_name(name), *dashed(name), name))),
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
    suffixes=(".yaml", ".yml", ".json", ".sh"),
    code_marker=r"(?s)\A(?=.*HfArgumentParser)(?=.*TrainingArguments)|\A(llamafactory|lmf\Z)|from llamafactory",
    resume=Resume("{out}/checkpoint-*", {"resume_from_checkpoint": "{checkpoint}"}, unless=("save_only_model",)),
    amp_levels=tuple(PRECISIONS),
    outputs=_outputs,
    fresh_start=lambda args: args.stop_resuming("resume_from_checkpoint", None),
    rules=_rules,
    longest_warmup=lambda args: args.number("max_steps"),
    setup=_setup,
    pitfalls=_pitfalls,
)
