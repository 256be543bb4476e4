"""BVLC Caffe and NVIDIA's fork: a solver prototxt, which names the net's. Either file may be the config."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune import configs
from autotune.configs.tree import read_text
from autotune.stacks import common, flags, knobs, prototxt
from autotune.stacks.job import Job
from autotune.stacks.meaning import (
    FP16,
    FP32,
    WHOLE_RUN,
    Figure,
    Meaning,
    Schedule,
    every,
    figure,
    optimizer_family,
    span,
    steps_down,
)
from autotune.stacks.prototxt import listed
from autotune.stacks.scaling import Dynamic, Fixed
from autotune.stacks.settings import Settings, Syntax, as_number
from autotune.stacks.stack import Stack
from autotune.values.errors import BadInputError
from autotune.values.recipe import AMP_LEVEL, FP32_OPS, LOSS_SCALE, LR, SEED, WARMUP, Recipe

_SYNTAX = Syntax(spell=lambda name: ())
_SOLVER_KEYS = ("base_lr", "lr_policy", "max_iter", "net", "train_net", "net_param", "train_net_param")
_SPLIT_BY_NVCAFFE = ("data_param", "hdf5_data_param", "image_data_param", "memory_data_param", "window_data_param")


def _needs_solver(settings: Settings) -> str | None:
    return None if settings.first(*_SOLVER_KEYS) else "name the solver prototxt as trial.config"


def _net(settings: Settings) -> Mapping[str, Any]:
    config = settings.job.config
    if config is None or _needs_solver(settings):
        return config.data if config else {}
    key = settings.first("train_net_param", "train_net", "net_param", "net")
    if key is None or isinstance(settings.get(key), Mapping):
        return settings.get(key) if key else {}
    # Caffe opens it from its working folder, which is usually somewhere above the solver.
    named = Path(settings.text(key))
    places = [folder / named for folder in (settings.job.workdir, *config.path.parents)]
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


def _batch(settings: Settings, net: Mapping[str, Any], *, nvidia: bool) -> Figure | None:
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
    gpus, passes = max(1, int(settings.job.devices)), settings.count("iter_size")
    accumulated = f" × iter_size {passes}" if passes > 1 else ""
    if nvidia and kind in _SPLIT_BY_NVCAFFE:
        each = math.ceil(size / gpus)  # it rounds the batch up to a multiple of the GPUs
        return Figure(each * gpus * passes, f"batch_size {size} is global in NVCaffe, {each} on each GPU{accumulated}")
    return Figure(size * gpus * passes, f"batch_size {size} is per GPU in Caffe × {gpus} GPUs{accumulated}")


def _schedule(settings: Settings) -> Schedule | None:
    policy, length, gamma = settings.text("lr_policy"), settings.number("max_iter"), settings.number("gamma")
    if policy in ("step", "multistep"):
        drops = every(settings.number("stepsize"), length) if policy == "step" else settings.numbers("stepvalue")
        return steps_down(drops, length, "steps", gamma)
    if policy == "poly":
        power = settings.number("power")
        return Schedule("linear", WHOLE_RUN) if power == 1 else Schedule("polynomial", WHOLE_RUN, factor=power)
    shape = {"fixed": "constant", "exp": "exponential"}.get(policy, policy)
    return Schedule(shape, factor=None if policy == "fixed" else gamma) if policy else None


def _meaning(settings: Settings, *, nvidia: bool) -> Meaning:
    net, has_solver = _net(settings), not _needs_solver(settings)
    fork = Settings(Job(configs.Config(Path(), "", net if nvidia else {})), _SYNTAX)
    half = "FLOAT16" in (fork.get("default_forward_type"), fork.get("default_backward_type"))
    scale = Dynamic() if fork.is_on("global_grad_scale_adaptive") else Fixed(fork.number("global_grad_scale") or 1)
    return Meaning(
        batch=_batch(settings, net, nvidia=nvidia),
        lr=figure(settings, "base_lr"),
        schedule=_schedule(settings),
        length=span(settings.number("max_iter"), "steps"),
        warmup=span(settings.number("rampup_interval") or 0, "steps") if has_solver else None,
        weight_decay=figure(settings, "weight_decay") or (Figure(0, "none is set") if has_solver else None),
        optimizer=optimizer_family(settings.given("type") or settings.given("solver_type")),
        ema=0,
        precision=(FP16 if half else FP32) if net else None,
        scale=scale if net else None,
    )


def _outputs(settings: Settings) -> None:
    if not _needs_solver(settings):
        common.send_to_out(settings, "snapshot_prefix", "{out}/snapshot")
    for flag in ("--snapshot", "-snapshot"):
        if flags.has_flag(settings.argv, flag):
            settings.notes.append(f"trials ignore {flag}; to resume, use trial.from_checkpoint")
            settings.argv = flags.drop_flag(settings.argv, flag, values=1)


def _rules(settings: Settings, recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    return common.schedule_rules(recipe, changed, length=settings.number("max_iter"), floor=settings.number("min_lr"))


CAFFE = Stack(
    name="caffe",
    command="caffe train --solver {config}",
    bindings={
        LR: knobs.number("base_lr", obstacle=_needs_solver),
        SEED: knobs.number("random_seed", obstacle=_needs_solver),
    },
    cannot_set=dict.fromkeys((AMP_LEVEL, FP32_OPS, LOSS_SCALE, WARMUP), "BVLC Caffe has no such setting"),
    syntax=_SYNTAX,
    signature=(*_SOLVER_KEYS, "snapshot_prefix", "solver_mode", "layer", "layers", "name"),
    outputs=_outputs,
    rules=_rules,
    meaning=lambda settings: _meaning(settings, nvidia=False),
)

NVCAFFE = replace(
    CAFFE,
    name="nvcaffe",
    bindings={**CAFFE.bindings, WARMUP: knobs.number("rampup_interval", whole=True, obstacle=_needs_solver)},
    cannot_set=dict.fromkeys((AMP_LEVEL, FP32_OPS, LOSS_SCALE), "it is in the net's prototxt, not the solver's"),
    syntax=replace(_SYNTAX, defaults={"rampup_interval": 0}),
    signature=(*CAFFE.signature, "rampup_interval", "larc", "default_forward_type", "global_grad_scale"),
    meaning=lambda settings: _meaning(settings, nvidia=True),
)
