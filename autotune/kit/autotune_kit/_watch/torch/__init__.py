"""Attach for PyTorch: the recipe is applied by `_apply`, and what is here only watches. It changes no number."""

from __future__ import annotations

from functools import partial

import torch

from autotune_kit._apply import apply_knobs
from autotune_kit._watch.run import AttachedProcess
from autotune_kit._watch.torch.reporter import TorchReporter
from autotune_kit._watch.torch.script import Script
from autotune_kit._watch.torch.updates import Updates


def install(run: AttachedProcess) -> None:
    """The watching patches come last, so they see the script's own arguments."""
    run.shift_seed(torch, "manual_seed")
    run.shift_seed(torch.random, "manual_seed")
    for name in ("manual_seed", "manual_seed_all"):
        run.shift_seed(torch.cuda, name)
        run.on_import("torch_npu.npu", partial(run.shift_seed, name=name))
    reporter = TorchReporter(run)
    apply_knobs("torch", run, run.request.knobs)
    Updates(run, Script(run), reporter)
