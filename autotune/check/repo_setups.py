"""What a job does in each repo. Its knobs give a part of that, and a function for each repo adds the rest."""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from autotune import configs
from autotune.check.training_setup import WHOLE_RUN, Decay, Quantity, Span, TrainingSetup, quantity, scaled, span
from autotune.configs import prototxt
from autotune.configs.tree import listed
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
# AlexNet's script fixes the schedule, the epochs of warm-up and, on CIFAR-10, the weight decay.
_ALEXNET = {
    "cifar10": (Decay("step", drops=(Span(0.8, WHOLE_RUN.unit),), factor=0.1), 0, Quantity(0, "none on CIFAR-10")),
    "imagenet": (Decay("cosine", Span(150, "epochs"), 0), 5, None),
}


def setup_of(stack: Stack, job: Job) -> TrainingSetup:
    args, names = stack.resolve(job), (AMP_LEVEL, LOSS_SCALE, DROP_OVERFLOW, WARMUP)
    knobs: dict[str, Any] = {name: stack.bindings[name].read(args) for name in names if name in stack.bindings}
    complete, lr, weight_decay, optimizer = _BY_STACK[stack.name]
    setup = TrainingSetup(
        lr=quantity(args, lr),
        length=span(stack.longest_warmup(args), "epochs"),
        warmup=span(knobs.get(WARMUP), "epochs"),
        weight_decay=quantity(args, weight_decay),
        optimizer=optimizer and args.given(optimizer),
        precision=knobs.get(AMP_LEVEL) or None,
        scale=policy_of(knobs),
        drops_overflow=knobs.get(DROP_OVERFLOW),
    )
    if stack is megatron.STACK and megatron.hidden_flags(args):
        return TrainingSetup()
    complete(setup, args)
    return setup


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


def _mindcv(setup: TrainingSetup, args: ResolvedArgs) -> None:
    setup.batch = _batch(args, "batch_size", args.replicas("distribute"), args.count("gradient_accumulation_steps"))
    setup.schedule = _epoch_schedule(args, setup.length, "multi_step_decay_milestones")
    setup.ema = args.number("ema_decay") if args.is_on("ema") else 0
    setup.drops_overflow = setup.drops_overflow or isinstance(setup.scale, Dynamic)


def _mindocr(setup: TrainingSetup, args: ResolvedArgs) -> None:
    accumulated = args.count("train.gradient_accumulation_steps")
    setup.batch = _batch(args, "train.loader.batch_size", args.replicas("system.distribute"), accumulated)
    setup.schedule = _epoch_schedule(args, setup.length, "milestones", prefix="scheduler.")
    setup.ema = args.number("train.ema_decay") if args.is_on("train.ema") else 0


def _mindyolo(setup: TrainingSetup, args: ResolvedArgs) -> None:
    devices, nominal, grouping = args.replicas("is_parallel"), args.count("nbs"), args.text("optimizer.group_param")
    step_batch = args.count("per_batch_size") * devices
    accumulated = max(1, round(nominal / step_batch)) if args.is_on("auto_accumulate") else args.count("accumulate")
    setup.batch = _batch(args, "per_batch_size", devices, accumulated)
    setup.lr = scaled(setup.lr, {"(1 / optimizer.loss_scale)": 1 / args.count("optimizer.loss_scale")})
    if grouping in _YOLO_SCALED_DECAY:
        setup.weight_decay = scaled(setup.weight_decay, {"(global batch / nbs)": step_batch * accumulated / nominal})
    floor = (args.number("optimizer.lr_init") or 0) * (args.number("optimizer.end_factor") or 0)
    by_grouping = Decay(_YOLO_SHAPES[grouping], WHOLE_RUN, floor) if grouping in _YOLO_SHAPES else None
    setup.schedule = Decay("cosine", floor=floor) if args.text("optimizer.lr_scheduler") == "yolox" else by_grouping
    setup.length = span(args.number("epochs"), "epochs")
    setup.ema = 0.9999 if args.is_on("ema") else 0


def _formers_schedule(args: ResolvedArgs) -> Decay | None:
    if (shape := _FORMERS_SHAPES.get(args.text("lr_schedule.type"))) is None:
        return Decay("constant") if args.text("lr_schedule.type") == "ConstantWarmUpLR" else None
    total = args.number("lr_schedule.decay_steps") or args.number("lr_schedule.total_steps") or -1
    shape = "linear" if shape == "polynomial" and args.number("lr_schedule.power") in (None, 1) else shape
    return Decay(shape, WHOLE_RUN if total < 0 else Span(total, "steps"), args.number("lr_schedule.lr_end"))


def _mindformers(setup: TrainingSetup, args: ResolvedArgs) -> None:
    devices, mode = args.replicas("use_parallel"), args.text("parallel.parallel_mode").lower()
    sharing, loaded = {"devices": devices}, 1.0  # Unless the model is split, accumulation is reset to 1.
    if (devices > 1 or args.is_on("use_parallel")) and mode in ("1", "2", "semi_auto_parallel", "auto_parallel"):
        pipelined = args.count("parallel_config.pipeline_stage") > 1
        steps = "parallel_config.micro_batch_num" if pipelined else "runner_config.gradient_accumulation_steps"
        names = ("parallel_config.data_parallel", steps, "micro_batch_interleave_num")
        sharing = {f"({name})": args.count(name) for name in names}
        # lr_scale multiplies the devices by the batch that one device loads, which under full_batch is all of it.
        loaded = devices / (1 if args.is_on("parallel.full_batch") else args.count(names[0]))
    setup.batch = quantity(args, "runner_config.batch_size", sharing)
    if setup.batch and args.is_on("lr_scale") and (per := args.number("lr_scale_factor")):
        setup.lr = scaled(setup.lr, {"(lr_scale)": setup.batch.value * loaded / per})
    if args.has(mindformers.WARMUP_RATIO) or not args.has(mindformers.WARMUP_EPOCHS):
        setup.warmup = span(mindformers.read_warmup(args))
    setup.length = span(args.number("runner_config.epochs"), "epochs")
    setup.schedule, setup.drops_overflow = _formers_schedule(args), True


def _modelzoo(setup: TrainingSetup, args: ResolvedArgs) -> None:
    keys, shape = modelzoo.lr_keys(args), args.text(args.first("lr_decay_mode") or "lr_scheduler")
    factors: dict[str, float] = {"devices": modelzoo.alexnet_lr_factor(args)}
    if keys == ["lr_max"] and re.search(r"lr_max\s*/\s*8\s*\*\s*config\.device_num", modelzoo.source(args)[0]):
        factors["(device_num / 8)"] = (args.count("device_num") if args.argv else args.devices) / 8
    batch = args.first("batch_size", "per_batch_size") or "train_batch_size"
    setup.batch = _batch(args, batch, args.replicas(modelzoo.STACK.distribution_switch(args)))
    setup.lr = quantity(args, keys[0], factors) if len(keys) == 1 else None
    setup.schedule = Decay(_ZOO_SHAPES.get(shape, shape)) if shape else None
    if setup.length and factors["devices"] > 1:  # AlexNet's script doubles the epochs when it multiplies the LR.
        setup.length = Span(2 * setup.length.amount, "epochs")
    if (dataset := modelzoo.alexnet_dataset(args)) in _ALEXNET:
        setup.schedule, warmup, weight_decay = _ALEXNET[dataset]
        setup.warmup, setup.weight_decay = Span(warmup, "epochs"), weight_decay or setup.weight_decay


def _megatron(setup: TrainingSetup, args: ResolvedArgs) -> None:
    shards = math.prod(args.count(f"{kind}_parallel_size") for kind in ("tensor_model", "pipeline_model", "context"))
    derived = quantity(args, "micro_batch_size", {"data-parallel replicas": max(1, args.job.devices / shards)})
    setup.batch = quantity(args, "global_batch_size") if args.has("global_batch_size") else derived
    counted, shape = megatron.unit(args), args.text("lr_decay_style")
    per_step = setup.batch.value if setup.batch and setup.batch.value and counted == "samples" else 1
    unit = "samples" if counted == "samples" and not setup.batch else "steps"
    amounts = (args.number(f"{name}_{counted}") for name in ("train", "lr_decay", "lr_warmup"))
    setup.length, decay, warmup = (span(amount and amount / per_step, unit) for amount in amounts)
    share, whole = args.number("lr_warmup_fraction"), decay or setup.length or WHOLE_RUN
    setup.schedule = Decay(shape) if shape == "constant" else Decay(shape, whole, args.number("min_lr"))
    setup.warmup = Span(share * whole.amount, whole.unit) if share else warmup or Span(0, unit)


def _huggingface(setup: TrainingSetup, args: ResolvedArgs) -> None:
    if is_unknown := huggingface.is_deepspeed(args.job) and not args.argv:  # The Trainer's defaults may not hold.
        args = ResolvedArgs(args.job, Syntax(in_config=lambda job, name: False))
    json, stated, per_device = huggingface.deepspeed(args), huggingface.stated, "per_device_train_batch_size"
    accumulated = stated(args, "gradient_accumulation_steps").count("gradient_accumulation_steps")
    setup.batch = _batch(stated(args, per_device), per_device, args.devices, accumulated)
    if json.number("train_batch_size") and not args.has(per_device):
        setup.batch = quantity(json, "train_batch_size")
    setup.lr, setup.weight_decay = (quantity(stated(args, name), name) for name in ("learning_rate", "weight_decay"))
    own_shape = args.text("lr_scheduler_type").removesuffix("_with_warmup").removesuffix("_with_min_lr")
    if shape := _DEEPSPEED_SHAPES.get(json.text("scheduler.type")) if json.has("scheduler.type") else own_shape:
        setup.schedule = Decay(shape, WHOLE_RUN if shape in ("linear", "cosine") else None)
    steps = args.number("max_steps") or -1
    setup.length = span(steps, "steps") if steps > 0 else span(args.number("num_train_epochs"), "epochs")
    warms_up = args.text("lr_scheduler_type") != "constant" or huggingface.repeats(args, "warmup_steps")
    warmup = huggingface.read_warmup(args) if warms_up else 0
    setup.warmup = None if is_unknown and not warmup else span(warmup)
    if is_unknown and not (huggingface.repeats(args, "fp16") or huggingface.repeats(args, "bf16")):
        setup.precision = setup.scale = None


def _timm(setup: TrainingSetup, args: ResolvedArgs) -> None:
    shape, epochs, rate = args.text("sched"), args.number("epochs") or 0, args.number("decay_rate")
    first = (args.number("warmup_epochs") or 0) if args.is_on("warmup_prefix") else 0  # The schedule then starts later.
    added = first + (args.number("cooldown_epochs") or 0) if shape in ("cosine", "tanh", "poly") else 0
    length = setup.length = Span(epochs + added, "epochs")
    setup.schedule = Decay("constant" if shape == "none" else shape)
    if shape in ("step", "multistep"):
        when = Decay.every(args.number("decay_epochs"), length) if shape == "step" else args.numbers("decay_milestones")
        setup.schedule = Decay.of_steps([first + at for at in when], length, "epochs", rate)
    elif shape in ("cosine", "poly"):
        shape = shape if shape == "cosine" else "linear" if rate == 1 else "polynomial"
        setup.schedule = Decay(shape, Span(first + epochs, "epochs"), args.number("min_lr"))
    setup.batch = _batch(args, "batch_size", args.devices, args.count("grad_accum_steps"))
    setup.lr = setup.lr if args.number("lr") else quantity(args, "lr_base", {"for the batch": timm.lr_scaling(args)})
    setup.ema = args.number("model_ema_decay") if args.is_on("model_ema") else 0
    setup.precision = "pure fp16" if args.text("model_dtype") == "float16" else setup.precision
    setup.scale = Dynamic() if setup.precision == "fp16" and args.text("device").startswith("cuda") else Fixed(1)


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
    return [item for name in names for item in listed(message.get(name)) if isinstance(item, Mapping)]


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


def _caffe(setup: TrainingSetup, args: ResolvedArgs, *, nvidia: bool = False) -> None:
    net, policy, gamma = _caffe_net(args), args.text("lr_policy"), args.number("gamma")
    setup.batch, setup.length, setup.ema = _caffe_batch(args, net, nvidia), span(args.number("max_iter"), "steps"), 0
    setup.optimizer = setup.optimizer or args.given("solver_type")
    setup.warmup = None if caffe.needs_solver(args) else span(args.number("rampup_interval"), "steps")
    if not (setup.weight_decay or caffe.needs_solver(args)):
        setup.weight_decay = Quantity(0, "none is set")
    if policy in ("step", "multistep"):
        drops = Decay.every(args.number("stepsize"), setup.length) if policy == "step" else args.numbers("stepvalue")
        setup.schedule = Decay.of_steps(drops, setup.length, "steps", gamma)
    elif policy == "poly":
        power = args.number("power")
        setup.schedule = Decay("linear", WHOLE_RUN) if power == 1 else Decay("polynomial", WHOLE_RUN, factor=power)
    elif shape := "exponential" if policy == "exp" else policy:
        setup.schedule = Decay("constant") if shape == "fixed" else Decay(shape, factor=gamma)
    if net:  # Only NVIDIA's fork reads a precision from it.
        fork = caffe.STACK.resolve(Job(configs.Config(Path(), "", net if nvidia else {})))
        half = "FLOAT16" in (fork.get("default_forward_type"), fork.get("default_backward_type"))
        fixed, setup.precision = Fixed(fork.number("global_grad_scale") or 1), "fp16" if half else "fp32"
        setup.scale = Dynamic() if fork.is_on("global_grad_scale_adaptive") else fixed


# Each repo has its function, and its keys for the LR, the weight decay and the optimizer.
_BY_STACK: Mapping[str, tuple[Callable[[TrainingSetup, ResolvedArgs], None], str, str, str | None]] = {
    "mindcv": (_mindcv, "lr", "weight_decay", "opt"),
    "mindyolo": (_mindyolo, "optimizer.lr_init", "optimizer.gp_weight_decay", "optimizer.optimizer"),
    "mindocr": (_mindocr, "scheduler.lr", "optimizer.weight_decay", "optimizer.opt"),
    "mindformers": (_mindformers, "lr_schedule.learning_rate", "optimizer.weight_decay", "optimizer.type"),
    "modelzoo": (_modelzoo, "lr", "weight_decay", "optimizer"),
    "megatron": (_megatron, "lr", "weight_decay", None),
    "huggingface": (_huggingface, "learning_rate", "weight_decay", "optim"),
    "timm": (_timm, "lr", "weight_decay", "opt"),
    "caffe": (_caffe, "base_lr", "weight_decay", "type"),
    "nvcaffe": (partial(_caffe, nvidia=True), "base_lr", "weight_decay", "type"),
}
