"""Whether the command starts the job that the target describes."""

from __future__ import annotations

from collections.abc import Iterator

from autotune import stacks
from autotune.core.findings import Mismatch
from autotune.core.spec import MASKS
from autotune.stacks.launchers import TrainingCommand
from autotune.stacks.stack import CARD_COUNT
from autotune.target import Target


def card_mismatches(target: Target) -> Iterator[Mismatch]:
    """Ranks may share a CPU, but each needs a card of its own."""
    training, request = stacks.training_command(target.job), target.request
    where = training.script.name if training.script else "The command"
    cards = request.devices / request.nodes
    if request.device != "CPU" and training.ranks and training.ranks != cards:
        fix = f"Write resources: {{{request.device}: {training.ranks}}}, or change the launcher's count."
        yield Mismatch(
            CARD_COUNT, f"{where} starts {training.ranks} ranks on each node, but a trial has {cards:g}. {fix}"
        )
    if training.nodes not in (1, request.nodes):
        fix = f"Write nodes: {training.nodes}, or change the launcher's count."
        yield Mismatch(CARD_COUNT, f"{where} waits for {training.nodes} nodes, but a trial has {request.nodes}. {fix}")


def cautions(target: Target) -> tuple[str, ...]:
    """What would waste a run, though the configs may agree."""
    training = stacks.training_command(target.job)
    return (*_of_stack(target, training), *_of_script(target, training))


def _of_stack(target: Target, training: TrainingCommand) -> Iterator[str]:
    stack, job = target.stack, target.job
    if stack is None:
        return
    args = stack.resolve(job)
    needs_metric = target.evaluation is None and target.reference.take != "curve"
    if needs_metric and (switch := stack.switch_name(stack.metric_switch, job)) and not args.is_on(switch):
        yield f"{stack.name} prints no metric unless {switch} is on: turn it on, or add trial.evaluate."
    starts_alone = training.launcher is None and training.trainer.endswith(".py") and training.script is None
    if starts_alone and stack.is_distributed(job):
        switch = stack.switch_name(stack.distribution_switch, job)
        yield f"{switch} is on, but no launcher starts the ranks. Turn it off for one card, or use msrun or mpirun."
    yield from stack.cautions(args)


def _of_script(target: Target, training: TrainingCommand) -> Iterator[str]:
    """A trial's copy of a script is put right, but only a script that is the config is copied."""
    if training.script is None or (target.config and target.config.path == training.script):
        return
    name, mask = training.script.name, MASKS.get(target.request.device)
    if mask and training.variables.get(mask) != target.job.env.get(mask):
        yield f"{name} sets {mask}, so trials side by side would share cards. Remove that, or run with --parallel 1."
    if training.in_shell and training.in_shell.output and not target.file.trial.log.files:
        yield f"{name} sends the trainer's output to a file. Name it under trial.log.files."
