"""Trainers that are not quite where they left off when they resume."""

import os
from dataclasses import replace

import pytest

from autotune.core.curve import Curve
from autotune.core.layout import TrialFolder
from autotune.core.recipe import Recipe
from autotune.core.spec import Request, Resumption
from autotune.core.trial import Ending
from autotune.worker.folder import prepare
from autotune.worker.resumption import continued, read_again
from tests.worker.support import run, spec_for


def resumed(folder, code, saved, **fields):
    """After an attempt that got to step 10, and wrote these files in this order."""
    spec, attempt = spec_for(folder, code, number=1), folder / "run/trials/0"
    (attempt / "out").mkdir(parents=True)
    for second, name in enumerate(saved, 1):
        (attempt / "out" / name).touch()
        os.utime(attempt / "out" / name, (second, second))
    curve = Curve(loss=tuple((step, 2 / step**0.5) for step in range(1, 11)))
    resume = Resumption("{out}/*.ckpt", (*spec.launch.argv, "{checkpoint}"), {}, {}, ((attempt, curve),), **fields)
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


@pytest.mark.parametrize("left", [(), ("out",), ("out", "out/args.yaml")], ids=["nothing", "a folder", "no checkpoint"])
@pytest.mark.parametrize("ranks", [(0, 1), (1, 0)])
def test_nodes_that_share_a_folder_go_on_from_one_attempt_whatever_a_later_one_left(tmp_path, left, ranks):
    spec = spec_for(tmp_path, number=2, request=Request({"CPU": 1}, nodes=2))
    saved, later = (TrialFolder(spec.launch.folder.with_name(number)) for number in "01")
    for path in (saved.out / "10.ckpt", *(later.path / name for name in left)):
        path.mkdir(parents=True)
    saved.log.touch()
    curve = Curve(loss=((10, 0.5),))
    resume = Resumption("{out}/*.ckpt", spec.launch.argv, {}, {}, ((later.path, Curve()), (saved.path, curve)))
    for folder in (TrialFolder(spec.launch.folder, rank) for rank in ranks):
        prepare(spec.launch, folder)
        found = continued(replace(spec, resume=resume), folder, {})
        assert (found.checkpoint, found.curve) == ("10.ckpt", curve)


def test_old_logs_give_the_loss_of_the_process_and_each_score_at_its_own_step(tmp_path):
    spec = spec_for(tmp_path, attach=Recipe({}))
    folder = TrialFolder(tmp_path)
    folder.events.write_text("".join(f'{{"step": {step}, "loss": {1 / step}}}\n' for step in range(1, 21)))
    folder.log.write_text("step 10 loss 9\naccuracy 0.5\nstep 20 loss 8\naccuracy 0.7\nstep 21 loss 7\naccuracy 0.")
    curve = read_again(spec, folder)
    assert curve.loss == tuple((step, 1 / step) for step in range(1, 21))
    assert curve.metric == ((10, 0.5), (20, 0.7))
