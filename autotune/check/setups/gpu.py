"""What a job does in Megatron, Hugging Face's Trainer, timm and Caffe."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autotune import configs
from autotune.check.setups import WHOLE_RUN, Quantity, Schedule, Span, TrainingSetup, quantity, span
from autotune.configs import prototxt
from autotune.configs.prototxt import listed
from autotune.core.errors import BadInputError
from autotune.stacks import Job
from autotune.stacks.knobs import Dynamic, Fixed
from autotune.stacks.repos import caffe, huggingface, megatron, timm
from autotune.stacks.resolved_args import ResolvedArgs, Syntax, as_number

_SPLIT_BY_NVCAFFE = ("data_param", "hdf5_data_param", "image_data_param", "memory_data_param", "window_data_param")


def _megatron_batch(args: ResolvedArgs) -> Quantity | None:
    if args.has("global_batch_size"):
        return quantity(args, "global_batch_size")
    sizes = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
    replicas = args.job.devices / math.prod(map(args.count, sizes))
    return quantity(args, "micro_batch_size", {"data-parallel replicas": max(1, replicas)})


def of_megatron(args: ResolvedArgs) -> TrainingSetup:
    if megatron.hidden_flags(args):
        return TrainingSetup()
    batch, counted = _megatron_batch(args), megatron.unit(args)
    per_step = batch.value if batch and batch.value and counted == "samples" else 1
    unit = "samples" if counted == "samples" and not batch else "steps"

    def steps(name: str) -> Span | None:
        amount = args.number(f"{name}_{counted}")
        return span(amount and amount / per_step, unit)

    length, decay, shape = steps("train"), steps("lr_decay"), args.text("lr_decay_style")
    fraction, whole = args.number("lr_warmup_fraction"), decay or length or WHOLE_RUN
    return TrainingSetup(
        batch=batch,
        lr=quantity(args, "lr"),
        schedule=Schedule(shape) if shape == "constant" else Schedule(shape, whole, args.number("min_lr")),
        length=length,
        warmup=Span(fraction * whole.amount, whole.unit) if fraction else steps("lr_warmup") or Span(0, unit),
        weight_decay=quantity(args, "weight_decay"),
        precision=megatron.read_level(args),
        scale=megatron.read_scale(args),
    )


def _trainer_batch(args: ResolvedArgs) -> Quantity | None:
    json, per_device = huggingface.deepspeed(args), "per_device_train_batch_size"
    if json and json.number("train_batch_size") and not args.has(per_device):
        return quantity(json, "train_batch_size")
    accumulated = huggingface.stated(args, "gradient_accumulation_steps").count("gradient_accumulation_steps")
    sharing = {"devices": args.devices, "accumulated steps": accumulated}
    return quantity(huggingface.stated(args, per_device), per_device, sharing)


def _trainer_schedule(args: ResolvedArgs) -> Schedule | None:
    json, shape = huggingface.deepspeed(args), args.text("lr_scheduler_type")
    if json and json.has("scheduler.type"):
        shapes = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
        shape = shapes.get(json.text("scheduler.type"), "")
    shape = {"constant_with_warmup": "constant", "cosine_with_min_lr": "cosine"}.get(shape, shape)
    return Schedule(shape, WHOLE_RUN if shape in ("linear", "cosine") else None) if shape else None


def of_huggingface(args: ResolvedArgs) -> TrainingSetup:
    if huggingface.is_deepspeed(args.job) and not args.argv:  # The Trainer's arguments are unknown.
        args = ResolvedArgs(args.job, Syntax(in_config=lambda job, name: False))
    steps, is_known = args.number("max_steps") or -1, args.get("num_train_epochs") is not None
    level_known = is_known or huggingface.repeats(args, "fp16") or huggingface.repeats(args, "bf16")
    warms_up = args.text("lr_scheduler_type") != "constant" or huggingface.repeats(args, "warmup_steps")
    warmup = huggingface.read_warmup(args) if warms_up else 0
    return TrainingSetup(
        batch=_trainer_batch(args),
        lr=quantity(huggingface.stated(args, "learning_rate"), "learning_rate"),
        schedule=_trainer_schedule(args),
        length=span(steps, "steps") if steps > 0 else span(args.number("num_train_epochs"), "epochs"),
        warmup=span(warmup) if warmup or is_known else None,
        weight_decay=quantity(huggingface.stated(args, "weight_decay"), "weight_decay"),
        optimizer=args.given("optim"),
        precision=huggingface.read_level(args) if level_known else None,
        scale=huggingface.read_scale(args) if level_known else None,
    )


def _timm_schedule(args: ResolvedArgs) -> tuple[Schedule, Span | None]:
    """The schedule, and the length of the run. With `warmup_prefix`, the warm-up comes before the schedule."""
    shape, epochs, rate = args.text("sched"), args.number("epochs") or 0, args.number("decay_rate")
    first = (args.number("warmup_epochs") or 0) if args.is_on("warmup_prefix") else 0
    length = epochs + (first + (args.number("cooldown_epochs") or 0) if shape in ("cosine", "tanh", "poly") else 0)
    schedule = Schedule("constant" if shape == "none" else shape)
    if shape == "step":
        schedule = Schedule.of_steps(
            Schedule.repeated(args.number("decay_epochs"), length, first), length, "epochs", rate
        )
    elif shape == "multistep":
        schedule = Schedule.of_steps(
            tuple(first + at for at in args.numbers("decay_milestones")), length, "epochs", rate
        )
    elif shape in ("cosine", "poly"):
        shape = shape if shape == "cosine" else "linear" if rate == 1 else "polynomial"
        schedule = Schedule(shape, Span(first + epochs, "epochs"), args.number("min_lr"))
    return schedule, Span(length, "epochs")


def of_timm(args: ResolvedArgs) -> TrainingSetup:
    level, is_pure = timm.read_level(args), args.text("model_dtype") == "float16"
    has_scaler = level == "fp16" and not is_pure and args.text("device").startswith("cuda")
    derived = quantity(args, "lr_base", {"for the batch": timm.lr_scaling(args)})
    return TrainingSetup(
        quantity(args, "batch_size", {"devices": args.devices, "accumulated steps": args.count("grad_accum_steps")}),
        quantity(args, "lr") if args.number("lr") else derived,
        *_timm_schedule(args),
        warmup=span(args.number("warmup_epochs"), "epochs"),
        weight_decay=quantity(args, "weight_decay"),
        optimizer=args.given("opt"),
        ema=args.number("model_ema_decay") if args.is_on("model_ema") else 0,
        precision="pure fp16" if is_pure else level,
        scale=Dynamic(65536, 2000) if has_scaler else Fixed(1),
    )


def _caffe_net(args: ResolvedArgs) -> Mapping[str, Any]:
    config = args.job.config
    if config is None or caffe.needs_solver(args):
        return config.data if config else {}
    key = args.first("train_net_param", "train_net", "net_param", "net")
    if key is None or isinstance(args.get(key), Mapping):
        return args.get(key) if key else {}
    # Caffe opens it from its working folder, which is usually somewhere above the solver.
    named = Path(args.text(key))
    places = [folder / named for folder in (args.job.workdir, *config.path.parents)]
    for place in (*places, config.path.parent / named.name):
        if place.is_file():
            return prototxt.read(configs.load(place)).data
    raise BadInputError(f"{config.path}: {key}: there is no file {named}. Put the net's prototxt beside the solver.")


def _trains(layer: Mapping[str, Any]) -> bool:
    included, excluded = (
        [rule.get("phase") for rule in listed(layer.get(kind)) if isinstance(rule, Mapping)]
        for kind in ("include", "exclude")
    )
    return "TRAIN" not in excluded and (not included or any(phase in ("TRAIN", None) for phase in included))


def _caffe_batch(args: ResolvedArgs, net: Mapping[str, Any], *, nvidia: bool) -> Quantity | None:
    layers = [layer for key in ("layer", "layers") for layer in listed(net.get(key)) if isinstance(layer, Mapping)]
    sources = (
        (kind, size)
        for layer in filter(_trains, layers)
        for kind, fields in layer.items()
        if isinstance(fields, Mapping) and (size := as_number(fields.get("batch_size")))
    )
    kind, size = next(sources, ("", None))
    if size is None:
        return None
    gpus, passes = args.devices, args.count("iter_size")
    each, how = size, f"is per GPU in Caffe × {gpus} GPUs"
    if nvidia and kind in _SPLIT_BY_NVCAFFE:
        each = math.ceil(size / gpus)  # NVCaffe rounds the batch up to a multiple of the GPUs.
        how = f"is global in NVCaffe, {each} on each GPU"
    return Quantity(each * gpus * passes, f"batch_size {size} {how}" + f" × iter_size {passes}" * (passes > 1))


def _caffe_schedule(args: ResolvedArgs) -> Schedule | None:
    policy, length, gamma = args.text("lr_policy"), args.number("max_iter"), args.number("gamma")
    if policy in ("step", "multistep"):
        drops = Schedule.repeated(args.number("stepsize"), length) if policy == "step" else args.numbers("stepvalue")
        return Schedule.of_steps(drops, length, "steps", gamma)
    if policy == "poly":
        power = args.number("power")
        return Schedule("linear", WHOLE_RUN) if power == 1 else Schedule("polynomial", WHOLE_RUN, factor=power)
    shape = {"fixed": "constant", "exp": "exponential"}.get(policy, policy)
    return Schedule(shape, factor=None if policy == "fixed" else gamma) if policy else None


def of_caffe(args: ResolvedArgs, *, nvidia: bool = False) -> TrainingSetup:
    net, has_solver = _caffe_net(args), not caffe.needs_solver(args)
    fork = ResolvedArgs(Job(configs.Config(Path(), "", net if nvidia else {})), caffe.CAFFE.syntax)
    half = "FLOAT16" in (fork.get("default_forward_type"), fork.get("default_backward_type"))
    scale = Dynamic() if fork.is_on("global_grad_scale_adaptive") else Fixed(fork.number("global_grad_scale") or 1)
    return TrainingSetup(
        batch=_caffe_batch(args, net, nvidia=nvidia),
        lr=quantity(args, "base_lr"),
        schedule=_caffe_schedule(args),
        length=span(args.number("max_iter"), "steps"),
        warmup=span(args.number("rampup_interval") or 0, "steps") if has_solver else None,
        weight_decay=quantity(args, "weight_decay") or (Quantity(0, "none is set") if has_solver else None),
        optimizer=args.given("type") or args.given("solver_type"),
        ema=0,
        precision=("fp16" if half else "fp32") if net else None,
        scale=scale if net else None,
    )
