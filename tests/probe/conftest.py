import json
from contextlib import ExitStack

import pytest
import torch
from autotune_kit._probe.torch import TorchProbe
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from autotune.logs.probe import probe_of


@pytest.fixture
def probed(tmp_path, monkeypatch):
    """Runs a job under the probe, as a trial does. Returns the probe's result and the job's."""
    events = tmp_path / "events.jsonl"
    monkeypatch.setenv("AUTOTUNE_EVENTS", str(events))
    torch.set_num_threads(1)

    def run(job, **options):
        probe, scale, steps = TorchProbe(**options), [1.0, False], []
        run.probe = probe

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
            undo.enter_context(monkeypatch.context()).setattr(torch.amp.GradScaler, "step", scaled_step)
            torch.manual_seed(0)
            result = job()
            probe.finish()
        lines = [json.loads(line) for line in events.read_text().splitlines()]
        return probe_of([line["probe"] for line in lines if "probe" in line][-1]), result

    return run
