"""The PyTorch hooks. They sit on classes and functions, never on a model, which so pickles and copies as it would."""

from __future__ import annotations

import torch

from autotune_kit._watch.run import Run
from autotune_kit._watch.torch.backward import Backward
from autotune_kit._watch.torch.forward import Forward
from autotune_kit._watch.torch.probe import Prober
from autotune_kit._watch.torch.reporter import Reporter
from autotune_kit._watch.torch.setups import Setups
from autotune_kit._watch.torch.updates import Updates


def install(run: Run) -> None:
    _shift_seeds(run)
    setups = Setups(run)
    forward = Forward(run, setups)
    prober = Prober(run, forward)
    backward = Backward(run, setups, prober)
    Updates(run, backward, prober, Reporter(run, setups, forward, backward))


def _shift_seeds(run: Run) -> None:
    run.shift_seed(torch, "manual_seed")
    run.shift_seed(torch.random, "manual_seed")
    for name in ("manual_seed", "manual_seed_all"):
        run.shift_seed(torch.cuda, name)
        run.on_import("torch_npu.npu", lambda npu, name=name: run.shift_seed(npu, name))  # type: ignore[misc]
