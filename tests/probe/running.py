import json
import os
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch
from autotune_kit._probe.torch import TorchProbe
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook


def probe_job(job, **options):
    """Runs a job under the probe, as a trial does. Returns the probe's last event and the job's result."""
    probe, scale, steps = TorchProbe(**options), [1.0, False], []
    probe_job.probe = probe

    def updated(optimizer, *_):
        steps.append(optimizer)
        probe.after_update(optimizer, *scale)

    def scaled_step(scaler, optimizer, step=torch.amp.GradScaler.step):
        before, scale[:] = len(steps), (scaler.get_scale(), scaler.is_enabled())
        step(scaler, optimizer)
        if len(steps) == before:
            probe.before_update(optimizer)
            updated(optimizer)

    with ExitStack() as undo:
        undo.callback(probe.close)
        undo.enter_context(register_optimizer_step_pre_hook(lambda optimizer, *_: probe.before_update(optimizer)))
        undo.enter_context(register_optimizer_step_post_hook(updated))
        undo.enter_context(patch.object(torch.amp.GradScaler, "step", scaled_step))
        torch.manual_seed(0)
        result = job()
        probe.finish()
    lines = [json.loads(line) for line in Path(os.environ["AUTOTUNE_EVENTS"]).read_text().splitlines()]
    return [line["probe"] for line in lines if "probe" in line][-1], result
