"""Watches a MindSpore script, whose hooks do not fire in a compiled graph.

So counters are made part of the script's own cells and functions before they are compiled, and the host reads them
between calls. Nothing is changed until the script asks for gradients or makes an optimizer.
"""

from __future__ import annotations

import sys

import mindspore as ms

from autotune_kit._apply import apply_knobs
from autotune_kit._watch.mindspore.reporter import StepReporter
from autotune_kit._watch.run import AttachedProcess


def install(run: AttachedProcess) -> None:
    for module in (ms, ms.common, sys.modules[ms.set_seed.__module__], ms.dataset.config):
        run.shift_seed(module, "set_seed")
    run.shift_seed(ms, "manual_seed")
    apply_knobs("mindspore", run, run.request.knobs)
    StepReporter(run)  # Its patches lie outside those of the knobs, and so see what the script itself passes.
