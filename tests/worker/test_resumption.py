"""Trainers that are not quite where they left off when they resume."""

import os
from dataclasses import replace

import pytest

from autotune.core.curve import Curve
from autotune.core.spec import Resumption
from autotune.core.trial import Ending
from tests.worker.support import run, spec_for


def resumed(folder, code, saved, **fields):
    """After an attempt that got to step 10, and wrote these files in this order."""
    spec, attempt = spec_for(folder, code, number=1), folder / "run/trials/0"
    (attempt / "out").mkdir(parents=True)
    for second, name in enumerate(saved, 1):
        (attempt / "out" / name).touch()
        os.utime(attempt / "out" / name, (second, second))
    curve = Curve(loss=tuple((step, 2 / step**0.5) for step in range(1, 11)))
    resume = Resumption("{out}/*.ckpt", (*spec.argv, "{checkpoint}"), {}, {}, ((attempt, curve),), **fields)
    return run(replace(spec, resume=resume))


@pytest.mark.parametrize(
    ("saved", "checkpoint"),
    [(["5.ckpt", "optimizer", "10.ckpt"], "10.ckpt"), (["5.ckpt", "optimizer"], None)],
    ids=["whole", "cut off between the two"],
)
def test_weights_are_not_resumed_with_a_later_optimizer(tmp_path, saved, checkpoint):
    outcome = resumed(tmp_path, "train(first=11 if sys.argv[1:] else 1)", saved, shared_state="{out}/optimizer")
    assert (outcome.ending, outcome.checkpoint or None) == (Ending.FINISHED, checkpoint)


def test_a_resumed_trainer_that_would_go_on_past_the_end_is_scored_there(tmp_path):
    code = "train(first=11); print('ETA 0'); train(30, accuracy=0.99, first=21); time.sleep(300)"
    outcome = resumed(tmp_path, code, ["10.ckpt"], last_line="ETA 0")
    assert (outcome.ending, outcome.metric) == (Ending.FINISHED, 0.9)
    assert [step for step, _ in outcome.curve.loss] == list(range(1, 21))
