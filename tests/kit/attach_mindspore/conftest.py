import json

import mindspore as ms
import pytest
from autotune_kit._watch import mindspore as hooks
from autotune_kit._watch.request import parse_request
from autotune_kit._watch.run import Run
from autotune_kit.mindspore._precision import called_pins


@pytest.fixture
def attached(trial):
    """Calls a script as an attached process would run it, and returns its result. `trial` has the latest events."""

    def call(script, probe=False, may_detach=False, **knobs):
        trial.set(probe=probe)
        trial.path.write_text("")
        called_pins.clear()
        run = Run(parse_request(json.dumps({"knobs": knobs})))
        hooks.install(run)
        try:
            return script()
        finally:
            run.remove_hooks()
            assert may_detach or not trial.values("detached")

    ms.runtime.launch_blocking()
    yield call
    ms.set_context(mode=ms.PYNATIVE_MODE)
