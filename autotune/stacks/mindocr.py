"""mindspore-lab/mindocr: nested YAML, overridden by `-o a.b=v`."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from autotune.stacks import common, knobs
from autotune.stacks.meaning import LEVELS, Meaning, figure, optimizer_family, span
from autotune.stacks.scaling import USUAL_START, Dynamic, Fixed, Policy, scale_knobs
from autotune.stacks.settings import Settings, Syntax
from autotune.stacks.stack import Stack
from autotune.values.findings import Mismatch
from autotune.values.recipe import AMP_LEVEL, DROP_OVERFLOW, FP32_OPS, LR, SEED, WARMUP, Recipe


def _read_scale(settings: Settings) -> Policy:
    scale = settings.number("loss_scaler.loss_scale")
    if settings.text("loss_scaler.type") == "dynamic":
        return Dynamic(scale, settings.number("loss_scaler.scale_window"))
    return Fixed(scale or 1)


def _write_scale(settings: Settings, policy: Policy) -> None:
    settings.set("loss_scaler.type", "static" if isinstance(policy, Fixed) else "dynamic")
    settings.set("loss_scaler.loss_scale", policy.scale if isinstance(policy, Fixed) else policy.start or USUAL_START)
    if isinstance(policy, Dynamic) and policy.window:
        settings.set("loss_scaler.scale_window", policy.window)


def _outputs(settings: Settings) -> None:
    if settings.job.config or settings.has("train.ckpt_save_dir"):
        common.send_to_out(settings, "train.ckpt_save_dir")
        common.stop_resuming(settings, "model.resume", False)


def _rules(settings: Settings, recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    length, floor = settings.number("scheduler.num_epochs"), settings.number("scheduler.min_lr")
    return common.schedule_rules(recipe, changed, length=length, floor=floor)


def _meaning(settings: Settings) -> Meaning:
    epochs = settings.number("scheduler.num_epochs")
    sharing = {
        "devices": common.replicas(settings, "system.distribute"),
        "accumulated steps": settings.count("train.gradient_accumulation_steps"),
    }
    return Meaning(
        batch=figure(settings, "train.loader.batch_size", sharing),
        lr=figure(settings, "scheduler.lr"),
        schedule=common.epoch_schedule(settings, epochs, "milestones", prefix="scheduler."),
        length=span(epochs, "epochs"),
        warmup=span(settings.number("scheduler.warmup_epochs"), "epochs"),
        weight_decay=figure(settings, "optimizer.weight_decay"),
        optimizer=optimizer_family(settings.given("optimizer.opt")),
        ema=settings.number("train.ema_decay") if settings.is_on("train.ema") else 0,
        precision=LEVELS.get(settings.text("system.amp_level")),
        scale=_read_scale(settings),
        drops_overflow=settings.is_on("system.drop_overflow_update"),
    )


def _traps(settings: Settings) -> Iterator[Mismatch]:
    yield from common.undistributed(settings, "system.distribute")
    if settings.has("loss_scaler") and settings.text("loss_scaler.type") not in ("static", "dynamic"):
        yield Mismatch("refused", "mindocr refuses this loss_scaler.type: write `static` or `dynamic`.")
    if settings.has("loss_scaler") and not settings.has("loss_scaler.loss_scale"):
        yield Mismatch("refused", "mindocr refuses a loss_scaler that has no loss_scale.")
    config, shared = settings.job.config, "common.batch_size"
    if config and settings.number(shared) not in (config.get(shared), settings.number("train.loader.batch_size")):
        yield Mismatch(
            "ignored-setting",
            f"`-o {shared}=` does nothing: anchors are resolved before it. Override train.loader.batch_size.",
        )


_IN_FILE = {
    AMP_LEVEL: knobs.word("system.amp_level"),
    **scale_knobs(_read_scale, _write_scale),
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
        **{name: replace(knob, obstacle=knobs.needs_config) for name, knob in _IN_FILE.items()},
        knobs.OVERFLOW_MODE: knobs.MINDSPORE_OVERFLOW_MODE,
    },
    cannot_set={
        FP32_OPS: "mindocr takes no list of fp32 layers",
        knobs.PRECISION_MODE: "mindocr has no setting for it",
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
    amp_levels=("O0", "O1", "O2", "O3"),
    outputs=_outputs,
    rules=_rules,
    meaning=_meaning,
    traps=_traps,
)
