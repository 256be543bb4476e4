"""BVLC Caffe and NVIDIA's fork: a solver prototxt, which names the net's. Either file may be the config."""

from __future__ import annotations

from dataclasses import replace

from autotune.configs import prototxt
from autotune.core.recipe import LR, SEED, WARMUP
from autotune.stacks import knobs
from autotune.stacks.resolved_args import ResolvedArgs, Syntax
from autotune.stacks.stack import Stack

_SYNTAX = Syntax(spell=lambda name: (), aliases={"resume": ("--snapshot", "-snapshot")})
_SOLVER_KEYS = ("base_lr", "lr_policy", "max_iter", "net", "train_net", "net_param", "train_net_param")


def needs_solver(args: ResolvedArgs) -> str | None:
    return None if args.first(*_SOLVER_KEYS) else "name the solver prototxt as trial.config"


CAFFE = Stack(
    name="caffe",
    command="caffe train --solver {config}",
    bindings={
        LR: knobs.number("base_lr", why_not=needs_solver),
        SEED: knobs.number("random_seed", why_not=needs_solver),
    },
    syntax=_SYNTAX,
    signature=(*_SOLVER_KEYS, "snapshot_prefix", "solver_mode", "layer", "layers", "name"),
    can_attach=False,
    suffixes=prototxt.SUFFIXES,
    code_marker=r"\Acaffe",
    isolation={"snapshot_prefix": "{out}/snapshot"},
    fresh_start={"resume": {"resume": None}},
    longest_warmup=lambda args: args.number("max_iter"),
)

NVCAFFE = replace(
    CAFFE,
    name="nvcaffe",
    bindings={**CAFFE.bindings, WARMUP: knobs.number("rampup_interval", whole=True, why_not=needs_solver)},
    syntax=replace(_SYNTAX, defaults={"rampup_interval": 0}),
    signature=(*CAFFE.signature, "rampup_interval", "larc", "default_forward_type", "global_grad_scale"),
)
