"""mindspore-lab/mindocr: nested YAML, overridden by `-o a.b=v`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from autotune.core.findings import Mismatch
from autotune.core.recipe import AMP_LEVEL, DROP_OVERFLOW, FP32_OPS, LR, SEED, WARMUP
from autotune.stacks import common, knob_types
from autotune.stacks.resolved_args import ResolvedArgs, Syntax
from autotune.stacks.scaling import USUAL_START, Dynamic, Fixed, Policy, scale_knobs
from autotune.stacks.stack import Stack
from autotune.stacks.training_setup import LEVELS, TrainingSetup, optimizer_family, quantity, span


def _read_scale(args: ResolvedArgs) -> Policy:
    scale = args.number("loss_scaler.loss_scale")
    if args.text("loss_scaler.type") == "dynamic":
        return Dynamic(scale, args.number("loss_scaler.scale_window"))
    return Fixed(scale or 1)


def _write_scale(args: ResolvedArgs, policy: Policy) -> None:
    args.set("loss_scaler.type", "static" if isinstance(policy, Fixed) else "dynamic")
    args.set("loss_scaler.loss_scale", policy.scale if isinstance(policy, Fixed) else policy.start or USUAL_START)
    if isinstance(policy, Dynamic) and policy.window:
        args.set("loss_scaler.scale_window", policy.window)


def _outputs(args: ResolvedArgs) -> None:
    if args.job.config or args.has("train.ckpt_save_dir"):
        args.send_to_out("train.ckpt_save_dir")
    common.use_first_card(args, "system.device_id")


def _setup(args: ResolvedArgs) -> TrainingSetup:
    epochs = args.number("scheduler.num_epochs")
    sharing = {
        "devices": common.replicas(args, "system.distribute"),
        "accumulated steps": args.count("train.gradient_accumulation_steps"),
    }
    return TrainingSetup(
        batch=quantity(args, "train.loader.batch_size", sharing),
        lr=quantity(args, "scheduler.lr"),
        schedule=common.epoch_schedule(args, epochs, "milestones", prefix="scheduler."),
        length=span(epochs, "epochs"),
        warmup=span(args.number("scheduler.warmup_epochs"), "epochs"),
        weight_decay=quantity(args, "optimizer.weight_decay"),
        optimizer=optimizer_family(args.given("optimizer.opt")),
        ema=args.number("train.ema_decay") if args.is_on("train.ema") else 0,
        precision=LEVELS.get(args.text("system.amp_level")),
        scale=_read_scale(args),
        drops_overflow=args.is_on("system.drop_overflow_update"),
    )


def _pitfalls(args: ResolvedArgs) -> Iterator[Mismatch]:
    if args.has("loss_scaler") and args.text("loss_scaler.type") not in ("static", "dynamic"):
        yield Mismatch("refused", "mindocr refuses this loss_scaler.type: write `static` or `dynamic`.")
    if args.has("loss_scaler") and not args.has("loss_scaler.loss_scale"):
        yield Mismatch("refused", "mindocr refuses a loss_scaler that has no loss_scale.")
    config, shared = args.job.config, "common.batch_size"
    if config and args.number(shared) not in (config.get(shared), args.number("train.loader.batch_size")):
        yield Mismatch(
            "ignored-setting",
            f"`-o {shared}=` does nothing: anchors are resolved before it. Override train.loader.batch_size.",
        )


_IN_FILE = {
    AMP_LEVEL: knob_types.word("system.amp_level"),
    **scale_knobs(_read_scale, _write_scale),
    DROP_OVERFLOW: knob_types.switch("system.drop_overflow_update"),
    LR: knob_types.number("scheduler.lr"),
    WARMUP: knob_types.number("scheduler.warmup_epochs", whole=True),
    knob_types.EMA: knob_types.switch("train.ema"),
    SEED: knob_types.number("system.seed"),
}

MINDOCR = Stack(
    name="mindocr",
    command="python tools/train.py --config {config}",
    bindings={
        **{name: replace(knob, why_not=knob_types.needs_config) for name, knob in _IN_FILE.items()},
        knob_types.OVERFLOW_MODE: knob_types.MINDSPORE_OVERFLOW_MODE,
    },
    cannot_set={
        FP32_OPS: "mindocr takes no list of fp32 layers",
        knob_types.PRECISION_MODE: "mindocr has no setting for it",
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
    metric_switch="system.val_while_train",
    distribution_switch="system.distribute",
    amp_levels=("O0", "O1", "O2", "O3"),
    outputs=_outputs,
    fresh_start=lambda args: args.stop_resuming("model.resume", False),
    longest_warmup=lambda args: args.number("scheduler.num_epochs"),
    final_lr="scheduler.min_lr",
    setup=_setup,
    pitfalls=_pitfalls,
)
