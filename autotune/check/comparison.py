"""Set a target's two jobs side by side, and turn what is found into recipes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from autotune import stacks
from autotune.check.pitfalls import Pitfall, pitfalls
from autotune.check.setups import TrainingSetup, gpu, mindspore
from autotune.check.setups.aspects import ASPECTS
from autotune.core.findings import GLOBAL_BATCH, Mismatch
from autotune.core.problem import Cure
from autotune.core.recipe import LR, Recipe, number
from autotune.stacks import Job, Stack
from autotune.stacks.resolved_args import ResolvedArgs
from autotune.target import Target

_NEVER_COMPARED = "data, augmentation, initialisation, clipping and the model (see autotune compare)"
_SETUPS: Mapping[str, Callable[[ResolvedArgs], TrainingSetup]] = {
    "mindcv": mindspore.of_mindcv,
    "mindyolo": mindspore.of_mindyolo,
    "mindocr": mindspore.of_mindocr,
    "mindformers": mindspore.of_mindformers,
    "modelzoo": mindspore.of_modelzoo,
    "megatron": gpu.of_megatron,
    "huggingface": gpu.of_huggingface,
    "timm": gpu.of_timm,
    "caffe": gpu.of_caffe,
    "nvcaffe": partial(gpu.of_caffe, nvidia=True),
}


@dataclass(frozen=True)
class Comparison:
    mismatches: tuple[Mismatch, ...] = ()
    same: tuple[str, ...] = ()  # the labels of aspects
    unknown: tuple[str, ...] = ()  # those that one of the configs does not settle
    notes: tuple[str, ...] = ()


def compare(target: Target) -> tuple[Mismatch, ...]:
    return examine(target).mismatches


def examine(target: Target) -> Comparison:
    """The port's own pitfalls are reported even when there is no reference config."""
    config, job = target.reference_setup.config, target.job
    stack = target.stack or (stacks.recognise_job(job) if job.config else None)
    found = tuple(pitfalls(target, stack))
    if config is None:
        return Comparison(found, notes=("Name the GPU run's config as reference.config to have the two compared.",))
    if stack is None or stack.name not in _SETUPS:
        return Comparison(found, notes=("The configs were not compared: that needs a training repo as trial.stack.",))
    # Read as the wrong repo's, a config would be all defaults, and each of them a false alarm.
    is_alike = job.config is not None and 2 * len(config.data.keys() & job.config.data.keys()) > len(config.data)
    theirs = target.reference_setup.stack or stacks.recognise(config, prefer=stack) or (stack if is_alike else None)
    if theirs is None or theirs.name not in _SETUPS or not config.data:
        unread = f"The configs were not compared: {config.path.name} is no known repo's. See reference.stack."
        return Comparison(found, notes=(unread,))
    devices = target.reference_setup.devices
    reference = Job(config, devices=devices or job.devices, workdir=config.path.parent)
    other = setup_of(theirs, replace(reference, devices=devices or 2 * job.devices))
    compared = _compared(setup_of(theirs, reference), other, setup_of(stack, job), number(target.start.get(LR)))
    notes = [f"reference.devices is not given, so it is taken to be {job.devices:g}, as in a trial."] * (not devices)
    if config.path.suffix != ".sh":
        notes.append(f"Flags that the GPU run was given are not seen, unless you write them into {config.path.name}.")
    return replace(compared, mismatches=compared.mismatches + found, notes=tuple(notes))


def setup_of(stack: Stack, job: Job) -> TrainingSetup:
    return _SETUPS[stack.name](stack.resolve(job))


def _compared(reference: TrainingSetup, other: TrainingSetup, port: TrainingSetup, lr: float | None) -> Comparison:
    """`other` is the reference on another number of devices, if theirs is unknown. It must agree for a match."""
    mismatches: list[Mismatch] = []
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
    return Comparison(tuple(mismatches), tuple(same), (*unknown, _NEVER_COMPARED))


def recipe_of(mismatch: Mismatch, target: Target) -> Recipe | None:
    """The first of its cures that this target can set. A knob that the user has bound is given only numbers."""
    for changes in mismatch.recipes if isinstance(mismatch, Pitfall) else ():
        recipe = target.start | changes
        is_settable = all(
            knob in target.start and (knob not in target.wiring.bindings or number(value) is not None)
            for knob, value in changes.items()
        )
        if is_settable and recipe != target.start and not target.forbids(recipe):
            return Recipe(changes)
    return None


def cures(target: Target) -> tuple[Cure, ...]:
    """What a study tries first if the user's own job fails."""
    causes = {found.evidence.partition(". ")[0].rstrip("."): recipe_of(found, target) for found in compare(target)}
    return tuple(Cure(recipe, cause.replace("The ", "the ")) for cause, recipe in causes.items() if recipe)
