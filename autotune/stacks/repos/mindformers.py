"""mindspore-lab/mindformers: nested YAML with `base_config` files, overridden by `--a.b v` or `--options a.b=v`."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterator

from autotune.core.recipe import AMP_LEVEL, FP32_OPS, LR, OVERFLOW_MODE, SEED, WARMUP, Recipe, Value
from autotune.core.space import names_in
from autotune.stacks import knobs
from autotune.stacks.knobs import USUAL_START, Dynamic, Fixed, Policy, scale_knobs
from autotune.stacks.resolved_args import ResolvedArgs, Syntax, as_number
from autotune.stacks.stack import Resume, Stack

_MODEL = "model.model_config."
_TOTAL_STEPS = "lr_schedule.total_steps"
_SCALE = "runner_wrapper.scale_sense"
WARMUP_RATIO, WARMUP_EPOCHS, WARMUP_STEPS = (f"lr_schedule.warmup_{unit}" for unit in ("ratio", "epochs", "steps"))
_FLASH, _FP32_RESIDUAL = f"{_MODEL}use_flash_attention", f"{_MODEL}fp32_residual_connection"
_DATA_SEEDS = ("train_dataset.seed", "train_dataset.data_loader.config.seed")
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_PARTS = {  # Each model spells these in one of two ways.
    "layernorm": ("layernorm_compute_type", "layernorm_compute_dtype"),
    "softmax": ("softmax_compute_type", "softmax_compute_dtype"),
    "rotary": ("rotary_dtype",),
    "residual": ("res_dtype", "residual_dtype"),
    "params": ("param_init_type", "params_dtype"),
}


def _parts(args: ResolvedArgs) -> dict[str, str]:
    """The key of each part that the config has. A model silently ignores any other key."""
    found = {part: args.first(*(_MODEL + key for key in keys)) for part, keys in _PARTS.items()}
    return {part: key for part, key in found.items() if key and not (part == "residual" and _is_mcore(args))}


def _is_mcore(args: ResolvedArgs) -> bool:
    """True for an mcore model, which has a switch for its residuals and reads no dtype for them."""
    return args.has("use_legacy") and not args.is_on("use_legacy")


def read_level(args: ResolvedArgs) -> str | None:
    return next((level for level, dtype in _DTYPES.items() if dtype == args.text(f"{_MODEL}compute_dtype")), None)


def _write_level(args: ResolvedArgs, level: Value, recipe: Recipe) -> None:
    """Parts in half precision follow, or `fp32` would be no control and `bf16` would keep fp16's range."""
    halves = [key for key in _parts(args).values() if args.text(key) != "float32"]
    for key in (f"{_MODEL}compute_dtype", *halves):
        args.set(key, _DTYPES[str(level)])
    if level == "fp32":
        args.set(_FLASH, False)  # The flash kernel takes only fp16 or bf16.


def _read_fp32(args: ResolvedArgs) -> Value:
    parts = tuple(part for part, key in _parts(args).items() if args.text(key) == "float32")
    return (*parts, "residual") if _is_mcore(args) and args.is_on(_FP32_RESIDUAL) else parts


def _write_fp32(args: ResolvedArgs, names: Value, recipe: Recipe) -> None:
    for part, key in _parts(args).items():
        if part in names_in(names):
            args.set(key, "float32")
    if _is_mcore(args) and "residual" in names_in(names):
        args.set(_FP32_RESIDUAL, True)


def _write_seed(args: ResolvedArgs, seed: Value, recipe: Recipe) -> None:
    for key in ("seed", *filter(args.has, _DATA_SEEDS)):
        args.set(key, seed)


def read_scale(args: ResolvedArgs) -> Policy:
    if (plain := args.number(_SCALE)) is not None:
        return Fixed(plain)
    if not args.has(_SCALE):  # mindformers fills in a missing section, but never a missing key.
        return Fixed(1) if args.has("runner_wrapper") else Dynamic(USUAL_START, 1000)
    scale = args.number(f"{_SCALE}.loss_scale_value")
    if args.text(f"{_SCALE}.type").startswith("Fixed") or args.number(f"{_SCALE}.scale_factor") == 1:
        return Fixed(scale or 1)
    return Dynamic(scale, args.number(f"{_SCALE}.scale_window"))


def _write_scale(args: ResolvedArgs, policy: Policy) -> None:
    is_cell = args.has(f"{_SCALE}.type")
    if not args.has("runner_wrapper"):
        args.set("runner_wrapper.type", "MFTrainOneStepCell")
        args.set("runner_wrapper.use_clip_grad", True)
    if isinstance(policy, Fixed):
        stays_a_cell = is_cell and isinstance(read_scale(args), Fixed)
        # A float: the wrapper makes a tensor of the number's own type.
        args.set(f"{_SCALE}.loss_scale_value" if stays_a_cell else _SCALE, float(policy.scale))
        return
    was_dynamic = isinstance(read_scale(args), Dynamic)
    cell = {
        "type": "DynamicLossScaleUpdateCell",
        "loss_scale_value": policy.start or USUAL_START,
        "scale_factor": args.number(f"{_SCALE}.scale_factor") if is_cell and was_dynamic else 2,
        "scale_window": policy.window or 1000,
    }
    if not is_cell:
        args.set(_SCALE, None)  # A mapping cannot stand on the command line.
        args.keys[_SCALE] = cell
        return
    for key, value in cell.items():
        args.set(f"{_SCALE}.{key}", value)


def read_warmup(args: ResolvedArgs) -> Value:
    return args.number(args.first(WARMUP_RATIO, WARMUP_EPOCHS, WARMUP_STEPS) or WARMUP_STEPS) or 0


def _write_warmup(args: ResolvedArgs, value: Value, recipe: Recipe) -> None:
    amount = as_number(value) or 0
    if 0 < amount < 1 or (amount == 0 and args.has(WARMUP_RATIO)):
        args.set(WARMUP_RATIO, amount)
    else:
        args.set(WARMUP_RATIO, None)
        args.set(WARMUP_EPOCHS if args.has(WARMUP_EPOCHS) else WARMUP_STEPS, round(amount))


def _needs_dtype(args: ResolvedArgs) -> str | None:
    return None if read_level(args) else f"the config has no {_MODEL}compute_dtype"


def _rules(args: ResolvedArgs, recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    if FP32_OPS in changed:
        added = set(names_in(recipe[FP32_OPS])) - set(names_in(_read_fp32(args)))
        known = [*_parts(args), *(["residual"] if _is_mcore(args) else [])]
        if added - set(_PARTS) or not added & set(known):
            yield f"this config has a dtype only for: {', '.join(known) or 'the whole model'}"
        if "softmax" in added and args.is_on(_FLASH):
            yield "flash attention has its own softmax, which no dtype reaches"


def _cards_needed(args: ResolvedArgs) -> int | None:
    if not (args.is_on("use_parallel") and args.text("parallel.parallel_mode").lower() in ("1", "semi_auto_parallel")):
        return None
    sizes = ("data_parallel", "model_parallel", "context_parallel", "pipeline_stage")
    if args.number("parallel_config.data_parallel") is None:  # mindformers then chooses it.
        return None
    return math.prod(args.count(f"parallel_config.{size}") for size in sizes)


def _register_path(args: ResolvedArgs) -> list[str]:
    """A research model's code lies in a folder above its config."""
    config, module = args.job.config, args.text(f"{_MODEL}auto_register").partition(".")[0]
    folders = [folder for folder in config.path.parents if (folder / f"{module}.py").is_file()] if config else []
    return ["--register_path", os.path.relpath(folders[0], args.job.workdir)] if module and folders else []


def _checkpoint_format(args: ResolvedArgs) -> str:
    if _is_mcore(args):  # Such a model ignores the callback's format.
        return "safetensors"
    formats = (entry.get("checkpoint_format") for entry in args.get("callbacks") or () if isinstance(entry, dict))
    return next(filter(None, formats), "ckpt")


MINDFORMERS = Stack(
    name="mindformers",
    command="python run_mindformer.py --config {config}",
    init_args=_register_path,
    bindings={
        AMP_LEVEL: knobs.Knob(read_level, _write_level, _needs_dtype),
        FP32_OPS: knobs.Knob(_read_fp32, _write_fp32, knobs.needs_config),
        **scale_knobs(read_scale, _write_scale, why_not=knobs.needs_config),
        LR: knobs.number("lr_schedule.learning_rate", why_not=knobs.needs("lr_schedule")),
        WARMUP: knobs.Knob(read_warmup, _write_warmup, knobs.needs("lr_schedule")),
        knobs.PRECISION_MODE: knobs.word("context.ascend_config.precision_mode", why_not=knobs.needs_config),
        OVERFLOW_MODE: knobs.MINDSPORE_OVERFLOW_MODE,
        SEED: knobs.Knob(lambda args: args.number("seed"), _write_seed),
    },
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
        *("base_config", "runner_config", "runner_wrapper", "lr_schedule", "model.model_config", "parallel_config"),
        *("run_mode", "use_parallel"),
    ),
    distribution_switch=lambda args: "use_parallel",
    metric_switch=lambda args: "do_eval",
    cards_needed=_cards_needed,
    # Given the folder, it finds the last checkpoint that every rank has. The JSON is written after the weights.
    resume=Resume(
        "{out}/checkpoint/*/*.json",
        {
            "load_checkpoint": "{out}/checkpoint",
            "load_ckpt_format": _checkpoint_format,
            "auto_trans_ckpt": False,
            "resume_training": True,
            "ignore_data_skip": False,
            "data_skip_steps": None,  # This would override the checkpoint's own place in the data.
        },
    ),
    amp_levels=tuple(_DTYPES),
    output="output_dir",
    isolation={"context.device_id": 0},  # A trial's cards are numbered from 0.
    fresh_start={"resume_training": {"resume_training": False, "load_checkpoint": ""}},
    rules=_rules,
    longest_warmup=lambda args: args.number("runner_config.epochs" if args.has(WARMUP_EPOCHS) else _TOTAL_STEPS),
    final_lr="lr_schedule.lr_end",
)
