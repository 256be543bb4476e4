"""Steps and rules that several repos share."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from autotune.stacks import flags
from autotune.stacks.meaning import Schedule, every, span, steps_down
from autotune.stacks.settings import Settings, as_number
from autotune.values.findings import Mismatch
from autotune.values.recipe import AMP_LEVEL, LOSS_SCALE, LR, WARMUP, Recipe, Value

IN_CODE = "it is set in the training script's code"
ALWAYS_SKIPS = "an overflowed step is always dropped"
DIVIDED_TWICE = "divided-twice"


def send_to_out(settings: Settings, name: str, place: str = "{out}") -> None:
    """A place that the user has already put in the trial's folder stays: their evaluation may look there."""
    if not settings.text(name).startswith(("{out}", "{dir}")):
        settings.set(name, place)


def stop_resuming(settings: Settings, name: str, off: object) -> None:
    if settings.is_on(name):
        settings.notes.append(f"trials ignore {name}: {settings.text(name)}; to resume, use trial.from_checkpoint")
        settings.set(name, off)


def schedule_rules(
    recipe: Recipe, changed: Collection[str], *, length: float | None, floor: float | None = None
) -> Iterator[str]:
    """`length` is in the warm-up's unit, and `floor` is the LR that the schedule decays to."""
    warmup, lr = as_number(recipe.get(WARMUP)), as_number(recipe.get(LR))
    if WARMUP in changed and (warmup is None or warmup < 0):
        yield "a warm-up is a number, 0 or more"
    if WARMUP in changed and warmup is not None and length is not None and 0 < length <= warmup:
        yield f"a warm-up of {warmup:g} would fill the whole run of {length:g}"
    if LR in changed and lr is not None and floor is not None and lr < floor:
        yield f"an LR of {lr:g} is below the schedule's final LR, {floor:g}"


def shows_flags(settings: Settings) -> bool:
    """A reference has no command, and a launch script may add flags of its own."""
    return any(word.endswith(".py") for word in flags.words_of(settings.argv))


def replicas(settings: Settings, distribute: str) -> int:
    """The devices that share a batch: the stated count, unless the job plainly runs each alone."""
    alone = shows_flags(settings) and settings.has(distribute) and not settings.is_on(distribute)
    return 1 if alone else max(1, int(settings.job.devices))


def undistributed(settings: Settings, distribute: str) -> Iterator[Mismatch]:
    if replicas(settings, distribute) < int(settings.job.devices):
        yield Mismatch(
            "not-distributed",
            f"The trial takes {settings.job.devices:g} devices but {distribute} is off, so they share no gradients "
            f"and the global batch is one device's. Turn {distribute} on.",
        )


def epoch_schedule(settings: Settings, length: float | None, milestones: str, prefix: str = "") -> Schedule:
    """The scheduler of mindcv and mindocr. Its decay counts from the end of the warm-up."""
    name = settings.text(f"{prefix}scheduler").removeprefix("warmup_").removesuffix("_decay")
    warmup, decay, rate, floor = (
        settings.number(prefix + key) for key in ("warmup_epochs", "decay_epochs", "decay_rate", "min_lr")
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
        return steps_down(tuple(warmup + at for at in settings.numbers(prefix + milestones)), length, "epochs", rate)
    return Schedule(name, factor=rate if name == "exponential" else None)


def read_half_switches(settings: Settings) -> str:
    return next(filter(settings.is_on, ("fp16", "bf16")), "fp32")


def write_half_switches(settings: Settings, level: Value) -> None:
    for switch in ("fp16", "bf16"):
        settings.set(switch, level == switch)


def both_halves(settings: Settings) -> Iterator[Mismatch]:
    if settings.is_on("fp16") and settings.is_on("bf16"):
        yield Mismatch("refused", "fp16 and bf16 are both on, which the trainer refuses. Keep one.")


def fp16_scale_rules(recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    if recipe.get(AMP_LEVEL) != "fp16" and any(knob.startswith(LOSS_SCALE) for knob in changed):
        yield "only fp16 uses a loss scale here"
