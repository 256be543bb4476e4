import pytest
import torch

from autotune.core.probe import probe_of
from tests.probe.running import probe_job


@pytest.fixture
def probed(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_EVENTS", str(tmp_path / "events.jsonl"))
    torch.set_num_threads(1)

    def run(job, **options):
        event, result = probe_job(job, **options)
        return probe_of(event), result

    return run
