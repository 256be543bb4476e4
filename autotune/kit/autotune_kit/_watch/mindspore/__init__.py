"""Attach for MindSpore, whose hooks do not fire in a compiled graph.

So the recipe and the counters are made part of the script's own cells and functions before they are compiled, and the
host reads the counters between calls. Nothing is changed until the script asks for gradients or makes an optimizer.
"""

from __future__ import annotations

import sys

import mindspore as ms

from autotune_kit._watch.mindspore.gradients import Gradients
from autotune_kit._watch.mindspore.levels import Levels
from autotune_kit._watch.mindspore.optimizers import Optimizers
from autotune_kit._watch.mindspore.reporter import Reporter
from autotune_kit._watch.mindspore.steps import Steps
from autotune_kit._watch.run import Run


def install(run: Run) -> None:
    for module in (ms, ms.common, sys.modules[ms.set_seed.__module__], ms.dataset.config):
        run.shift_seed(module, "set_seed")
    if hasattr(ms, "manual_seed"):
        run.shift_seed(ms, "manual_seed")
    steps, levels = Steps(run), Levels(run)
    gradients = Gradients(run, steps, levels)
    steps.reporter = Reporter(run, steps, levels, gradients, Optimizers(run, steps, gradients))
