import json
import random
import sys
from types import ModuleType

import numpy as np
import pytest
import torch
from autotune_kit._watch import torch as hooks
from autotune_kit._watch.request import parse_request
from autotune_kit._watch.run import AttachedProcess

from autotune.core.attach import Observed
from autotune.export.hook import hook_source


@pytest.fixture(scope="session", autouse=True)
def _compiler_loaded_unpatched():
    """Dynamo keeps the functions that it first sees, and those of one test's patches would break a later test."""
    torch.compile(lambda x: torch.nn.functional.linear(x @ x, x), backend="aot_eager")(torch.ones(2, 2))
    torch.compiler.reset()


@pytest.fixture
def attached(trial):
    """Calls a script as an attached process would run it, and returns its result. `trial` has the latest events."""

    def call(script, probe=False, **knobs):
        torch._dynamo.utils.counters.clear()  # as in a process that has compiled nothing yet
        trial.set(probe=probe)
        trial.path.write_text("")
        run = AttachedProcess(parse_request(json.dumps({"knobs": knobs})))
        run.shift_seed(random, "seed")
        run.shift_seed(np.random, "seed")
        try:
            hooks.install(run)
            return script()
        finally:
            run.remove_hooks()

    torch.set_num_threads(1)
    return call


@pytest.fixture
def hooked(monkeypatch):
    """Calls a script after importing the hook file of these knobs."""

    def call(script, **knobs):
        fix = ModuleType("fix")
        monkeypatch.setitem(sys.modules, "fix", fix)
        exec(hook_source(knobs, Observed("torch", {})), vars(fix))
        with fix.PATCHER.undo:
            return script()

    return call
