"""mindspore-lab/mindcv: a flat YAML file in which every key is also a flag."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from autotune.stacks import common, flags, knobs
from autotune.stacks.meaning import LEVELS, Meaning, figure, optimizer_family, span
from autotune.stacks.scaling import USUAL_START, Dynamic, Fixed, Policy, policy_of, scale_knobs
from autotune.stacks.settings import Settings, Syntax
from autotune.stacks.stack import Stack
from autotune.values.findings import Mismatch
from autotune.values.recipe import (
    AMP_LEVEL,
    DROP_OVERFLOW,
    FP32_OPS,
    LOSS_SCALE,
    LOSS_SCALE_WINDOW,
    LR,
    SEED,
    WARMUP,
    Recipe,
    Value,
)

_DROP = "drop_overflow_update"
_NORMS = ("BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "LayerNorm")  # O2's own list, which amp_cast_list replaces

_SYNTAX = Syntax(
    defaults={
        "amp_level": "O0",
        "batch_size": 128,
        "decay_epochs": 100,
        "decay_rate": 0.9,
        "ema_decay": 0.9999,
        "epoch_size": 90,
        "loss_scale": 1.0,
        "loss_scale_type": "fixed",
        "lr": 0.001,
        "min_lr": 1e-6,
        "multi_step_decay_milestones": [30, 60, 90],
        "scheduler": "cosine_decay",
        "warmup_epochs": 3,
        "weight_decay": 1e-6,
    },
    switches={_DROP: 1},
)


def _drops(settings: Settings) -> bool:
    """The flag is parsed with `bool`, so any text at all turns it on."""
    return bool(settings.get(_DROP))


def _write_drop(settings: Settings, value: Value, recipe: Recipe) -> None:
    drop = bool(value) or isinstance(policy_of(recipe), Dynamic)
    if drop != _drops(settings):
        settings.argv = flags.drop_flag(settings.argv, f"--{_DROP}", values=1)
        settings.set(_DROP, drop)


def _read_scale(settings: Settings) -> Policy | None:
    kind, scale = settings.text("loss_scale_type").lower(), settings.number("loss_scale")
    if kind == "auto":  # left to MindSpore's Model, which scales only at O2
        return Dynamic(2**24, 2000) if settings.text("amp_level") == "O2" else Fixed(1)
    if kind == "dynamic":
        return Dynamic(scale, 2000)
    return None if scale is None else Fixed(scale)


def _write_scale(settings: Settings, policy: Policy) -> None:
    if isinstance(policy, Fixed):
        settings.set("loss_scale_type", "fixed")
        settings.set("loss_scale", policy.scale)
    else:
        settings.set("loss_scale_type", "dynamic")
        settings.set("loss_scale", policy.start or USUAL_START)
        _write_drop(settings, True, Recipe({}))


def _cast_list(settings: Settings) -> tuple[str, ...]:
    names = re.findall(r"[A-Za-z_][\w.]*", settings.text("amp_cast_list"))
    return tuple(name.removeprefix("nn.") for name in names if name != "None")


def _read_fp32(settings: Settings) -> Value:
    listed = _cast_list(settings) if settings.text("amp_level") == "O2" else ()
    return tuple(name for name in listed if name not in _NORMS)


def _write_fp32(settings: Settings, value: Value, recipe: Recipe) -> None:
    own = _cast_list(settings) if settings.text("amp_level") == "O2" else ()
    norms = [name for name in own if name in _NORMS] if own else _NORMS
    names = dict.fromkeys([*norms, *(name.removeprefix("nn.") for name in knobs.names_in(value))])
    settings.set("amp_cast_list", f"[{', '.join(name if '.' in name else f'nn.{name}' for name in names)}]")


def _write_level(settings: Settings, level: Value, recipe: Recipe) -> None:
    # The list names fp32 cells at O2 and fp16 cells at O1, so it cannot follow a change between the two.
    if level in ("O1", "O2") and not (level == "O2" and recipe[FP32_OPS]):
        settings.set("amp_cast_list", None)
    settings.set("amp_level", level)


def _outputs(settings: Settings) -> None:
    common.send_to_out(settings, "ckpt_save_dir")
    if settings.is_on("resume_opt"):  # without it, ckpt_path is the weights to fine-tune
        common.stop_resuming(settings, "ckpt_path", "")
        settings.set("resume_opt", False)


def _own_train_step(settings: Settings, recipe: Recipe) -> bool:
    accumulates = settings.count("gradient_accumulation_steps") > 1
    return bool(recipe[knobs.EMA] or recipe[FP32_OPS] or settings.is_on("clip_grad") or accumulates)


def _rules(settings: Settings, recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    policy = policy_of(recipe)
    if isinstance(policy, Dynamic) and DROP_OVERFLOW in changed and not recipe[DROP_OVERFLOW]:
        yield "mindcv's dynamic loss scale always drops an overflowed step"
    if FP32_OPS in changed:
        if recipe[AMP_LEVEL] != "O2":
            yield "mindcv keeps listed cells in fp32 only at O2"
        if not all(re.fullmatch(r"[A-Za-z]\w*(\.[A-Za-z]\w*)*", name) for name in knobs.names_in(recipe[FP32_OPS])):
            yield "mindcv evaluates its list as Python, so each entry must be the name of a cell class"
    if settings.text("loss_scale_type") == "auto" and not any(knob.startswith(LOSS_SCALE) for knob in changed):
        if _own_train_step(settings, recipe):
            yield "mindcv's `auto` loss scale cannot go with EMA, clipping, accumulation or an fp32 list"
        if DROP_OVERFLOW in changed:
            yield "mindcv's `auto` loss scale ignores drop_overflow_update"
    optimizer_unscales = not recipe[DROP_OVERFLOW] and not _own_train_step(settings, recipe)
    if settings.text("opt").lower() == "lamb" and optimizer_unscales and isinstance(policy, Fixed) and policy.scale > 1:
        yield "mindcv's Lamb takes a fixed loss scale only if overflowed steps are dropped"
    if recipe[WARMUP] and settings.text("scheduler") in ("one_cycle", "cyclic"):
        yield f"mindcv's {settings.text('scheduler')} scheduler takes no warm-up"
    yield from common.schedule_rules(
        recipe, changed, length=settings.number("epoch_size"), floor=settings.number("min_lr")
    )


def _meaning(settings: Settings) -> Meaning:
    epochs, policy = settings.number("epoch_size"), _read_scale(settings)
    sharing = {
        "devices": common.replicas(settings, "distribute"),
        "accumulated steps": settings.count("gradient_accumulation_steps"),
    }
    return Meaning(
        batch=figure(settings, "batch_size", sharing),
        lr=figure(settings, "lr"),
        schedule=common.epoch_schedule(settings, epochs, "multi_step_decay_milestones"),
        length=span(epochs, "epochs"),
        warmup=span(settings.number("warmup_epochs"), "epochs"),
        weight_decay=figure(settings, "weight_decay"),
        optimizer=optimizer_family(settings.given("opt")),
        ema=settings.number("ema_decay") if settings.is_on("ema") else 0,
        precision=LEVELS.get(settings.text("amp_level")),
        scale=policy,
        drops_overflow=_drops(settings) or isinstance(policy, Dynamic),
    )


def _traps(settings: Settings) -> Iterator[Mismatch]:
    yield from common.undistributed(settings, "distribute")
    if _drops(settings) and not settings.is_on(_DROP):
        yield Mismatch(
            "misread-setting",
            f"mindcv reads {_DROP} '{settings.text(_DROP)}' as true, like any text. Write a bare False in the config.",
        )
    if settings.text("loss_scale_type").lower() == "dynamic" and not _drops(settings):
        yield Mismatch("refused", f"mindcv refuses a dynamic loss scale unless {_DROP} is True.")
    listed = _cast_list(settings)
    if listed and settings.text("amp_level") == "O2" and not set(listed) & set(_NORMS):
        yield Mismatch(
            "norms-in-fp16",
            "amp_cast_list replaces O2's own list, so the norm layers now run in fp16. Add the model's to the list.",
        )


MINDCV = Stack(
    name="mindcv",
    command="python train.py --config {config}",
    bindings={
        FP32_OPS: knobs.Knob(_read_fp32, _write_fp32),  # before the level, by which the user's own list is read
        AMP_LEVEL: knobs.Knob(lambda settings: settings.text("amp_level"), _write_level),
        **scale_knobs(_read_scale, _write_scale, window=False),
        DROP_OVERFLOW: knobs.Knob(_drops, _write_drop),
        LR: knobs.number("lr"),
        WARMUP: knobs.number("warmup_epochs", whole=True),
        knobs.EMA: knobs.switch("ema"),
        knobs.OVERFLOW_MODE: knobs.MINDSPORE_OVERFLOW_MODE,
        SEED: knobs.number("seed"),
    },
    cannot_set={
        LOSS_SCALE_WINDOW: "mindcv fixes the window at 2000 steps",
        knobs.PRECISION_MODE: "mindcv has no setting for it",
    },
    syntax=_SYNTAX,
    refusals=(
        r"ValueError: Loss scale (cannot be less than|type only support)",
        r"ValueError: DynamicLossScale ALWAYS drop overflow",
        r"ValueError: Only `loss_scale_type` is `fixed`",
        r"ValueError: Only `loss_scale_manager=None`",
        r"ValueError: (OneCycle|Cyclic) scheduler doesn't support",
        r"AssertionError: Loss scaler is not supported by Lamb",
        r"AttributeError: module 'mindspore.nn' has no attribute",
    ),
    signature=("loss_scale_type", "ckpt_save_dir", "val_while_train", "image_resize", "amp_cast_list", _DROP),
    hints=("distribute", "epoch_size", "scheduler", "amp_level", "decay_epochs", "warmup_epochs", "opt", "model"),
    metric_switch="val_while_train",
    amp_levels=("O0", "O1", "O2", "O3"),
    outputs=_outputs,
    rules=_rules,
    meaning=_meaning,
    traps=_traps,
)
