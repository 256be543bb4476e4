"""Curves that look like a failure, and are none."""

import math
import random

import pytest

import autotune
from tests.diagnosis.commands import saved, words


def log_of(folder, line, steps=range(1, 301)):
    return saved(folder / "a.log", "".join(f"{line(step)}\n" for step in steps))


def falling(step):
    return (0.1 + 2 * math.exp(-step / 60)) * random.Random(step).uniform(0.97, 1.03)


def rising(step):
    return falling(min(step, 100)) + max(0, step - 100) / 50 * random.Random(step).uniform(0.97, 1.03)


@pytest.mark.parametrize(
    ("name", "is_stopped"), [("loss", True), ("g_loss", False), ("loss_G", False), ("policy_loss", False)]
)
def test_a_loss_that_chases_a_moving_target_may_rise(tmp_path, name, is_stopped):
    diagnosis = autotune.diagnose(log_of(tmp_path, lambda step: f"step {step}/300 {name} {rising(step):.4f}"))
    assert (len(diagnosis.loss), diagnosis.stop_at is not None) == (300, is_stopped)


@pytest.mark.parametrize(
    ("beside", "is_stopped"),
    [("", True), (" val_loss {loss:.4f}", False), (" val_mIoU {rise:.2f}", False)],
    ids=["alone", "the validation loss improves", "it is not the main one"],
)
def test_a_metric_may_stand_still_while_a_better_one_moves(tmp_path, beside, is_stopped):
    def line(epoch):
        scores = beside.format(loss=2 / epoch, rise=10 + epoch)
        return f"epoch {epoch}/40 train_loss {falling(epoch * 5):.4f} val_recall 10.00{scores}"

    assert (autotune.diagnose(log_of(tmp_path, line, range(1, 41))).stop_at is not None) == is_stopped


@pytest.mark.parametrize(("recovers", "said"), [(True, "but this run recovered"), (False, "stop it at step")])
def test_later_lines_change_the_headline_and_never_the_stop(tmp_path, recovers, said):
    def line(step):
        is_broken = step >= 20 and (step < 60 or not recovers)
        return f"step {step}/300 loss {math.nan if is_broken else falling(step):.4f}"

    so_far = autotune.diagnose(log_of(tmp_path, line, range(1, 50))).stop_at
    whole = log_of(tmp_path, line)
    assert 20 <= so_far == autotune.diagnose(whole).stop_at < 49
    assert said in words(whole)[1]


@pytest.mark.parametrize(
    ("scores", "kinds"),
    [((0, 3, 40, 1, 6, 2), ["frozen-metric"]), ((0, 3, 40, 52, 61, 58), []), ((0, 3, 40, 1), [])],
)
def test_a_score_near_zero_is_remarked_on_unless_it_keeps_its_gains(tmp_path, scores, kinds):
    def line(epoch):
        return f"epoch {epoch} loss {falling(30 * epoch):.4f} val_iou {scores[epoch] / 10_000:.4f}"

    diagnosis = autotune.diagnose(log_of(tmp_path, line, range(len(scores))))
    assert ([finding.kind for finding in diagnosis.findings], diagnosis.stop_at) == (kinds, None)
