"""BVLC Caffe and NVIDIA's fork: a solver prototxt, which names the net's. Either file may be the config."""

from dataclasses import replace

from autotune.configs import prototxt
from autotune.core.recipe import LR, SEED, WARMUP
from autotune.stacks import knobs
from autotune.stacks.job import ResolvedArgs, Syntax
from autotune.stacks.stack import Stack, StackSignature

_SOLVER_KEYS = "base_lr lr_policy max_iter net train_net net_param train_net_param"
_KEYS = f"{_SOLVER_KEYS} snapshot_prefix solver_mode layer layers name"


def needs_solver(args: ResolvedArgs) -> str | None:
    return None if args.first(*_SOLVER_KEYS.split()) else "name the solver prototxt as trial.config"


STACK = Stack(
    name="caffe",
    framework=None,
    command="caffe train --solver {config}",
    signature=StackSignature(_KEYS, suffixes=prototxt.SUFFIXES, code=r"\Acaffe"),
    bindings=knobs.unless(needs_solver, {LR: knobs.number("base_lr"), SEED: knobs.number("random_seed")}),
    syntax=Syntax({"rampup_interval": 0}, spell=lambda name: (), aliases={"resume": ("--snapshot", "-snapshot")}),
    isolation={"snapshot_prefix": "{out}/snapshot"},
    fresh_start={"resume": {"resume": None}},
    longest_warmup=lambda args: args.number("max_iter"),
)
NVIDIA = replace(
    STACK,
    name="nvcaffe",
    signature=replace(STACK.signature, own=f"{_KEYS} rampup_interval larc default_forward_type global_grad_scale"),
    bindings={**STACK.bindings, WARMUP: knobs.number("rampup_interval", whole=True, why_not=needs_solver)},
)
