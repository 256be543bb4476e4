"""mindspore-lab/mindyolo: YAML with `__BASE__` files. Top-level keys are also flags."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from math import inf

from autotune.core.recipe import AMP_LEVEL, DROP_OVERFLOW, FP32_OPS, LR, OVERFLOW_MODE, SEED, WARMUP, Recipe, Value
from autotune.core.space import names_in
from autotune.stacks import knobs
from autotune.stacks.knobs import USUAL_START, Dynamic, Fixed, Policy, scale_knobs
from autotune.stacks.resolved_args import ResolvedArgs, Syntax, as_number
from autotune.stacks.stack import Stack

_LOSS = "loss"  # the one part that can be kept in fp32


def read_scale(args: ResolvedArgs) -> Policy | None:
    kind, scale = args.text("ms_loss_scaler").lower(), args.number("ms_loss_scaler_value")
    if kind == "dynamic":
        return Dynamic(scale, 2000)
    return Fixed(1) if kind == "none" else None if scale is None else Fixed(scale)


def _write_scale(args: ResolvedArgs, policy: Policy) -> None:
    args.set("ms_loss_scaler", "static" if isinstance(policy, Fixed) else "dynamic")
    args.set("ms_loss_scaler_value", policy.scale if isinstance(policy, Fixed) else policy.start or USUAL_START)


def _why_no_optimizer_scale(args: ResolvedArgs) -> str | None:
    return None if args.count("optimizer.loss_scale") > 1 else "the optimizer has no loss scale of its own"


def _write_warmup(args: ResolvedArgs, value: Value, recipe: Recipe) -> None:
    epochs = round(as_number(value) or 0)
    args.set("optimizer.warmup_epochs", epochs)
    if epochs == 0 and args.has("optimizer.min_warmup_step"):  # mindyolo would still warm up for that many steps.
        args.set("optimizer.min_warmup_step", 0)


def _rules(args: ResolvedArgs, recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    if FP32_OPS in changed and (set(names_in(recipe[FP32_OPS])) - {_LOSS} or recipe[AMP_LEVEL] == "O0"):
        yield f"mindyolo can keep only `{_LOSS}` in fp32, and that matters only above O0"


MINDYOLO = Stack(
    name="mindyolo",
    command="python train.py --config {config} --run_eval True --log_interval 10",
    bindings={
        AMP_LEVEL: knobs.word("ms_amp_level"),
        FP32_OPS: knobs.Knob(
            lambda args: (_LOSS,) if args.is_on("keep_loss_fp32") else (),
            lambda args, names, _: args.set("keep_loss_fp32", _LOSS in names_in(names)),
        ),
        **scale_knobs(read_scale, _write_scale, knobs.START_ONLY),
        knobs.OPTIMIZER_SCALE: knobs.number("optimizer.loss_scale", why_not=_why_no_optimizer_scale),
        DROP_OVERFLOW: knobs.switch("overflow_still_update", inverted=True),
        LR: knobs.number("optimizer.lr_init", why_not=knobs.needs_config),
        WARMUP: knobs.Knob(lambda args: args.number("optimizer.warmup_epochs"), _write_warmup, knobs.needs_config),
        knobs.EMA: knobs.switch("ema"),
        OVERFLOW_MODE: knobs.MINDSPORE_OVERFLOW_MODE,
        SEED: knobs.number("seed"),
    },
    syntax=Syntax(
        defaults={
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
    ),
    base_key="__BASE__",
    refusals=(r"NotImplementedError: Not support ms_loss_scaler", r"AssertionError: the sum of warmup"),
    signature=(
        *("__BASE__", "per_batch_size", "optimizer.lr_init", "ms_amp_level", "ms_loss_scaler", "ms_loss_scaler_value"),
        *("overflow_still_update", "network.model_name", "optimizer.gp_weight_decay"),
    ),
    metric_switch=lambda args: "run_eval",
    distribution_switch=lambda args: "is_parallel",
    amp_levels=knobs.O_LEVELS,
    output="save_dir",
    # Every 100 steps is too seldom for a trial to be stopped early. A data sink takes the interval as its size.
    isolation={"log_interval": lambda args: min(args.count("log_interval"), inf if args.is_on("ms_datasink") else 10)},
    rules=_rules,
    longest_warmup=lambda args: (args.number("epochs") or 0) - (args.number("optimizer.cooldown_epochs") or 0),
)
