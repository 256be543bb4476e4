"""Set a target's two jobs side by side."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from autotune import stacks
from autotune.preflight.aspects import ASPECTS
from autotune.stacks.meaning import Meaning
from autotune.values.findings import Mismatch

if TYPE_CHECKING:
    from autotune.configs import Config
    from autotune.target import Target


@dataclass(frozen=True)
class Comparison:
    mismatches: tuple[Mismatch, ...] = ()
    same: tuple[str, ...] = ()  # labels of aspects
    unknown: tuple[str, ...] = ()  # those that one of the configs does not settle
    notes: tuple[str, ...] = ()


def compare(target: Target) -> tuple[Mismatch, ...]:
    return examine(target).mismatches


def cautions(target: Target) -> tuple[str, ...]:
    """What would waste a run, though the configs may agree."""
    stack, job = target.stack, target.job
    needs_metric = target.evaluation is None and target.reference.take != "curve"
    if stack and stack.metric_switch and needs_metric and not stack.settings(job).is_on(stack.metric_switch):
        return (
            f"{stack.name} prints no metric unless {stack.metric_switch} is on: turn it on, or add trial.evaluate.",
        )
    return ()


def examine(target: Target) -> Comparison:
    """The port's own traps are reported even when there is no reference config."""
    setup, job = target.reference_setup, target.job
    stack = target.stack or (stacks.recognise(job.config) if job.config else None)
    traps = tuple(stack.traps(stack.settings(job))) if stack else ()
    if setup.config is None:
        return Comparison(traps, notes=("Name the GPU run's config as reference.config to have the two compared.",))
    if stack is None or stack.in_trainer:
        return Comparison(notes=("The configs were not compared: that needs a training repo as trial.stack.",))
    theirs = (
        setup.stack or stacks.recognise(setup.config, prefer=stack) or (stack if _alike(setup.config, job) else None)
    )
    if theirs is None or not setup.config.data:
        unread = f"The configs were not compared: {setup.config.path.name} is no known repo's. See reference.stack."
        return Comparison(traps, notes=(unread,))
    reference = stacks.Job(setup.config, devices=setup.devices or job.devices, workdir=setup.config.path.parent)
    found = compare_meanings(theirs.meaning(theirs.settings(reference)), stack.meaning(stack.settings(job)))
    assumed = f"reference.devices is not given, so it is taken to be {job.devices:g}, as in a trial."
    return replace(found, mismatches=found.mismatches + traps, notes=() if setup.devices else (assumed,))


def _alike(config: Config, job: stacks.Job) -> bool:
    """Read as the wrong repo's, a config would be all defaults, and each of them a false alarm."""
    return job.config is not None and 2 * len(config.data.keys() & job.config.data.keys()) > len(config.data)


def compare_meanings(reference: Meaning, port: Meaning) -> Comparison:
    mismatches, same, unknown = [], [], []
    for aspect in ASPECTS:
        theirs, ours = getattr(reference, aspect.field), getattr(port, aspect.field)
        answer = None if theirs is None or ours is None else aspect.same(theirs, ours, reference, port)
        if answer is None:
            unknown.append(aspect.label)
        elif answer:
            same.append(aspect.label)
        else:
            evidence = f"The {aspect.label} is {aspect.show(theirs)} in the reference, but {aspect.show(ours)} here."
            mismatches.append(Mismatch(aspect.kind, evidence))
    return Comparison(tuple(mismatches), tuple(same), tuple(unknown))
