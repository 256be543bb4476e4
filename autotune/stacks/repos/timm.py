"""huggingface/pytorch-image-models: flags, with a flat YAML file as their defaults."""

import math

from autotune.core.recipe import AMP_LEVEL, LR, OVERFLOW_MODE, SEED, WARMUP
from autotune.stacks import knobs
from autotune.stacks.job import ResolvedArgs, Syntax, dashed
from autotune.stacks.stack import Stack, StackSignature

_AMP_SWITCHES = ("amp", "native_amp", "apex_amp")  # The last two are in older copies of timm.
_LEVELS: dict[str, knobs.Settings] = {
    "fp32": dict.fromkeys(_AMP_SWITCHES, False),
    "bf16": {"model_dtype": None, "amp": True, "amp_dtype": "bfloat16"},  # timm refuses --model-dtype beside --amp.
    "fp16": {"model_dtype": None, "amp": True, "amp_dtype": "float16"},
}


def read_level(args: ResolvedArgs) -> str:
    """`--model-dtype` casts the whole model, with no autocast."""
    dtype = args.text("amp_dtype" if any(map(args.is_on, _AMP_SWITCHES)) else "model_dtype")
    return {"bfloat16": "bf16", "float16": "fp16"}.get(dtype, "fp32")


def lr_scaling(args: ResolvedArgs) -> float:
    """What timm multiplies `--lr-base` by when it is given no `--lr`."""
    ratio = args.count("batch_size") * args.devices * args.count("grad_accum_steps") / args.count("lr_base_size")
    adaptive = any(part in args.text("opt").lower() for part in ("ada", "lamb"))
    return math.sqrt(ratio) if (args.text("lr_base_scale") or ("sqrt" if adaptive else "")) == "sqrt" else ratio


def _read_lr(args: ResolvedArgs) -> float:
    return args.number("lr") or (args.number("lr_base") or 0) * lr_scaling(args)


_DEFAULTS = {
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
}
_SWITCHES = dict.fromkeys((*_AMP_SWITCHES, "model_ema", "warmup_prefix"), 0)
STACK = Stack(
    name="timm",
    framework="torch",
    command="python train.py --config {config}",
    signature=StackSignature(
        own="sched lr_base model_ema warmup_lr cooldown_epochs reprob",
        shared="amp amp_dtype grad_accum_steps smoothing epochs warmup_epochs opt model",
        suffixes=(".yaml", ".yml", ".sh"),
        code=r"(?s)\A(?=.*\btimm\b)(?=.*--(amp-dtype|native-amp))",
    ),
    bindings={
        AMP_LEVEL: knobs.by_settings(read_level, _LEVELS),
        LR: knobs.Knob(_read_lr, lambda args, lr, _: args.set("lr", lr)),
        WARMUP: knobs.number("warmup_epochs", whole=True),
        knobs.EMA: knobs.switch("model_ema"),
        OVERFLOW_MODE: knobs.TORCH_OVERFLOW_MODE,
        SEED: knobs.number("seed"),
    },
    syntax=Syntax(_DEFAULTS, dashed, aliases={"batch_size": ("-b",), "decay_rate": ("--dr",)}, switches=_SWITCHES),
    output="output",
    # The experiment's name is joined to the output folder, so it could lead out of it.
    isolation={"experiment": lambda args: args.text("experiment").replace("..", "").lstrip("/")},
    fresh_start={"resume": {"resume": None}},
    longest_warmup=lambda args: args.number("epochs"),
)
