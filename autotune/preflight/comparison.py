"""Set a target's two jobs side by side."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from autotune import stacks
from autotune.preflight.aspects import ASPECTS
from autotune.stacks.meaning import Meaning
from autotune.values.findings import Mismatch

if TYPE_CHECKING:
    from autotune.target import Target


@dataclass(frozen=True)
class Comparison:
    mismatches: tuple[Mismatch, ...] = ()
    same: tuple[str, ...] = ()  # labels of aspects
    unknown: tuple[str, ...] = ()  # those that one of the configs does not settle
    notes: tuple[str, ...] = ()


def compare(target: Target) -> tuple[Mismatch, ...]:
    return examine(target).mismatches


def examine(target: Target) -> Comparison:
    """The port's own traps are reported even when there is no reference config."""
    setup, job = target.reference_setup, target.job
    stack = target.stack or (stacks.recognise(job.config) if job.config else None)
    traps = tuple(stack.traps(stack.settings(job))) if stack else ()
    if setup.config is None:
        return Comparison(traps, notes=("Name the GPU run's config as reference.config to have the two compared.",))
    reference_stack = setup.stack or stacks.recognise(setup.config, prefer=stack) or stack
    if stack is None or reference_stack is None:
        return Comparison(traps, notes=("The configs were not compared: that needs trial.stack.",))
    reference = stacks.Job(setup.config, devices=setup.devices or job.devices, workdir=setup.config.path.parent)
    found = compare_meanings(
        reference_stack.meaning(reference_stack.settings(reference)), stack.meaning(stack.settings(job))
    )
    assumed = (
        f"reference.devices is not given, so the reference is taken to have used {job.devices:g}, as a trial does."
    )
    return replace(found, mismatches=found.mismatches + traps, notes=() if setup.devices else (assumed,))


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
