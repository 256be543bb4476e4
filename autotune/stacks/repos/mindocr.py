"""mindspore-lab/mindocr: nested YAML, overridden by `-o a.b=v`."""

from __future__ import annotations

from dataclasses import replace

from autotune.core.recipe import AMP_LEVEL, DROP_OVERFLOW, LR, OVERFLOW_MODE, SEED, WARMUP
from autotune.stacks import knobs
from autotune.stacks.knobs import USUAL_START, Dynamic, Fixed, Policy, scale_knobs
from autotune.stacks.resolved_args import ResolvedArgs, Syntax
from autotune.stacks.stack import Stack


def read_scale(args: ResolvedArgs) -> Policy:
    scale = args.number("loss_scaler.loss_scale")
    if args.text("loss_scaler.type") == "dynamic":
        return Dynamic(scale, args.number("loss_scaler.scale_window"))
    return Fixed(scale or 1)


def _write_scale(args: ResolvedArgs, policy: Policy) -> None:
    args.set("loss_scaler.type", "static" if isinstance(policy, Fixed) else "dynamic")
    args.set("loss_scaler.loss_scale", policy.scale if isinstance(policy, Fixed) else policy.start or USUAL_START)
    if isinstance(policy, Dynamic) and policy.window:
        args.set("loss_scaler.scale_window", policy.window)


_IN_FILE = {
    AMP_LEVEL: knobs.word("system.amp_level"),
    **scale_knobs(read_scale, _write_scale),
    DROP_OVERFLOW: knobs.switch("system.drop_overflow_update"),
    LR: knobs.number("scheduler.lr"),
    WARMUP: knobs.number("scheduler.warmup_epochs", whole=True),
    knobs.EMA: knobs.switch("train.ema"),
    SEED: knobs.number("system.seed"),
}

MINDOCR = Stack(
    name="mindocr",
    command="python tools/train.py --config {config}",
    bindings={
        **{name: replace(knob, why_not=knobs.needs_config) for name, knob in _IN_FILE.items()},
        OVERFLOW_MODE: knobs.MINDSPORE_OVERFLOW_MODE,
    },
    syntax=Syntax(
        defaults={
            "loss_scaler.scale_window": 2000,
            "optimizer.weight_decay": 0,
            "scheduler.decay_epochs": 10,
            "scheduler.decay_rate": 0.9,
            "scheduler.lr": 0.01,
            "scheduler.min_lr": 1e-6,
            "scheduler.num_epochs": 200,
            "scheduler.scheduler": "constant",
            "scheduler.warmup_epochs": 3,
            "system.amp_level": "O0",
            "train.ema_decay": 0.9999,
        },
        spell=lambda name: (),
        overrides=("-o", "--opt"),
    ),
    refusals=(r"ValueError: Available loss scaler types are",),
    signature=(
        *("system.amp_level", "system.distribute", "system.drop_overflow_update", "loss_scaler.type"),
        *("scheduler.num_epochs", "scheduler.lr", "train.ckpt_save_dir", "train.loader.batch_size"),
    ),
    metric_switch=lambda args: "system.val_while_train",
    distribution_switch=lambda args: "system.distribute",
    amp_levels=knobs.O_LEVELS,
    isolation={"train.ckpt_save_dir": "{out}", "system.device_id": 0},
    fresh_start={"model.resume": {"model.resume": False}},
    longest_warmup=lambda args: args.number("scheduler.num_epochs"),
    final_lr="scheduler.min_lr",
)
