"""What a job does in each repo. Its knobs give a part of that, and a function for each repo adds the rest."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune import configs
from autotune.check.training_setup import SHARE, WHOLE_RUN, Decay, Quantity, Span, TrainingSetup, quantity, span
from autotune.configs import prototxt
from autotune.core.errors import BadInputError
from autotune.core.recipe import AMP_LEVEL, DROP_OVERFLOW, LOSS_SCALE, WARMUP
from autotune.stacks import Job, ResolvedArgs, Stack
from autotune.stacks.job import Syntax, as_number
from autotune.stacks.knobs import Dynamic, Fixed, policy_of
from autotune.stacks.repos import caffe, huggingface, megatron, mindformers, modelzoo, timm

_YOLO_SHAPES = {"yolov5": "linear", "yolov8": "linear", "yolov3": "cosine", "yolov4": "cosine", "yolov7": "cosine"}
_YOLO_SCALED_DECAY = ("yolov3", "yolov5", "yolov7", "yolov8")  # These groupings scale weight decay by the batch.
_FORMERS_SHAPES = {f"{shape.title()}WithWarmUpLR": shape for shape in ("cosine", "linear", "polynomial")}
_ZOO_SHAPES = {"cosine_annealing": "cosine", "steps": "step", "poly": "polynomial"}
_DEEPSPEED_SHAPES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_SPLIT_BY_NVCAFFE = ("data_param", "hdf5_data_param", "image_data_param", "memory_data_param", "window_data_param")
_ALEXNET: Mapping[str | None, Mapping[str, Any]] = {  # AlexNet's script fixes these for each data set.
    "cifar10": {
        "schedule": Decay("step", drops=(Span(0.8, SHARE),), factor=0.1),
        "warmup": Span(0, "epochs"),
        "weight_decay": Quantity(0, "none on CIFAR-10"),
    },
    "imagenet": {"schedule": Decay("cosine", Span(150, "epochs"), 0), "warmup": Span(5, "epochs")},
}


def setup_of(stack: Stack, job: Job) -> TrainingSetup:
    args, names = stack.resolve(job), (AMP_LEVEL, LOSS_SCALE, DROP_OVERFLOW, WARMUP)
    knobs: dict[str, Any] = {name: stack.bindings[name].read(args) for name in names if name in stack.bindings}
    usual = TrainingSetup(
        length=span(stack.longest_warmup(args), "epochs"),
        warmup=span(knobs.get(WARMUP), "epochs"),
        weight_decay=quantity(args, "weight_decay"),
        precision=knobs.get(AMP_LEVEL) or None,
        scale=policy_of(knobs),
        drops_overflow=knobs.get(DROP_OVERFLOW),
    )
    return _BY_STACK[stack.name](args, usual)


def _batch(args: ResolvedArgs, name: str, devices: int, accumulated: int = 1) -> Quantity | None:
    return quantity(args, name, {"devices": devices, "accumulated steps": accumulated})


def _epoch_schedule(args: ResolvedArgs, length: Span | None, milestones: str, prefix: str = "") -> Decay:
    """The scheduler of mindcv and mindocr, whose decay counts from the end of the warm-up."""
    name = args.text(f"{prefix}scheduler").removeprefix("warmup_").removesuffix("_decay")
    decay, rate, floor = (args.number(prefix + key) for key in ("decay_epochs", "decay_rate", "min_lr"))
    warmup = args.number(f"{prefix}warmup_epochs") or 0
    ends = span(None if decay is None else warmup + decay, "epochs")
    if name in ("step", "multi_step"):
        drops = Decay.every(decay, length) if name == "step" else args.numbers(prefix + milestones)
        return Decay.of_steps([warmup + at for at in drops], length, "epochs", rate)
    if name == "polynomial":
        return Decay("linear", ends) if rate == 1 else Decay(name, ends, factor=rate)
    return Decay(name, ends, floor) if name == "cosine" else Decay(name, factor=rate if name == "exponential" else None)


def _mindcv(args: ResolvedArgs, usual: TrainingSetup) -> TrainingSetup:
    return replace(
        usual,
        batch=_batch(args, "batch_size", args.replicas("distribute"), args.count("gradient_accumulation_steps")),
        lr=quantity(args, "lr"),
        schedule=_epoch_schedule(args, usual.length, "multi_step_decay_milestones"),
        optimizer=args.given("opt"),
        ema=args.number("ema_decay") if args.is_on("ema") else 0,
        drops_overflow=usual.drops_overflow or isinstance(usual.scale, Dynamic),
    )


def _mindocr(args: ResolvedArgs, usual: TrainingSetup) -> TrainingSetup:
    accumulated = args.count("train.gradient_accumulation_steps")
    return replace(
        usual,
        batch=_batch(args, "train.loader.batch_size", args.replicas("system.distribute"), accumulated),
        lr=quantity(args, "scheduler.lr"),
        schedule=_epoch_schedule(args, usual.length, "milestones", prefix="scheduler."),
        weight_decay=quantity(args, "optimizer.weight_decay"),
        optimizer=args.given("optimizer.opt"),
        ema=args.number("train.ema_decay") if args.is_on("train.ema") else 0,
    )


def _mindyolo(args: ResolvedArgs, usual: TrainingSetup) -> TrainingSetup:
    devices, nominal, grouping = args.replicas("is_parallel"), args.count("nbs"), args.text("optimizer.group_param")
    step_batch = args.count("per_batch_size") * devices
    accumulated = max(1, round(nominal / step_batch)) if args.is_on("auto_accumulate") else args.count("accumulate")
    decay_factor = step_batch * accumulated / nominal if grouping in _YOLO_SCALED_DECAY else 1
    floor = (args.number("optimizer.lr_init") or 0) * (args.number("optimizer.end_factor") or 0)
    schedule = Decay(_YOLO_SHAPES[grouping], WHOLE_RUN, floor) if grouping in _YOLO_SHAPES else None
    return replace(
        usual,
        batch=_batch(args, "per_batch_size", devices, accumulated),
        lr=quantity(args, "optimizer.lr_init", {"(1 / optimizer.loss_scale)": 1 / args.count("optimizer.loss_scale")}),
        schedule=Decay("cosine", floor=floor) if args.text("optimizer.lr_scheduler") == "yolox" else schedule,
        length=span(args.number("epochs"), "epochs"),
        weight_decay=quantity(args, "optimizer.gp_weight_decay", {"(global batch / nbs)": decay_factor}),
        optimizer=args.given("optimizer.optimizer"),
        ema=0.9999 if args.is_on("ema") else 0,
    )


def _formers_schedule(args: ResolvedArgs) -> Decay | None:
    if (shape := _FORMERS_SHAPES.get(args.text("lr_schedule.type"))) is None:
        return Decay("constant") if args.text("lr_schedule.type") == "ConstantWarmUpLR" else None
    total = args.number("lr_schedule.decay_steps") or args.number("lr_schedule.total_steps") or -1
    shape = "linear" if shape == "polynomial" and args.number("lr_schedule.power") in (None, 1) else shape
    return Decay(shape, WHOLE_RUN if total < 0 else Span(total, "steps"), args.number("lr_schedule.lr_end"))


def _mindformers(args: ResolvedArgs, usual: TrainingSetup) -> TrainingSetup:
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
    scaling = batch.value * loaded / per if batch and per and args.is_on("lr_scale") else 1
    in_epochs = args.has(mindformers.WARMUP_EPOCHS) and not args.has(mindformers.WARMUP_RATIO)
    return replace(
        usual,
        batch=batch,
        lr=quantity(args, "lr_schedule.learning_rate", {"(lr_scale)": scaling}),
        schedule=_formers_schedule(args),
        length=span(args.number("runner_config.epochs"), "epochs"),
        warmup=usual.warmup if in_epochs else span(mindformers.read_warmup(args)),
        weight_decay=quantity(args, "optimizer.weight_decay"),
        optimizer=args.given("optimizer.type"),
        drops_overflow=True,
    )


def _modelzoo(args: ResolvedArgs, usual: TrainingSetup) -> TrainingSetup:
    keys, shape = modelzoo.lr_keys(args), args.text(args.first("lr_decay_mode") or "lr_scheduler")
    factors: dict[str, float] = {"devices": modelzoo.alexnet_lr_factor(args)}
    if keys == ["lr_max"] and re.search(r"lr_max\s*/\s*8\s*\*\s*config\.device_num", modelzoo.source(args)[0]):
        factors["(device_num / 8)"] = (args.count("device_num") if args.argv else args.devices) / 8
    batch = args.first("batch_size", "per_batch_size") or "train_batch_size"
    stated = replace(
        usual,
        batch=_batch(args, batch, args.replicas(modelzoo.STACK.distribution_switch(args))),
        lr=quantity(args, keys[0], factors) if len(keys) == 1 else None,
        schedule=Decay(_ZOO_SHAPES.get(shape, shape)) if shape else None,
        length=usual.length and Span(usual.length.amount * (2 if factors["devices"] > 1 else 1), "epochs"),
        optimizer=args.given("optimizer"),
    )
    return replace(stated, **_ALEXNET.get(modelzoo.alexnet_dataset(args), {}))


def _megatron(args: ResolvedArgs, usual: TrainingSetup) -> TrainingSetup:
    if megatron.hidden_flags(args):
        return TrainingSetup()
    shards = math.prod(args.count(f"{kind}_parallel_size") for kind in ("tensor_model", "pipeline_model", "context"))
    sharing, counted = {"data-parallel replicas": max(1, args.job.devices / shards)}, megatron.unit(args)
    is_global = args.has("global_batch_size")
    batch = quantity(args, "global_batch_size") if is_global else quantity(args, "micro_batch_size", sharing)
    per_step = batch.value if batch and batch.value and counted == "samples" else 1
    unit = "samples" if counted == "samples" and not batch else "steps"
    amounts = (args.number(f"{name}_{counted}") for name in ("train", "lr_decay", "lr_warmup"))
    length, decay, warmup = (span(amount and amount / per_step, unit) for amount in amounts)
    share, whole, shape = args.number("lr_warmup_fraction"), decay or length or WHOLE_RUN, args.text("lr_decay_style")
    return replace(
        usual,
        batch=batch,
        lr=quantity(args, "lr"),
        schedule=Decay(shape) if shape == "constant" else Decay(shape, whole, args.number("min_lr")),
        length=length,
        warmup=Span(share * whole.amount, whole.unit) if share else warmup or Span(0, unit),
    )


def _huggingface(args: ResolvedArgs, usual: TrainingSetup) -> TrainingSetup:
    if huggingface.is_deepspeed(args.job) and not args.argv:  # The Trainer's arguments are then unknown.
        args = ResolvedArgs(args.job, Syntax(in_config=lambda job, name: False))
    json, stated, per_device = huggingface.deepspeed(args), huggingface.stated, "per_device_train_batch_size"
    accumulated = stated(args, "gradient_accumulation_steps").count("gradient_accumulation_steps")
    batch = _batch(stated(args, per_device), per_device, args.devices, accumulated)
    is_global = json.number("train_batch_size") and not args.has(per_device)
    own_shape = args.text("lr_scheduler_type").removesuffix("_with_warmup").removesuffix("_with_min_lr")
    shape = _DEEPSPEED_SHAPES.get(json.text("scheduler.type")) if json.has("scheduler.type") else own_shape
    steps, is_known = args.number("max_steps") or -1, args.get("num_train_epochs") is not None
    level_known = is_known or huggingface.repeats(args, "fp16") or huggingface.repeats(args, "bf16")
    warms_up = args.text("lr_scheduler_type") != "constant" or huggingface.repeats(args, "warmup_steps")
    warmup = huggingface.read_warmup(args) if warms_up else 0
    return replace(
        usual if level_known else TrainingSetup(),
        batch=quantity(json, "train_batch_size") if is_global else batch,
        lr=quantity(stated(args, "learning_rate"), "learning_rate"),
        schedule=Decay(shape, WHOLE_RUN if shape in ("linear", "cosine") else None) if shape else None,
        length=span(steps, "steps") if steps > 0 else span(args.number("num_train_epochs"), "epochs"),
        warmup=span(warmup) if warmup or is_known else None,
        weight_decay=quantity(stated(args, "weight_decay"), "weight_decay"),
        optimizer=args.given("optim"),
    )


def _timm(args: ResolvedArgs, usual: TrainingSetup) -> TrainingSetup:
    shape, epochs, rate = args.text("sched"), args.number("epochs") or 0, args.number("decay_rate")
    first = (args.number("warmup_epochs") or 0) if args.is_on("warmup_prefix") else 0  # The schedule then starts later.
    added = first + (args.number("cooldown_epochs") or 0) if shape in ("cosine", "tanh", "poly") else 0
    length, schedule = Span(epochs + added, "epochs"), Decay("constant" if shape == "none" else shape)
    if shape in ("step", "multistep"):
        when = Decay.every(args.number("decay_epochs"), length) if shape == "step" else args.numbers("decay_milestones")
        schedule = Decay.of_steps([first + at for at in when], length, "epochs", rate)
    elif shape in ("cosine", "poly"):
        shape = shape if shape == "cosine" else "linear" if rate == 1 else "polynomial"
        schedule = Decay(shape, Span(first + epochs, "epochs"), args.number("min_lr"))
    precision = "pure fp16" if args.text("model_dtype") == "float16" else usual.precision
    derived = quantity(args, "lr_base", {"for the batch": timm.lr_scaling(args)})
    return replace(
        usual,
        batch=_batch(args, "batch_size", args.devices, args.count("grad_accum_steps")),
        lr=quantity(args, "lr") if args.number("lr") else derived,
        schedule=schedule,
        length=length,
        optimizer=args.given("opt"),
        ema=args.number("model_ema_decay") if args.is_on("model_ema") else 0,
        precision=precision,
        scale=Dynamic() if precision == "fp16" and args.text("device").startswith("cuda") else Fixed(1),
    )


def _caffe_net(args: ResolvedArgs) -> Mapping[str, Any]:
    config = args.job.config
    if config is None or caffe.needs_solver(args):
        return config.data if config else {}
    key = args.first("train_net_param", "train_net", "net_param", "net")
    if key is None or isinstance(args.get(key), Mapping):
        return args.get(key) if key else {}
    # Caffe opens the net from its working folder, which is usually somewhere above the solver.
    named = Path(args.text(key))
    places = [*(folder / named for folder in (args.job.workdir, *config.path.parents)), config.path.parent / named.name]
    if place := next(filter(Path.is_file, places), None):
        return prototxt.read(configs.load(place)).data
    raise BadInputError(f"{config.path}: {key}: there is no file {named}. Put the net's prototxt beside the solver.")


def _sections(message: Mapping[str, Any], *names: str) -> list[Mapping[str, Any]]:
    return [item for name in names for item in prototxt.listed(message.get(name)) if isinstance(item, Mapping)]


def _caffe_batch(args: ResolvedArgs, net: Mapping[str, Any], nvidia: bool) -> Quantity | None:
    """The batch of the first data layer that is part of the training phase."""
    for layer in _sections(net, "layer", "layers"):
        included, excluded = ([rule.get("phase") for rule in _sections(layer, kind)] for kind in ("include", "exclude"))
        trains = "TRAIN" not in excluded and (not included or "TRAIN" in included or None in included)
        for kind, fields in layer.items():
            if trains and isinstance(fields, Mapping) and (size := as_number(fields.get("batch_size"))):
                gpus, passes, is_split = args.devices, args.count("iter_size"), nvidia and kind in _SPLIT_BY_NVCAFFE
                each = math.ceil(size / gpus) if is_split else size  # NVCaffe rounds up to a multiple of the GPUs.
                how = f"is global in NVCaffe, {each} on each GPU" if is_split else f"is per GPU in Caffe × {gpus} GPUs"
                formula = f"batch_size {size} {how}" + f" × iter_size {passes}" * (passes > 1)
                return Quantity(each * gpus * passes, formula)
    return None


def _caffe_schedule(args: ResolvedArgs, length: Span | None) -> Decay | None:
    policy, gamma, power = args.text("lr_policy"), args.number("gamma"), args.number("power")
    if policy in ("step", "multistep"):
        drops = Decay.every(args.number("stepsize"), length) if policy == "step" else args.numbers("stepvalue")
        return Decay.of_steps(drops, length, "steps", gamma)
    if policy == "poly":
        return Decay("linear", WHOLE_RUN) if power == 1 else Decay("polynomial", WHOLE_RUN, factor=power)
    shape = "exponential" if policy == "exp" else policy
    return Decay("constant") if policy == "fixed" else Decay(shape, factor=gamma) if policy else None


def _caffe(args: ResolvedArgs, usual: TrainingSetup, *, nvidia: bool = False) -> TrainingSetup:
    net, has_solver, length = _caffe_net(args), not caffe.needs_solver(args), span(args.number("max_iter"), "steps")
    fork = caffe.STACK.resolve(Job(configs.Config(Path(), "", net if nvidia else {})))
    half = "FLOAT16" in (fork.get("default_forward_type"), fork.get("default_backward_type"))
    scale = Dynamic() if fork.is_on("global_grad_scale_adaptive") else Fixed(fork.number("global_grad_scale") or 1)
    return TrainingSetup(
        batch=_caffe_batch(args, net, nvidia),
        lr=quantity(args, "base_lr"),
        schedule=_caffe_schedule(args, length),
        length=length,
        warmup=span(args.number("rampup_interval"), "steps") if has_solver else None,
        weight_decay=usual.weight_decay or (Quantity(0, "none is set") if has_solver else None),
        optimizer=args.given("type") or args.given("solver_type"),
        ema=0,
        precision=("fp16" if half else "fp32") if net else None,
        scale=scale if net else None,
    )


_BY_STACK: Mapping[str, Callable[[ResolvedArgs, TrainingSetup], TrainingSetup]] = {
    "mindcv": _mindcv,
    "mindyolo": _mindyolo,
    "mindocr": _mindocr,
    "mindformers": _mindformers,
    "modelzoo": _modelzoo,
    "megatron": _megatron,
    "huggingface": _huggingface,
    "timm": _timm,
    "caffe": _caffe,
    "nvcaffe": lambda args, usual: _caffe(args, usual, nvidia=True),
}
