"""What a job does in each of the MindSpore repos."""

from __future__ import annotations

import re

from autotune.check.setups import WHOLE_RUN, Quantity, Schedule, Span, TrainingSetup, quantity, span
from autotune.stacks.knobs import Dynamic
from autotune.stacks.repos import mindcv, mindformers, mindocr, mindyolo, modelzoo
from autotune.stacks.resolved_args import ResolvedArgs, as_number

_YOLO_SHAPES = {"yolov5": "linear", "yolov8": "linear", "yolov3": "cosine", "yolov4": "cosine", "yolov7": "cosine"}
_YOLO_SCALED_DECAY = ("yolov3", "yolov5", "yolov7", "yolov8")  # These groupings scale weight decay by the batch.
_FORMERS_SHAPES = {f"{shape.title()}WithWarmUpLR": shape for shape in ("cosine", "linear", "polynomial")}
_ZOO_SHAPES = {"cosine_annealing": "cosine", "steps": "step", "poly": "polynomial"}
# AlexNet's schedule and warm-up are in its code, by data set.
_ALEXNET = {
    "cifar10": (Schedule("step", drops=(Span(0.8, "of the run"),), factor=0.1), Span(0, "epochs")),
    "imagenet": (Schedule("cosine", Span(150, "epochs"), 0), Span(5, "epochs")),
}


def _epoch_schedule(args: ResolvedArgs, length: float | None, milestones: str, prefix: str = "") -> Schedule:
    """The scheduler of mindcv and mindocr. Its decay counts from the end of the warm-up."""
    name = args.text(f"{prefix}scheduler").removeprefix("warmup_").removesuffix("_decay")
    decay, rate, floor = (args.number(prefix + key) for key in ("decay_epochs", "decay_rate", "min_lr"))
    warmup = args.number(f"{prefix}warmup_epochs") or 0
    ends = span(None if decay is None else warmup + decay, "epochs")
    if name == "cosine":
        return Schedule(name, ends, floor)
    if name == "polynomial":
        return Schedule("linear", ends) if rate == 1 else Schedule(name, ends, factor=rate)
    if name == "step":
        return Schedule.of_steps(Schedule.repeated(decay, length, warmup), length, "epochs", rate)
    if name == "multi_step":
        return Schedule.of_steps(tuple(warmup + at for at in args.numbers(prefix + milestones)), length, "epochs", rate)
    return Schedule(name, factor=rate if name == "exponential" else None)


def of_mindcv(args: ResolvedArgs) -> TrainingSetup:
    epochs, policy = args.number("epoch_size"), mindcv.read_scale(args)
    sharing = {"devices": args.replicas("distribute"), "accumulated steps": args.count("gradient_accumulation_steps")}
    return TrainingSetup(
        batch=quantity(args, "batch_size", sharing),
        lr=quantity(args, "lr"),
        schedule=_epoch_schedule(args, epochs, "multi_step_decay_milestones"),
        length=span(epochs, "epochs"),
        warmup=span(args.number("warmup_epochs"), "epochs"),
        weight_decay=quantity(args, "weight_decay"),
        optimizer=args.given("opt"),
        ema=args.number("ema_decay") if args.is_on("ema") else 0,
        precision=args.text("amp_level") or None,
        scale=policy,
        drops_overflow=mindcv.drops(args) or isinstance(policy, Dynamic),
    )


def of_mindocr(args: ResolvedArgs) -> TrainingSetup:
    epochs, accumulated = args.number("scheduler.num_epochs"), args.count("train.gradient_accumulation_steps")
    sharing = {"devices": args.replicas("system.distribute"), "accumulated steps": accumulated}
    return TrainingSetup(
        batch=quantity(args, "train.loader.batch_size", sharing),
        lr=quantity(args, "scheduler.lr"),
        schedule=_epoch_schedule(args, epochs, "milestones", prefix="scheduler."),
        length=span(epochs, "epochs"),
        warmup=span(args.number("scheduler.warmup_epochs"), "epochs"),
        weight_decay=quantity(args, "optimizer.weight_decay"),
        optimizer=args.given("optimizer.opt"),
        ema=args.number("train.ema_decay") if args.is_on("train.ema") else 0,
        precision=args.text("system.amp_level") or None,
        scale=mindocr.read_scale(args),
        drops_overflow=args.is_on("system.drop_overflow_update"),
    )


def _yolo_schedule(args: ResolvedArgs) -> Schedule | None:
    floor = (args.number("optimizer.lr_init") or 0) * (args.number("optimizer.end_factor") or 0)
    if args.text("optimizer.lr_scheduler") == "yolox":
        return Schedule("cosine", floor=floor)
    shape = _YOLO_SHAPES.get(args.text("optimizer.group_param"))
    return Schedule(shape, WHOLE_RUN, floor) if shape else None


def of_mindyolo(args: ResolvedArgs) -> TrainingSetup:
    devices, nominal = args.replicas("is_parallel"), args.count("nbs")
    step_batch = args.count("per_batch_size") * devices
    accumulated = max(1, round(nominal / step_batch)) if args.is_on("auto_accumulate") else args.count("accumulate")
    scales_decay = args.text("optimizer.group_param") in _YOLO_SCALED_DECAY
    decay_factor = {"(global batch / nbs)": step_batch * accumulated / nominal} if scales_decay else {}
    return TrainingSetup(
        batch=quantity(args, "per_batch_size", {"devices": devices, "accumulated steps": accumulated}),
        lr=quantity(args, "optimizer.lr_init", {"(1 / optimizer.loss_scale)": 1 / args.count("optimizer.loss_scale")}),
        schedule=_yolo_schedule(args),
        length=span(args.number("epochs"), "epochs"),
        warmup=span(args.number("optimizer.warmup_epochs"), "epochs"),
        weight_decay=quantity(args, "optimizer.gp_weight_decay", decay_factor),
        optimizer=args.given("optimizer.optimizer"),
        ema=0.9999 if args.is_on("ema") else 0,
        precision=args.text("ms_amp_level") or None,
        scale=mindyolo.read_scale(args),
        drops_overflow=not args.is_on("overflow_still_update"),
    )


def _formers_batch_and_lr(args: ResolvedArgs) -> tuple[Quantity | None, Quantity | None]:
    devices, mode = args.replicas("use_parallel"), args.text("parallel.parallel_mode").lower()
    sharing, loaded = {"devices": devices}, 1.0  # Unless the model is split, accumulation is reset to 1.
    if (devices > 1 or args.is_on("use_parallel")) and mode in ("1", "2", "semi_auto_parallel", "auto_parallel"):
        pipelined = args.count("parallel_config.pipeline_stage") > 1
        steps = "parallel_config.micro_batch_num" if pipelined else "runner_config.gradient_accumulation_steps"
        names = ("parallel_config.data_parallel", steps, "micro_batch_interleave_num")
        sharing = {f"({name})": args.count(name) for name in names}
        # lr_scale multiplies the devices by the batch that one device loads, which under full_batch is all of it.
        loaded = devices / (1 if args.is_on("parallel.full_batch") else args.count(names[0]))
    batch, per = quantity(args, "runner_config.batch_size", sharing), args.number("lr_scale_factor")
    scaling = {"(lr_scale)": batch.value * loaded / per} if batch and per and args.is_on("lr_scale") else {}
    return batch, quantity(args, "lr_schedule.learning_rate", scaling)


def _formers_schedule(args: ResolvedArgs) -> Schedule | None:
    if (shape := _FORMERS_SHAPES.get(args.text("lr_schedule.type"))) is None:
        return Schedule("constant") if args.text("lr_schedule.type") == "ConstantWarmUpLR" else None
    total = args.number("lr_schedule.decay_steps") or args.number("lr_schedule.total_steps") or -1
    if shape == "polynomial" and args.number("lr_schedule.power") in (None, 1):
        shape = "linear"
    return Schedule(shape, WHOLE_RUN if total < 0 else Span(total, "steps"), args.number("lr_schedule.lr_end"))


def of_mindformers(args: ResolvedArgs) -> TrainingSetup:
    warmup = as_number(mindformers.read_warmup(args)) or 0
    in_epochs = args.first(mindformers.WARMUP_RATIO, mindformers.WARMUP_EPOCHS) == mindformers.WARMUP_EPOCHS
    return TrainingSetup(
        *_formers_batch_and_lr(args),
        schedule=_formers_schedule(args),
        length=span(args.number("runner_config.epochs"), "epochs"),
        warmup=Span(warmup, "epochs") if in_epochs else span(warmup),
        weight_decay=quantity(args, "optimizer.weight_decay"),
        optimizer=args.given("optimizer.type"),
        precision=mindformers.read_level(args),
        scale=mindformers.read_scale(args),
        drops_overflow=True,
    )


def alexnet_lr_factor(args: ResolvedArgs) -> int:
    """What AlexNet's script multiplies the LR by. Its latest copies leave that to a separate config."""
    code, _ = modelzoo.source(args)
    scales = not code or re.search(r"learning_rate\s*\*=?\s*(\w+\.)?device_num", code)
    return args.devices if modelzoo.alexnet_dataset(args) == "cifar10" and scales else 1


def of_modelzoo(args: ResolvedArgs) -> TrainingSetup:
    dataset, keys, epochs = modelzoo.alexnet_dataset(args), modelzoo.lr_keys(args), modelzoo.epochs(args)
    shape = args.text(args.first("lr_decay_mode", "lr_scheduler") or "lr_decay_mode")
    stated = Schedule(_ZOO_SHAPES.get(shape, shape)) if shape else None, span(args.number("warmup_epochs"), "epochs")
    schedule, warmup = _ALEXNET.get(dataset or "", stated)
    factors: dict[str, float] = {"devices": alexnet_lr_factor(args)}
    if keys == ["lr_max"] and re.search(r"lr_max\s*/\s*8\s*\*\s*config\.device_num", modelzoo.source(args)[0]):
        factors["(device_num / 8)"] = (args.count("device_num") if args.argv else args.devices) / 8
    sharing = {"devices": args.replicas(modelzoo.MODELZOO.distribution_switch(args))}
    return TrainingSetup(
        batch=quantity(args, args.first("batch_size", "per_batch_size", "train_batch_size") or "batch_size", sharing),
        lr=quantity(args, keys[0], factors) if len(keys) == 1 else None,
        schedule=schedule,
        length=span(epochs and epochs * (2 if factors["devices"] > 1 else 1), "epochs"),
        warmup=warmup,
        weight_decay=Quantity(0, "none on CIFAR-10") if dataset == "cifar10" else quantity(args, "weight_decay"),
        optimizer=args.given("optimizer"),
        precision=args.text("amp_level") or None,
        scale=modelzoo.read_scale(args),
    )
