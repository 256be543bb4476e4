"""Set a target's two jobs side by side."""

from __future__ import annotations

from dataclasses import dataclass, replace

from autotune import stacks
from autotune.check.checks import CHECKS
from autotune.check.launch import card_mismatches
from autotune.configs import Config
from autotune.core.findings import Mismatch
from autotune.stacks.training_setup import TrainingSetup
from autotune.target import Target


@dataclass(frozen=True)
class Comparison:
    mismatches: tuple[Mismatch, ...] = ()
    same: tuple[str, ...] = ()  # labels of checks
    unknown: tuple[str, ...] = ()  # those that one of the configs does not settle
    notes: tuple[str, ...] = ()


def compare(target: Target) -> tuple[Mismatch, ...]:
    return examine(target).mismatches


def examine(target: Target) -> Comparison:
    """The port's own pitfalls are reported even when there is no reference config."""
    setup, job = target.reference_setup, target.job
    stack = target.stack or (stacks.recognise_job(job) if job.config else None)
    pitfalls = (*(stack.findings(job) if stack else ()), *card_mismatches(target))
    if setup.config is None:
        return Comparison(pitfalls, notes=("Name the GPU run's config as reference.config to have the two compared.",))
    if stack is None or stack.in_trainer:
        return Comparison(
            pitfalls, notes=("The configs were not compared: that needs a training repo as trial.stack.",)
        )
    theirs = (
        setup.stack or stacks.recognise(setup.config, prefer=stack) or (stack if _alike(setup.config, job) else None)
    )
    if theirs is None or not setup.config.data:
        unread = f"The configs were not compared: {setup.config.path.name} is no known repo's. See reference.stack."
        return Comparison(pitfalls, notes=(unread,))
    reference = stacks.Job(setup.config, devices=setup.devices or job.devices, workdir=setup.config.path.parent)
    found = compare_setups(theirs.setup(theirs.resolve(reference)), stack.setup(stack.resolve(job)))
    assumed = f"reference.devices is not given, so it is taken to be {job.devices:g}, as in a trial."
    return replace(found, mismatches=found.mismatches + pitfalls, notes=() if setup.devices else (assumed,))


def _alike(config: Config, job: stacks.Job) -> bool:
    """Read as the wrong repo's, a config would be all defaults, and each of them a false alarm."""
    return job.config is not None and 2 * len(config.data.keys() & job.config.data.keys()) > len(config.data)


def compare_setups(reference: TrainingSetup, port: TrainingSetup) -> Comparison:
    mismatches, same, unknown = [], [], []
    for check in CHECKS:
        theirs, ours = getattr(reference, check.field), getattr(port, check.field)
        answer = None if theirs is None or ours is None else check.same(theirs, ours, reference, port)
        if answer is None:
            unknown.append(check.label)
        elif answer:
            same.append(check.label)
        else:
            evidence = f"The {check.label} is {check.show(theirs)} in the reference, but {check.show(ours)} here."
            mismatches.append(Mismatch(check.kind, evidence))
    return Comparison(tuple(mismatches), tuple(same), tuple(unknown))
