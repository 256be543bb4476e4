"""mindspore-lab/mindyolo: YAML with `__BASE__` files. Top-level keys are also flags."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from autotune.stacks import common, knobs
from autotune.stacks.meaning import LEVELS, WHOLE_RUN, Meaning, Schedule, figure, optimizer_family, span
from autotune.stacks.scaling import USUAL_START, Dynamic, Fixed, Policy, scale_knobs
from autotune.stacks.settings import Settings, Syntax
from autotune.stacks.stack import Stack
from autotune.values.findings import Mismatch
from autotune.values.recipe import AMP_LEVEL, DROP_OVERFLOW, FP32_OPS, LOSS_SCALE_WINDOW, LR, SEED, WARMUP, Recipe

_LOSS = "loss"  # the one part that can be kept in fp32
_SCALED_DECAY = ("yolov3", "yolov5", "yolov7", "yolov8")  # parameter groupings that scale weight decay by the batch


def _read_scale(settings: Settings) -> Policy | None:
    kind, scale = settings.text("ms_loss_scaler").lower(), settings.number("ms_loss_scaler_value")
    if kind == "dynamic":
        return Dynamic(scale, 2000)
    return Fixed(1) if kind == "none" else None if scale is None else Fixed(scale)


def _write_scale(settings: Settings, policy: Policy) -> None:
    settings.set("ms_loss_scaler", "static" if isinstance(policy, Fixed) else "dynamic")
    settings.set("ms_loss_scaler_value", policy.scale if isinstance(policy, Fixed) else policy.start or USUAL_START)


def _rules(settings: Settings, recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    if FP32_OPS in changed and (set(knobs.names_in(recipe[FP32_OPS])) - {_LOSS} or recipe[AMP_LEVEL] == "O0"):
        yield f"mindyolo can keep only `{_LOSS}` in fp32, and that matters only above O0"
    epochs = settings.number("epochs") or 0
    yield from common.schedule_rules(
        recipe, changed, length=epochs - (settings.number("optimizer.cooldown_epochs") or 0)
    )


def _schedule(settings: Settings, lr: float) -> Schedule | None:
    floor = lr * (settings.number("optimizer.end_factor") or 0)
    if settings.text("optimizer.lr_scheduler") == "yolox":
        return Schedule("cosine", floor=floor)
    shapes = {"yolov5": "linear", "yolov8": "linear", "yolov3": "cosine", "yolov4": "cosine", "yolov7": "cosine"}
    shape = shapes.get(settings.text("optimizer.group_param"))
    return Schedule(shape, WHOLE_RUN, floor) if shape else None


def _meaning(settings: Settings) -> Meaning:
    devices, nominal = common.replicas(settings, "is_parallel"), settings.count("nbs")
    step_batch = settings.count("per_batch_size") * devices
    automatic = max(1, round(nominal / step_batch))
    accumulated = automatic if settings.is_on("auto_accumulate") else settings.count("accumulate")
    scales_decay = settings.text("optimizer.group_param") in _SCALED_DECAY
    decay_factor = {"(global batch / nbs)": step_batch * accumulated / nominal} if scales_decay else {}
    return Meaning(
        batch=figure(settings, "per_batch_size", {"devices": devices, "accumulated steps": accumulated}),
        lr=figure(
            settings, "optimizer.lr_init", {"(1 / optimizer.loss_scale)": 1 / settings.count("optimizer.loss_scale")}
        ),
        schedule=_schedule(settings, settings.number("optimizer.lr_init") or 0),
        length=span(settings.number("epochs"), "epochs"),
        warmup=span(settings.number("optimizer.warmup_epochs"), "epochs"),
        weight_decay=figure(settings, "optimizer.gp_weight_decay", decay_factor),
        optimizer=optimizer_family(settings.given("optimizer.optimizer")),
        ema=0.9999 if settings.is_on("ema") else 0,
        precision=LEVELS.get(settings.text("ms_amp_level")),
        scale=_read_scale(settings),
        drops_overflow=not settings.is_on("overflow_still_update"),
    )


def _traps(settings: Settings) -> Iterator[Mismatch]:
    yield from common.undistributed(settings, "is_parallel")
    second = settings.number("optimizer.loss_scale") or 1
    if second != 1 and _read_scale(settings) != Fixed(1):  # alone, it is how YOLOv4 averages its loss
        yield Mismatch(
            common.DIVIDED_TWICE,
            f"The gradient is divided twice: mindyolo's loss scaler unscales it, and the optimizer then divides it "
            f"by optimizer.loss_scale {second:g}. Set optimizer.loss_scale to 1.0.",
        )


MINDYOLO = Stack(
    name="mindyolo",
    command="python train.py --config {config} --run_eval True",
    bindings={
        AMP_LEVEL: knobs.word("ms_amp_level"),
        FP32_OPS: knobs.Knob(
            lambda settings: (_LOSS,) if settings.is_on("keep_loss_fp32") else (),
            lambda settings, names, _: settings.set("keep_loss_fp32", _LOSS in knobs.names_in(names)),
        ),
        **scale_knobs(_read_scale, _write_scale, window=False),
        DROP_OVERFLOW: knobs.switch("overflow_still_update", inverted=True),
        LR: knobs.number("optimizer.lr_init", obstacle=knobs.needs_config),
        WARMUP: knobs.number("optimizer.warmup_epochs", whole=True, obstacle=knobs.needs_config),
        knobs.EMA: knobs.switch("ema"),
        knobs.OVERFLOW_MODE: knobs.MINDSPORE_OVERFLOW_MODE,
        SEED: knobs.number("seed"),
    },
    cannot_set={
        LOSS_SCALE_WINDOW: "mindyolo fixes the window at 2000 steps",
        knobs.PRECISION_MODE: "mindyolo has no setting for it",
    },
    syntax=Syntax(
        defaults={
            "ema": True,
            "epochs": 300,
            "keep_loss_fp32": True,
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
        *("per_batch_size", "optimizer.lr_init", "ms_amp_level", "ms_loss_scaler", "ms_loss_scaler_value"),
        *("overflow_still_update", "network.model_name", "optimizer.gp_weight_decay"),
    ),
    metric_switch="run_eval",
    amp_levels=("O0", "O1", "O2", "O3"),
    outputs=lambda settings: common.send_to_out(settings, "save_dir"),
    rules=_rules,
    meaning=_meaning,
    traps=_traps,
)
