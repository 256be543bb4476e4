"""What would stop a valid target from starting, or would waste a run."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from autotune import worker
from autotune.commands import start
from autotune.core.layout import TrialFolder
from autotune.core.spec import MASKS
from autotune.engines.devices import this_machine
from autotune.target import Target, render_baseline


def start_problems(target: Target) -> tuple[str, ...]:
    spec, training = render_baseline(target, 0, TrialFolder(Path(tempfile.gettempdir()) / "trial")), target.job.training
    paths = os.pathsep.join(filter(None, (training.variables.get("PYTHONPATH"), os.environ.get("PYTHONPATH"))))
    env = {**os.environ, **target.job.env, "PYTHONPATH": paths}
    return worker.start_problems(spec.launch) or tuple(start.faults(training, env, target.workdir))


def cautions(target: Target) -> Iterator[str]:
    stack, job, training = target.stack, target.job, target.job.training
    if stack:
        args, needs_metric = stack.resolve(job), target.evaluation is None and target.reference.take != "curve"
        if needs_metric and (switch := stack.metric_switch(args)) and not args.is_on(switch):
            yield f"{stack.name} prints no metric unless {switch} is on: turn it on, or add trial.evaluate."
        starts_alone = training.trainer.endswith(".py") and not (training.launcher or training.script)
        if starts_alone and stack.is_distributed(job):
            switch = stack.distribution_switch(args)
            yield f"{switch} is on, but no launcher starts the ranks. Turn it off for one card, or use msrun or mpirun."
    if "resources" not in target.file.trial.model_fields_set:
        for kind in filter(this_machine().resources.get, MASKS):
            yield f"trial.resources is not given, so trials see none of the {kind}s here. Add resources: {{{kind}: 1}}."
    if mask := fixed_cards(target):
        yield f"{mask}, so trials would share cards and run one at a time. Remove it, and ask in trial.resources."
    if (script := job.uncopied_script) and training.output and not target.file.trial.log.files:
        yield f"{script.name} sends the trainer's output to a file. Name it under trial.log.files."


def fixed_cards(target: Target) -> str | None:
    """What gives every trial the same cards, whichever it was granted."""
    job = target.job
    for device, mask in MASKS.items():
        cards = job.training.variables.get(mask)
        if cards in (None, "", "-1") or target.request.device not in (device, "CPU"):
            continue
        if cards != job.env.get(mask) and job.uncopied_script:
            return f"{job.uncopied_script.name} sets {mask}"
        if target.request.device == "CPU":
            return f"The command sets {mask}"
    return None
