"""mindspore-lab/mindyolo: YAML with `__BASE__` files. Top-level keys are also flags."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from autotune.core.findings import Mismatch
from autotune.core.recipe import AMP_LEVEL, DROP_OVERFLOW, FP32_OPS, LOSS_SCALE_WINDOW, LR, SEED, WARMUP, Recipe, Value
from autotune.core.space import names_in
from autotune.stacks import common, knob_types
from autotune.stacks.resolved_args import ResolvedArgs, Syntax, as_number
from autotune.stacks.scaling import USUAL_START, Dynamic, Fixed, Policy, scale_knobs
from autotune.stacks.stack import Stack
from autotune.stacks.training_setup import LEVELS, WHOLE_RUN, Schedule, TrainingSetup, optimizer_family, quantity, span

_LOSS = "loss"  # the one part that can be kept in fp32
_SCALED_DECAY = ("yolov3", "yolov5", "yolov7", "yolov8")  # parameter groupings that scale weight decay by the batch


def _read_scale(args: ResolvedArgs) -> Policy | None:
    kind, scale = args.text("ms_loss_scaler").lower(), args.number("ms_loss_scaler_value")
    if kind == "dynamic":
        return Dynamic(scale, 2000)
    return Fixed(1) if kind == "none" else None if scale is None else Fixed(scale)


def _write_scale(args: ResolvedArgs, policy: Policy) -> None:
    args.set("ms_loss_scaler", "static" if isinstance(policy, Fixed) else "dynamic")
    args.set("ms_loss_scaler_value", policy.scale if isinstance(policy, Fixed) else policy.start or USUAL_START)


def _read_warmup(args: ResolvedArgs) -> Value:
    return args.number("optimizer.warmup_epochs")


def _write_warmup(args: ResolvedArgs, value: Value, recipe: Recipe) -> None:
    epochs = round(as_number(value) or 0)
    args.set("optimizer.warmup_epochs", epochs)
    if epochs == 0 and args.has("optimizer.min_warmup_step"):  # or it would warm up for that many steps all the same
        args.set("optimizer.min_warmup_step", 0)


def _rules(args: ResolvedArgs, recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    if FP32_OPS in changed and (set(names_in(recipe[FP32_OPS])) - {_LOSS} or recipe[AMP_LEVEL] == "O0"):
        yield f"mindyolo can keep only `{_LOSS}` in fp32, and that matters only above O0"


def _schedule(args: ResolvedArgs, lr: float) -> Schedule | None:
    floor = lr * (args.number("optimizer.end_factor") or 0)
    if args.text("optimizer.lr_scheduler") == "yolox":
        return Schedule("cosine", floor=floor)
    shapes = {"yolov5": "linear", "yolov8": "linear", "yolov3": "cosine", "yolov4": "cosine", "yolov7": "cosine"}
    shape = shapes.get(args.text("optimizer.group_param"))
    return Schedule(shape, WHOLE_RUN, floor) if shape else None


def _setup(args: ResolvedArgs) -> TrainingSetup:
    devices, nominal = common.replicas(args, "is_parallel"), args.count("nbs")
    step_batch = args.count("per_batch_size") * devices
    automatic = max(1, round(nominal / step_batch))
    accumulated = automatic if args.is_on("auto_accumulate") else args.count("accumulate")
    scales_decay = args.text("optimizer.group_param") in _SCALED_DECAY
    decay_factor = {"(global batch / nbs)": step_batch * accumulated / nominal} if scales_decay else {}
    return TrainingSetup(
        batch=quantity(args, "per_batch_size", {"devices": devices, "accumulated steps": accumulated}),
        lr=quantity(args, "optimizer.lr_init", {"(1 / optimizer.loss_scale)": 1 / args.count("optimizer.loss_scale")}),
        schedule=_schedule(args, args.number("optimizer.lr_init") or 0),
        length=span(args.number("epochs"), "epochs"),
        warmup=span(args.number("optimizer.warmup_epochs"), "epochs"),
        weight_decay=quantity(args, "optimizer.gp_weight_decay", decay_factor),
        optimizer=optimizer_family(args.given("optimizer.optimizer")),
        ema=0.9999 if args.is_on("ema") else 0,
        precision=LEVELS.get(args.text("ms_amp_level")),
        scale=_read_scale(args),
        drops_overflow=not args.is_on("overflow_still_update"),
    )


def _pitfalls(args: ResolvedArgs) -> Iterator[Mismatch]:
    second = args.number("optimizer.loss_scale") or 1
    if second != 1 and _read_scale(args) != Fixed(1):  # alone, it is how YOLOv4 averages its loss
        yield Mismatch(
            common.DIVIDED_TWICE,
            f"The gradient is divided twice: mindyolo's loss scaler unscales it, and the optimizer then divides it "
            f"by optimizer.loss_scale {second:g}. Set optimizer.loss_scale to 1.0.",
        )


MINDYOLO = Stack(
    name="mindyolo",
    command="python train.py --config {config} --run_eval True",
    bindings={
        AMP_LEVEL: knob_types.word("ms_amp_level"),
        FP32_OPS: knob_types.Knob(
            lambda args: (_LOSS,) if args.is_on("keep_loss_fp32") else (),
            lambda args, names, _: args.set("keep_loss_fp32", _LOSS in names_in(names)),
        ),
        **scale_knobs(_read_scale, _write_scale, window=False),
        DROP_OVERFLOW: knob_types.switch("overflow_still_update", inverted=True),
        LR: knob_types.number("optimizer.lr_init", why_not=knob_types.needs_config),
        WARMUP: knob_types.Knob(_read_warmup, _write_warmup, knob_types.needs_config),
        knob_types.EMA: knob_types.switch("ema"),
        knob_types.OVERFLOW_MODE: knob_types.MINDSPORE_OVERFLOW_MODE,
        SEED: knob_types.number("seed"),
    },
    cannot_set={
        LOSS_SCALE_WINDOW: "mindyolo fixes the window at 2000 steps",
        knob_types.PRECISION_MODE: "mindyolo has no setting for it",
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
        *("__BASE__", "per_batch_size", "optimizer.lr_init", "ms_amp_level", "ms_loss_scaler", "ms_loss_scaler_value"),
        *("overflow_still_update", "network.model_name", "optimizer.gp_weight_decay"),
    ),
    metric_switch="run_eval",
    distribution_switch="is_parallel",
    amp_levels=("O0", "O1", "O2", "O3"),
    outputs=lambda args: args.send_to_out("save_dir"),
    rules=_rules,
    longest_warmup=lambda args: (args.number("epochs") or 0) - (args.number("optimizer.cooldown_epochs") or 0),
    setup=_setup,
    pitfalls=_pitfalls,
)
