"""Steps and rules that several repos share."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from autotune.configs import flags
from autotune.core.findings import Mismatch
from autotune.core.recipe import AMP_LEVEL, LOSS_SCALE, Recipe, Value
from autotune.stacks.resolved_args import ResolvedArgs
from autotune.stacks.training_setup import Schedule, every, span, steps_down

IN_CODE = "it is set in the training script's code"
ALWAYS_SKIPS = "an overflowed step is always dropped"
ONLY_SET_OPTION = "torch_npu takes it only from code, through set_option"
DIVIDED_TWICE = "divided-twice"


def shows_flags(args: ResolvedArgs) -> bool:
    """A reference has no command, and a launch script may add flags of its own."""
    return any(word.endswith(".py") for word in flags.words_of(args.argv))


def replicas(args: ResolvedArgs, distribute: str) -> int:
    """The devices that share a batch: the stated count, unless the job plainly runs each alone."""
    alone = shows_flags(args) and not args.is_on(distribute)
    return 1 if alone else args.devices


def use_first_card(args: ResolvedArgs, name: str) -> None:
    """A trial's cards are numbered from 0, whichever they are."""
    if args.number(name):
        args.set(name, 0)


def epoch_schedule(args: ResolvedArgs, length: float | None, milestones: str, prefix: str = "") -> Schedule:
    """The scheduler of mindcv and mindocr. Its decay counts from the end of the warm-up."""
    name = args.text(f"{prefix}scheduler").removeprefix("warmup_").removesuffix("_decay")
    warmup, decay, rate, floor = (
        args.number(prefix + key) for key in ("warmup_epochs", "decay_epochs", "decay_rate", "min_lr")
    )
    warmup = warmup or 0
    ends = span(None if decay is None else warmup + decay, "epochs")
    if name == "cosine":
        return Schedule(name, ends, floor)
    if name == "polynomial":
        return Schedule("linear", ends) if rate == 1 else Schedule(name, ends, factor=rate)
    if name == "step":
        return steps_down(every(decay, length, warmup), length, "epochs", rate)
    if name == "multi_step":
        return steps_down(tuple(warmup + at for at in args.numbers(prefix + milestones)), length, "epochs", rate)
    return Schedule(name, factor=rate if name == "exponential" else None)


def read_half_switches(args: ResolvedArgs) -> str:
    return next(filter(args.is_on, ("fp16", "bf16")), "fp32")


def write_half_switches(args: ResolvedArgs, level: Value) -> None:
    for switch in ("fp16", "bf16"):
        args.set(switch, level == switch)


def both_halves(args: ResolvedArgs) -> Iterator[Mismatch]:
    if args.is_on("fp16") and args.is_on("bf16"):
        yield Mismatch("refused", "fp16 and bf16 are both on, which the trainer refuses. Keep one.")


def fp16_scale_rules(recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    if recipe.get(AMP_LEVEL) != "fp16" and any(knob.startswith(LOSS_SCALE) for knob in changed):
        yield "only fp16 uses a loss scale here"
