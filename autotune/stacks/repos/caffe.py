"""BVLC Caffe and NVIDIA's fork: a solver prototxt, which names the net's. Either file may be the config."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune import configs
from autotune.configs import flags, prototxt
from autotune.configs.prototxt import listed
from autotune.configs.tree import read_text
from autotune.core.errors import BadInputError
from autotune.core.recipe import AMP_LEVEL, FP32_OPS, LOSS_SCALE, LR, SEED, WARMUP
from autotune.stacks import knob_types
from autotune.stacks.job import Job
from autotune.stacks.resolved_args import ResolvedArgs, Syntax, as_number
from autotune.stacks.scaling import Dynamic, Fixed
from autotune.stacks.stack import Stack
from autotune.stacks.training_setup import (
    FP16,
    FP32,
    WHOLE_RUN,
    Quantity,
    Schedule,
    TrainingSetup,
    every,
    optimizer_family,
    quantity,
    span,
    steps_down,
)

_SYNTAX = Syntax(spell=lambda name: ())
_SOLVER_KEYS = ("base_lr", "lr_policy", "max_iter", "net", "train_net", "net_param", "train_net_param")
_SPLIT_BY_NVCAFFE = ("data_param", "hdf5_data_param", "image_data_param", "memory_data_param", "window_data_param")


def _needs_solver(args: ResolvedArgs) -> str | None:
    return None if args.first(*_SOLVER_KEYS) else "name the solver prototxt as trial.config"


def _net(args: ResolvedArgs) -> Mapping[str, Any]:
    config = args.job.config
    if config is None or _needs_solver(args):
        return config.data if config else {}
    key = args.first("train_net_param", "train_net", "net_param", "net")
    if key is None or isinstance(args.get(key), Mapping):
        return args.get(key) if key else {}
    # Caffe opens it from its working folder, which is usually somewhere above the solver.
    named = Path(args.text(key))
    places = [folder / named for folder in (args.job.workdir, *config.path.parents)]
    for place in (*places, config.path.parent / named.name):
        if place.is_file():
            return prototxt.read(configs.Config(place, read_text(place))).data
    raise BadInputError(f"{config.path}: {key}: there is no file {named}. Put the net's prototxt beside the solver.")


def _trains(layer: Mapping[str, Any]) -> bool:
    included, excluded = (
        [rule.get("phase") for rule in listed(layer.get(kind)) if isinstance(rule, Mapping)]
        for kind in ("include", "exclude")
    )
    return "TRAIN" not in excluded and (not included or any(phase in ("TRAIN", None) for phase in included))


def _batch(args: ResolvedArgs, net: Mapping[str, Any], *, nvidia: bool) -> Quantity | None:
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
    accumulated = f" × iter_size {passes}" if passes > 1 else ""
    if nvidia and kind in _SPLIT_BY_NVCAFFE:
        each = math.ceil(size / gpus)  # it rounds the batch up to a multiple of the GPUs
        return Quantity(
            each * gpus * passes, f"batch_size {size} is global in NVCaffe, {each} on each GPU{accumulated}"
        )
    return Quantity(size * gpus * passes, f"batch_size {size} is per GPU in Caffe × {gpus} GPUs{accumulated}")


def _schedule(args: ResolvedArgs) -> Schedule | None:
    policy, length, gamma = args.text("lr_policy"), args.number("max_iter"), args.number("gamma")
    if policy in ("step", "multistep"):
        drops = every(args.number("stepsize"), length) if policy == "step" else args.numbers("stepvalue")
        return steps_down(drops, length, "steps", gamma)
    if policy == "poly":
        power = args.number("power")
        return Schedule("linear", WHOLE_RUN) if power == 1 else Schedule("polynomial", WHOLE_RUN, factor=power)
    shape = {"fixed": "constant", "exp": "exponential"}.get(policy, policy)
    return Schedule(shape, factor=None if policy == "fixed" else gamma) if policy else None


def _setup(args: ResolvedArgs, *, nvidia: bool) -> TrainingSetup:
    net, has_solver = _net(args), not _needs_solver(args)
    fork = ResolvedArgs(Job(configs.Config(Path(), "", net if nvidia else {})), _SYNTAX)
    half = "FLOAT16" in (fork.get("default_forward_type"), fork.get("default_backward_type"))
    scale = Dynamic() if fork.is_on("global_grad_scale_adaptive") else Fixed(fork.number("global_grad_scale") or 1)
    return TrainingSetup(
        batch=_batch(args, net, nvidia=nvidia),
        lr=quantity(args, "base_lr"),
        schedule=_schedule(args),
        length=span(args.number("max_iter"), "steps"),
        warmup=span(args.number("rampup_interval") or 0, "steps") if has_solver else None,
        weight_decay=quantity(args, "weight_decay") or (Quantity(0, "none is set") if has_solver else None),
        optimizer=optimizer_family(args.given("type") or args.given("solver_type")),
        ema=0,
        precision=(FP16 if half else FP32) if net else None,
        scale=scale if net else None,
    )


def _outputs(args: ResolvedArgs) -> None:
    if not _needs_solver(args):
        args.send_to_out("snapshot_prefix", "{out}/snapshot")


def _fresh_start(args: ResolvedArgs) -> None:
    for flag in ("--snapshot", "-snapshot"):
        if flags.has_flag(args.argv, flag):
            args.notes.append(f"trials ignore {flag}; to resume, use trial.from_checkpoint")
            args.argv = flags.drop_flag(args.argv, flag, values=1)


CAFFE = Stack(
    name="caffe",
    command="caffe train --solver {config}",
    bindings={
        LR: knob_types.number("base_lr", why_not=_needs_solver),
        SEED: knob_types.number("random_seed", why_not=_needs_solver),
    },
    cannot_set=dict.fromkeys((AMP_LEVEL, FP32_OPS, LOSS_SCALE, WARMUP), "BVLC Caffe has no such setting"),
    syntax=_SYNTAX,
    signature=(*_SOLVER_KEYS, "snapshot_prefix", "solver_mode", "layer", "layers", "name"),
    can_attach=False,
    suffixes=prototxt.SUFFIXES,
    code_marker=r"\Acaffe",
    outputs=_outputs,
    fresh_start=_fresh_start,
    longest_warmup=lambda args: args.number("max_iter"),
    setup=lambda args: _setup(args, nvidia=False),
)

NVCAFFE = replace(
    CAFFE,
    name="nvcaffe",
    bindings={**CAFFE.bindings, WARMUP: knob_types.number("rampup_interval", whole=True, why_not=_needs_solver)},
    cannot_set=dict.fromkeys((AMP_LEVEL, FP32_OPS, LOSS_SCALE), "it is in the net's prototxt, not the solver's"),
    syntax=replace(_SYNTAX, defaults={"rampup_interval": 0}),
    signature=(*CAFFE.signature, "rampup_interval", "larc", "default_forward_type", "global_grad_scale"),
    setup=lambda args: _setup(args, nvidia=True),
)
