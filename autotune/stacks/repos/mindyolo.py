"""mindspore-lab/mindyolo: YAML with `__BASE__` files. Top-level keys are also flags."""

from collections.abc import Collection, Iterator
from math import inf

from autotune.core.recipe import AMP_LEVEL, DROP_OVERFLOW, FP32_OPS, LR, OVERFLOW_MODE, SEED, WARMUP, Recipe, Value
from autotune.core.space import names_in
from autotune.stacks import knobs
from autotune.stacks.job import ResolvedArgs, Syntax, as_number
from autotune.stacks.stack import Stack, StackSignature

SCALE = knobs.ScaleSettings("ms_loss_scaler", "ms_loss_scaler_value")


def _why_no_optimizer_scale(args: ResolvedArgs) -> str | None:
    return None if args.count("optimizer.loss_scale") > 1 else "the optimizer has no loss scale of its own"


def _write_warmup(args: ResolvedArgs, value: Value, recipe: Recipe) -> None:
    epochs = round(as_number(value) or 0)
    args.set("optimizer.warmup_epochs", epochs)
    if epochs == 0 and args.has("optimizer.min_warmup_step"):  # mindyolo would still warm up for that many steps.
        args.set("optimizer.min_warmup_step", 0)


def _rules(args: ResolvedArgs, recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    if FP32_OPS in changed and (set(names_in(recipe[FP32_OPS])) - {"loss"} or recipe[AMP_LEVEL] == "O0"):
        yield "mindyolo can keep only `loss` in fp32, and that matters only above O0"


_DEFAULTS = {
    "ema": True,
    "epochs": 300,
    "keep_loss_fp32": True,
    "log_interval": 100,
    "ms_amp_level": "O0",
    "ms_loss_scaler": "static",
    "ms_loss_scaler_value": 1024.0,
    "nbs": 64,
    "optimizer.gp_weight_decay": 0,
    "optimizer.warmup_epochs": 0,
    "overflow_still_update": True,
    "per_batch_size": 32,
}
STACK = Stack(
    name="mindyolo",
    framework="mindspore",
    command="python train.py --config {config} --run_eval True --log_interval 10",
    signature=StackSignature(
        "__BASE__ per_batch_size optimizer.lr_init ms_amp_level ms_loss_scaler ms_loss_scaler_value "
        "overflow_still_update network.model_name optimizer.gp_weight_decay"
    ),
    bindings={
        AMP_LEVEL: knobs.word("ms_amp_level", knobs.O_LEVELS),
        FP32_OPS: knobs.Knob(
            lambda args: ("loss",) if args.is_on("keep_loss_fp32") else (),
            lambda args, names, _: args.set("keep_loss_fp32", "loss" in names_in(names)),
        ),
        **SCALE.knobs(),
        knobs.OPTIMIZER_SCALE: knobs.number("optimizer.loss_scale", why_not=_why_no_optimizer_scale),
        DROP_OVERFLOW: knobs.switch("overflow_still_update", inverted=True),
        LR: knobs.number("optimizer.lr_init", why_not=knobs.needs_config),
        WARMUP: knobs.Knob(lambda args: args.number("optimizer.warmup_epochs"), _write_warmup, knobs.needs_config),
        knobs.EMA: knobs.switch("ema"),
        OVERFLOW_MODE: knobs.MINDSPORE_OVERFLOW_MODE,
        SEED: knobs.number("seed"),
    },
    syntax=Syntax(_DEFAULTS),
    base_key="__BASE__",
    metric_switch=lambda args: "run_eval",
    distribution_switch=lambda args: "is_parallel",
    output="save_dir",
    # A line every 100 steps is too seldom for a trial to be stopped early. A data sink takes the interval as its size.
    isolation={"log_interval": lambda args: min(args.count("log_interval"), inf if args.is_on("ms_datasink") else 10)},
    rules=_rules,
    longest_warmup=lambda args: (args.number("epochs") or 0) - (args.number("optimizer.cooldown_epochs") or 0),
    refusals=(r"NotImplementedError: Not support ms_loss_scaler", r"AssertionError: the sum of warmup"),
)
