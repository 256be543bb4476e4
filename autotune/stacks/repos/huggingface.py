"""Hugging Face's Trainer. The config, if any, is either its arguments (JSON or YAML) or DeepSpeed's JSON."""

import math
from collections.abc import Collection, Iterator, Mapping

from autotune import configs
from autotune.commands.flag_script import FlagScript
from autotune.core.recipe import AMP_LEVEL, LOSS_SCALE_START, LR, OVERFLOW_MODE, SEED, WARMUP, Recipe, Value
from autotune.stacks import knobs
from autotune.stacks.job import Job, ResolvedArgs, Syntax, as_number, dashed
from autotune.stacks.knobs import Dynamic, Fixed, Knob, Policy
from autotune.stacks.stack import Resume, Stack, StackSignature

_DEEPSPEED_KEYS = "zero_optimization train_micro_batch_size_per_gpu fp16.enabled fp16.loss_scale bf16.enabled"
_DEEPSPEED = Syntax({"fp16.initial_scale_power": 16, "fp16.loss_scale_window": 1000}, spell=lambda name: ())
# DeepSpeed's JSON repeats these arguments. The two must agree, unless the JSON says "auto".
REPEATED = {
    "learning_rate": ("optimizer.params.lr", "scheduler.params.warmup_max_lr"),
    "weight_decay": ("optimizer.params.weight_decay",),
    "warmup_steps": ("scheduler.params.warmup_num_steps",),
    "per_device_train_batch_size": ("train_micro_batch_size_per_gpu",),
    "gradient_accumulation_steps": ("gradient_accumulation_steps",),
    "fp16": ("fp16.enabled",),
    "bf16": ("bf16.enabled",),
}
_HALVES = {"float16": "fp16", "fp16": "fp16", "bfloat16": "bf16", "bf16": "bf16"}
# These settings keep half precision in an fp32 run or refuse one. Each has the values that do so, and its cure.
_NOT_IN_FP32: Mapping[str, tuple[Collection[str], object]] = {
    **dict.fromkeys(("pure_bf16", "bf16_full_eval", "fp16_full_eval", "tf32"), (("true",), False)),
    **dict.fromkeys(("dtype", "torch_dtype"), (("auto",), "float32")),
    "mixed_precision": (_HALVES, "no"),
    "attn_implementation": (("flash_attention_2", "flash_attention_3"), "sdpa"),
    "flash_attn": (("fa2", "fa3"), "sdpa"),
}


def is_deepspeed(job: Job) -> bool:
    """True if the job's config is DeepSpeed's JSON."""
    config = None if isinstance(job.config, FlagScript) else job.config
    return config is not None and any(key in config for key in (*_DEEPSPEED_KEYS.split(), "train_batch_size"))


def deepspeed(args: ResolvedArgs) -> ResolvedArgs:
    """DeepSpeed's settings, with no config if the job has none. Edits last only if the JSON is `trial.config`."""
    job, named = args.job, args.given("deepspeed")
    if is_deepspeed(job):
        view = ResolvedArgs(Job(job.config), _DEEPSPEED)
        view.keys = args.keys
        return view
    if job.config and isinstance(named, Mapping):
        return ResolvedArgs(Job(configs.Config(job.config.path, "", named)), _DEEPSPEED)
    path = job.workdir / str(named)
    return ResolvedArgs(Job(configs.load(path) if named and path.is_file() else None), _DEEPSPEED)


def repeats(args: ResolvedArgs, name: str) -> list[str]:
    """The keys in which DeepSpeed's JSON gives this argument a value of its own."""
    json = deepspeed(args)
    return [key for key in REPEATED[name] if json.given(key) not in (None, "auto")]


def stated(args: ResolvedArgs, name: str) -> ResolvedArgs:
    """The settings from which to read an argument. A reference may be DeepSpeed's JSON alone, with no arguments."""
    keys = [] if args.has(name) else repeats(args, name)
    return ResolvedArgs(Job(), Syntax({name: deepspeed(args).get(keys[0])})) if keys else args


def _set(args: ResolvedArgs, name: str, value: object) -> None:
    args.set(name, value)
    repeated = max(1, as_number(value) or 0) if name == "warmup_steps" else value
    deepspeed(args).update(dict.fromkeys(repeats(args, name), repeated))


def _fixed_by_deepspeed(*names: str) -> knobs.WhyNot:
    def why_not(args: ResolvedArgs) -> str | None:
        keys = [] if is_deepspeed(args.job) else [key for name in names for key in repeats(args, name)]
        return f'DeepSpeed\'s JSON fixes {keys[0]}: make it "auto", or name that file as trial.config' if keys else None

    return why_not


def _needs_deepspeed(args: ResolvedArgs) -> str | None:
    return None if is_deepspeed(args.job) else "the Trainer has no such flag; name DeepSpeed's JSON as trial.config"


def _read_level(args: ResolvedArgs) -> str:
    """With neither switch, the job still runs in half precision if its weights or its launcher say so."""
    switched = (half for half in ("fp16", "bf16") if stated(args, half).is_on(half))
    named = (_HALVES.get(args.text(name)) for name in ("dtype", "torch_dtype", "model_dtype", "mixed_precision"))
    return next(switched, None) or next(filter(None, named), "bf16" if args.is_on("pure_bf16") else "fp32")


def _write_level(args: ResolvedArgs, level: Value, recipe: Recipe) -> None:
    for half in ("fp16", "bf16"):
        _set(args, half, level == half)
    if level == "fp32":
        args.update({name: full for name, (halves, full) in _NOT_IN_FP32.items() if args.text(name).lower() in halves})
    elif is_deepspeed(args.job) and not deepspeed(args).has(f"{level}.enabled"):  # DeepSpeed's own default is off.
        deepspeed(args).set(f"{level}.enabled", True)


def _read_scale(args: ResolvedArgs) -> Policy:
    json = deepspeed(args)
    if _read_level(args) != "fp16":
        return Fixed(1)
    if scale := json.number("fp16.loss_scale"):
        return Fixed(scale)
    return Dynamic(2 ** min(json.count("fp16.initial_scale_power"), 128), json.number("fp16.loss_scale_window"))


def _write_scale(args: ResolvedArgs, policy: Policy) -> None:
    json = deepspeed(args)
    if isinstance(policy, Fixed) or json.number("fp16.loss_scale"):
        json.set("fp16.loss_scale", policy.scale if isinstance(policy, Fixed) else 0)  # 0 means dynamic.
    if isinstance(policy, Dynamic) and policy.start:
        json.set("fp16.initial_scale_power", round(math.log2(policy.start)))
    if isinstance(policy, Dynamic) and policy.window:
        json.set("fp16.loss_scale_window", policy.window)


def read_warmup(args: ResolvedArgs) -> float:
    return stated(args, "warmup_steps").number("warmup_steps") or args.number("warmup_ratio") or 0


def _write_warmup(args: ResolvedArgs, value: Value, recipe: Recipe) -> None:
    amount, steps = as_number(value) or 0, args.number("max_steps") or -1
    is_version_4 = args.job.versions.get("transformers", "").startswith("4.")
    has_ratio = args.has("warmup_ratio") or (0 < amount < 1 and steps < 0 and is_version_4)
    if amount < 1 and has_ratio and not repeats(args, "warmup_steps"):
        args.update({"warmup_steps": None, "warmup_ratio": amount})
        return
    if amount < 1 and steps > 0:
        amount = math.ceil(amount * steps)  # Transformers 4 takes no fraction here, and 5 has no warmup_ratio.
    args.set("warmup_ratio", None)
    _set(args, "warmup_steps", amount if 0 < amount < 1 else round(amount))


def _rules(args: ResolvedArgs, recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    start, steps = as_number(recipe.get(LOSS_SCALE_START)), args.number("max_steps") or -1
    if LOSS_SCALE_START in changed and start and not math.log2(start).is_integer():
        yield "DeepSpeed's dynamic scale starts at a power of two"
    is_fraction = 0 < (as_number(recipe.get(WARMUP)) or 0) < 1
    if WARMUP in changed and is_fraction and steps < 0 and repeats(args, "warmup_steps"):
        yield "DeepSpeed's JSON counts the warm-up in steps, and without max_steps a fraction has no count"


STACK = Stack(
    name="huggingface",
    framework="torch",
    command="python train.py {config}",
    signature=StackSignature(
        own=f"per_device_train_batch_size num_train_epochs lr_scheduler_type {_DEEPSPEED_KEYS}",
        shared="model_name_or_path logging_steps output_dir learning_rate train_batch_size",
        suffixes=(".yaml", ".yml", ".json", ".sh"),
        code=r"(?s)\A(?=.*HfArgumentParser)(?=.*TrainingArguments)|\A(llamafactory|lmf\Z)|from llamafactory",
    ),
    bindings={
        AMP_LEVEL: Knob(_read_level, _write_level, _fixed_by_deepspeed("fp16", "bf16"), knobs.HALF_TYPES),
        **knobs.unless(_needs_deepspeed, knobs.scale_knobs(_read_scale, _write_scale)),
        LR: Knob(
            lambda args: stated(args, "learning_rate").number("learning_rate"),
            lambda args, lr, _: _set(args, "learning_rate", lr),
            _fixed_by_deepspeed("learning_rate"),
        ),
        WARMUP: Knob(read_warmup, _write_warmup, _fixed_by_deepspeed("warmup_steps")),
        OVERFLOW_MODE: knobs.TORCH_OVERFLOW_MODE,
        SEED: knobs.number("seed"),
    },
    syntax=Syntax(
        defaults={
            "learning_rate": 5e-5,
            "lr_scheduler_type": "linear",
            "num_train_epochs": 3,
            "per_device_train_batch_size": 8,
            "weight_decay": 0,
        },
        spell=lambda name: tuple(dict.fromkeys((f"--{name}", *dashed(name), name))),
        switches=dict.fromkeys(("fp16", "bf16", "push_to_hub"), 1),
        in_config=lambda job, name: bool(job.config) and is_deepspeed(job) == name.startswith("zero_optimization."),
    ),
    output="output_dir",
    isolation={"logging_dir": "{out}/logs", "push_to_hub": False},
    fresh_start={"resume_from_checkpoint": {"resume_from_checkpoint": None}},
    resume=Resume("{out}/checkpoint-*", {"resume_from_checkpoint": "{checkpoint}"}, unless=("save_only_model",)),
    rules=_rules,
    longest_warmup=lambda args: args.number("max_steps"),
    refusals=(
        r"ValueError: Your setup doesn't support bf16",
        r"ValueError: (fp16|FP16|bf16) [Mm]ixed precision",
        r"ValueError: At most one of fp16 and bf16",
        r"ValueError: Please correct the following DeepSpeed config values",
        r"ValueError: Type (fp16|bf16) is not supported",
        r"error: argument --warmup_steps\S*: invalid int value",
    ),
)
