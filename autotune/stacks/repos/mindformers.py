"""mindspore-lab/mindformers: nested YAML with `base_config` files, overridden by `--a.b v` or `--options a.b=v`."""

import math
from collections.abc import Collection, Iterator

from autotune.core.recipe import AMP_LEVEL, FP32_OPS, LR, OVERFLOW_MODE, SEED, WARMUP, Recipe, Value
from autotune.core.space import names_in
from autotune.stacks import knobs
from autotune.stacks.job import ResolvedArgs, Syntax, as_number
from autotune.stacks.knobs import USUAL_START, Dynamic, Fixed, Knob, Policy
from autotune.stacks.stack import Resume, Stack, StackSignature

WARMUP_RATIO, WARMUP_EPOCHS, WARMUP_STEPS = (f"lr_schedule.warmup_{unit}" for unit in ("ratio", "epochs", "steps"))
_MODEL = "model.model_config."
_DTYPE, _FLASH = f"{_MODEL}compute_dtype", f"{_MODEL}use_flash_attention"
_SCALE, _TOTAL_STEPS = "runner_wrapper.scale_sense", "lr_schedule.total_steps"
_DATA_SEEDS = ("train_dataset.seed", "train_dataset.data_loader.config.seed")
_RUNNER_FLAGS = ("batch_size", "epochs", "gradient_accumulation_steps")
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_PARTS = {  # Each model spells these in one of two ways.
    "layernorm": ("layernorm_compute_type", "layernorm_compute_dtype"),
    "softmax": ("softmax_compute_type", "softmax_compute_dtype"),
    "rotary": ("rotary_dtype",),
    "residual": ("res_dtype", "residual_dtype"),
    "params": ("param_init_type", "params_dtype"),
}


def _is_mcore(args: ResolvedArgs) -> bool:
    return args.has("use_legacy") and not args.is_on("use_legacy")


def _parts(args: ResolvedArgs) -> dict[str, tuple[str, object]]:
    """Each part that the config has, with the setting that keeps it in fp32. A model ignores any other key."""
    found = {part: args.first(*(_MODEL + key for key in keys)) for part, keys in _PARTS.items()}
    # An mcore model has a switch for its residuals, and reads no dtype for them.
    switches = {"residual": (f"{_MODEL}fp32_residual_connection", True)} if _is_mcore(args) else {}
    return {**{part: (key, "float32") for part, key in found.items() if key and part not in switches}, **switches}


def _read_level(args: ResolvedArgs) -> str | None:
    return next((level for level, dtype in _DTYPES.items() if dtype == args.text(_DTYPE)), None)


def _write_level(args: ResolvedArgs, level: Value, recipe: Recipe) -> None:
    """Also sets the half-precision parts, or `fp32` would be no control and `bf16` would keep fp16's range."""
    halves = [key for key, full in _parts(args).values() if full is not True and args.text(key) != full]
    args.update(dict.fromkeys((_DTYPE, *halves), _DTYPES[str(level)]))
    if level == "fp32":
        args.set(_FLASH, False)  # The flash kernel takes only fp16 or bf16.


def _read_fp32(args: ResolvedArgs) -> tuple[str, ...]:
    parts = _parts(args).items()
    return tuple(part for part, (key, full) in parts if (args.is_on(key) if full is True else args.text(key) == full))


def _write_fp32(args: ResolvedArgs, names: Value, recipe: Recipe) -> None:
    args.update(dict(setting for part, setting in _parts(args).items() if part in names_in(names)))


def _write_seed(args: ResolvedArgs, seed: Value, recipe: Recipe) -> None:
    args.update(dict.fromkeys(("seed", *filter(args.has, _DATA_SEEDS)), seed))


def _read_scale(args: ResolvedArgs) -> Policy:
    if (plain := args.number(_SCALE)) is not None:
        return Fixed(plain)
    if not args.has(_SCALE):  # mindformers fills in a missing section, but never a missing key.
        return Fixed(1) if args.has("runner_wrapper") else Dynamic(USUAL_START, 1000)
    scale = args.number(f"{_SCALE}.loss_scale_value")
    if args.text(f"{_SCALE}.type").startswith("Fixed") or args.number(f"{_SCALE}.scale_factor") == 1:
        return Fixed(scale or 1)
    return Dynamic(scale, args.number(f"{_SCALE}.scale_window"))


def _write_scale(args: ResolvedArgs, policy: Policy) -> None:
    is_cell, was_fixed = args.has(f"{_SCALE}.type"), isinstance(_read_scale(args), Fixed)
    if not args.has("runner_wrapper"):
        args.update({"runner_wrapper.type": "MFTrainOneStepCell", "runner_wrapper.use_clip_grad": True})
    if isinstance(policy, Fixed):  # The scale must be a float, as the wrapper makes a tensor of its own type.
        args.set(f"{_SCALE}.loss_scale_value" if is_cell and was_fixed else _SCALE, float(policy.scale))
        return
    cell = {
        "type": "DynamicLossScaleUpdateCell",
        "loss_scale_value": policy.start or USUAL_START,
        "scale_factor": args.number(f"{_SCALE}.scale_factor") if is_cell and not was_fixed else 2,
        "scale_window": policy.window or 1000,
    }
    if is_cell:
        args.update({f"{_SCALE}.{key}": value for key, value in cell.items()})
    else:
        args.set(_SCALE, None)  # A mapping cannot stand on the command line.
        args.keys[_SCALE] = cell


def read_warmup(args: ResolvedArgs) -> float:
    return args.number(WARMUP_RATIO, WARMUP_EPOCHS, WARMUP_STEPS) or 0


def _write_warmup(args: ResolvedArgs, value: Value, recipe: Recipe) -> None:
    amount = as_number(value) or 0
    if 0 < amount < 1 or (amount == 0 and args.has(WARMUP_RATIO)):
        args.set(WARMUP_RATIO, amount)
    else:
        args.update({WARMUP_RATIO: None, args.first(WARMUP_EPOCHS) or WARMUP_STEPS: round(amount)})


def _needs_dtype(args: ResolvedArgs) -> str | None:
    return None if _read_level(args) else f"the config has no {_DTYPE}"


def _needs_schedule(args: ResolvedArgs) -> str | None:
    return None if args.has("lr_schedule") else "the config has no lr_schedule"


def _rules(args: ResolvedArgs, recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    if FP32_OPS in changed:
        added, known = set(names_in(recipe[FP32_OPS])) - set(_read_fp32(args)), _parts(args)
        if added - set(_PARTS) or not added & set(known):
            yield f"this config has a dtype only for: {', '.join(known) or 'the whole model'}"
        if "softmax" in added and args.is_on(_FLASH):
            yield "flash attention has its own softmax, which no dtype reaches"


def cards_needed(args: ResolvedArgs) -> int | None:
    """The cards over which the config shards the model. With no `data_parallel`, any number will do."""
    is_semi_auto = args.text("parallel.parallel_mode").lower() in ("1", "semi_auto_parallel")
    if not (args.is_on("use_parallel") and is_semi_auto) or args.number("parallel_config.data_parallel") is None:
        return None
    sizes = ("data_parallel", "model_parallel", "context_parallel", "pipeline_stage")
    return math.prod(args.count(f"parallel_config.{size}") for size in sizes)


def _checkpoint_format(args: ResolvedArgs) -> str:
    """An mcore model ignores the format that its callback names."""
    formats = (entry.get("checkpoint_format") for entry in args.get("callbacks") or () if isinstance(entry, dict))
    return "safetensors" if _is_mcore(args) else next(filter(None, formats), "ckpt")


STACK = Stack(
    name="mindformers",
    framework="mindspore",
    command="python run_mindformer.py --config {config}",
    signature=StackSignature(
        "base_config runner_config runner_wrapper lr_schedule model.model_config parallel_config run_mode use_parallel"
    ),
    bindings={
        AMP_LEVEL: Knob(_read_level, _write_level, _needs_dtype, tuple(_DTYPES)),
        FP32_OPS: Knob(_read_fp32, _write_fp32, knobs.needs_config),
        **knobs.unless(knobs.needs_config, knobs.scale_knobs(_read_scale, _write_scale)),
        LR: knobs.number("lr_schedule.learning_rate", why_not=_needs_schedule),
        WARMUP: Knob(read_warmup, _write_warmup, _needs_schedule),
        "precision_mode": knobs.word("context.ascend_config.precision_mode", why_not=knobs.needs_config),
        OVERFLOW_MODE: knobs.MINDSPORE_OVERFLOW_MODE,
        SEED: Knob(lambda args: args.number("seed"), _write_seed),
    },
    syntax=Syntax(
        defaults={
            "optimizer.weight_decay": 0,
            "parallel.full_batch": True,
            "parallel.parallel_mode": 1,
            "runner_config.batch_size": 1,
        },
        aliases={f"runner_config.{key}": (f"--{key}",) for key in _RUNNER_FLAGS},
        overrides=("--options",),
    ),
    base_key="base_config",
    metric_switch=lambda args: "do_eval",
    distribution_switch=lambda args: "use_parallel",
    output="output_dir",
    isolation={"context.device_id": 0},  # A trial's cards are numbered from 0.
    fresh_start={"resume_training": {"resume_training": False, "load_checkpoint": ""}},
    resume=Resume(
        "{out}/checkpoint/*/*.json",  # The JSON is written after the weights.
        {
            "load_checkpoint": "{out}/checkpoint",  # mindformers finds the last checkpoint that every rank has.
            "load_ckpt_format": _checkpoint_format,
            "auto_trans_ckpt": False,
            "resume_training": True,
            "ignore_data_skip": False,
            "data_skip_steps": None,  # This would override the checkpoint's own place in the data.
        },
    ),
    rules=_rules,
    longest_warmup=lambda args: args.number("runner_config.epochs" if args.has(WARMUP_EPOCHS) else _TOTAL_STEPS),
    final_lr="lr_schedule.lr_end",
    refusals=(r"ValueError: lr_end \(.*\) must be", r"ValueError: The warmup_ratio's value range"),
)
