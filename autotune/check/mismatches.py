"""Compare the port's config with the reference's, and turn what is found into recipes."""

from dataclasses import dataclass, replace

from autotune import stacks
from autotune.check.pitfalls import Pitfall, pitfalls
from autotune.check.repo_setups import setup_of
from autotune.check.training_setup import ASPECTS, TrainingSetup
from autotune.core.findings import GLOBAL_BATCH
from autotune.core.problem import Cure
from autotune.core.recipe import LR, Recipe, number
from autotune.target import Target

_NEVER_COMPARED = "data, augmentation, initialisation, clipping and the model (see autotune compare)"


@dataclass(frozen=True)
class Examination:
    mismatches: tuple[Pitfall, ...] = ()
    same: tuple[str, ...] = ()  # the labels of the aspects that agree
    unknown: tuple[str, ...] = ()  # the labels of those that one of the configs does not settle
    notes: tuple[str, ...] = ()


def compare(target: Target) -> tuple[Pitfall, ...]:
    return examine(target).mismatches


def examine(target: Target) -> Examination:
    """Compares the two configs. The port's own pitfalls are reported even if the reference has no config."""
    config, job, written = target.reference_config, target.job, target.file.reference
    stack = target.stack or (stacks.recognise_job(job) if job.config else None)
    found = tuple(pitfalls(target, stack))
    if config is None:
        return Examination(found, notes=("Name the GPU run's config as reference.config to have the two compared.",))
    if stack is None or stack.is_kit:
        return Examination(found, notes=("The configs were not compared: that needs a training repo as trial.stack.",))
    # If it were read as the wrong repo's, a config would be all defaults, and each of them a false alarm.
    is_alike = job.config is not None and 2 * len(config.data.keys() & job.config.data.keys()) > len(config.data)
    theirs = stacks.STACKS[written.stack] if written.stack else stacks.recognise(config, prefer=stack)
    if not (theirs or is_alike) or theirs is stacks.KIT or not config.data:
        unread = f"The configs were not compared: {config.path.name} is no known repo's. See reference.stack."
        return Examination(found, notes=(unread,))
    reference, other = (
        setup_of(theirs or stack, stacks.Job(config, devices=written.devices or devices, workdir=config.path.parent))
        for devices in (job.devices, 2 * job.devices)
    )
    compared = _compared(reference, other, setup_of(stack, job), number(target.start.get(LR)))
    assumed = f"reference.devices is not given, so it is taken to be {job.devices:g}, as in a trial."
    notes = [] if written.devices else [assumed]
    if config.path.suffix != ".sh":
        notes.append(f"Flags that the GPU run was given are not seen, unless you write them into {config.path.name}.")
    return replace(compared, mismatches=compared.mismatches + found, notes=tuple(notes))


def _compared(reference: TrainingSetup, other: TrainingSetup, port: TrainingSetup, lr: float | None) -> Examination:
    """If the reference's devices are unknown, `other` is it on another number of them, and must match too."""
    mismatches: list[Pitfall] = []
    same, unknown = [], []
    for aspect in ASPECTS:
        theirs, ours = getattr(reference, aspect.field), getattr(port, aspect.field)
        answer = None if theirs is None or ours is None else aspect.same(theirs, ours, reference, port)
        if answer and aspect.same(getattr(other, aspect.field), ours, other, port):
            same.append(aspect.label)
        elif answer is not False:
            unknown.append(aspect.label)
        else:
            evidence = f"The {aspect.label} is {aspect.show(theirs)} in the reference, but {aspect.show(ours)} here."
            # With another batch, another LR may be right.
            is_lr = aspect.kind == LR and all(found.kind != GLOBAL_BATCH for found in mismatches)
            recipes = ({LR: float(f"{lr * theirs.value / ours.value:.4g}")},) if is_lr and lr and ours.value else ()
            mismatches.append(Pitfall(aspect.kind, evidence, recipes))
    return Examination(tuple(mismatches), tuple(same), (*unknown, _NEVER_COMPARED))


def recipe_of(mismatch: Pitfall, target: Target) -> Recipe | None:
    """The first of its recipes that this target can set. A knob that the user has bound is given only numbers."""
    for changes in mismatch.recipes:
        recipe, bound = target.start | changes, changes.keys() & target.wiring.bindings
        is_settable = changes.keys() <= set(target.start) and all(number(changes[knob]) is not None for knob in bound)
        if is_settable and recipe != target.start and not target.forbids(recipe):
            return Recipe(changes)
    return None


def cures(target: Target) -> tuple[Cure, ...]:
    """What a study tries first if the user's own job fails."""
    causes = {found.evidence.partition(". ")[0].rstrip("."): recipe_of(found, target) for found in compare(target)}
    return tuple(Cure(recipe, cause.replace("The ", "the ")) for cause, recipe in causes.items() if recipe)
