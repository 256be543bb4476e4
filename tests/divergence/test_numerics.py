"""What stands for NaN, what a short or late log can say, and the healthy runs that look like either."""

import math
import random

import pytest

from autotune.core.events import Loss, LossScale, MissingLoss, Overflows, Reward
from tests.divergence.runs import evaluations, falling, goal, judged, listed, losses, merged, stop

NAN = math.nan


def kinds(detector):
    return [finding.kind for finding in detector.findings]


def with_norms(values, norms):
    return [Loss(step, value, grad_norm=norm) for step, (value, norm) in enumerate(zip(values, norms, strict=True), 1)]


@pytest.mark.parametrize("first", [6e-61, 8.7e-19, 0.0])
def test_a_scale_that_is_already_dead_where_the_log_begins(first):
    found = stop([event for i in range(3) for event in (Overflows(i, 1), LossScale(i, first / 2**i))])
    assert found.kind == "scale-collapse"
    assert "fell from" not in found.evidence


def test_a_tiny_scale_that_does_not_overflow_is_kept():
    assert stop(merged(losses(falling), [LossScale(i, 1 / 1024) for i in range(1, 200)])) is None


def test_overflows_that_are_flagged_only_on_printed_steps_are_remarked():
    printed = losses(falling, 27, every=100)
    assert kinds(judged(merged(printed, [Overflows(loss.step, 1) for loss in printed]))) == ["overflows"]
    assert kinds(judged(merged(printed, [Overflows(loss.step, 1) for loss in printed[::9]]))) == []


def test_a_lasting_nan_gradient_norm_is_stopped_unless_the_loss_falls():
    assert stop(with_norms([7.41, 7.44, 7.39] * 4, [NAN] * 12)).kind == "non-finite-gradient"
    learning = judged(with_norms([falling(i / 100) for i in range(12)], [math.inf] * 12))
    assert (learning.stop, kinds(learning)) == (None, ["non-finite-gradient"])


def test_a_scale_that_settles_shows_nan_norms_and_is_no_finding():
    assert kinds(judged(with_norms([7.4] * 9, [NAN] * 6 + [1.0, 1.1, NAN]))) == []
    cuts = [LossScale(i, 2.0 ** (32 - i)) for i in range(1, 21)]
    assert kinds(judged(merged(with_norms([7.4] * 19, [NAN] * 19), cuts))) == []


def test_zero_beside_a_nan_norm_is_a_finding_at_once():
    assert kinds(judged(with_norms([0.0], [NAN]))) == ["zero-loss"]
    found = stop(with_norms([2.0, 0.0, 0.0, 0.0], [1.0, NAN, NAN, NAN]))
    assert (found.kind, found.step) == ("zero-loss", 4)
    assert "gradient norm" in found.evidence


def test_a_loss_that_vanishes_from_the_log_is_nan():
    found = stop([*listed([2, 1.5]), *map(MissingLoss, range(3, 9))])
    assert (found.kind, found.step) == ("non-finite", 5)
    assert "missing" in found.evidence
    assert stop([*listed([2, 1.5]), MissingLoss(3), Loss(4, 1.2), MissingLoss(5), Loss(6, 1.1)]) is None


@pytest.mark.parametrize("report", [MissingLoss, lambda step: Loss(step, NAN)], ids=["missing", "nan"])
def test_an_excerpt_is_no_run_that_began_there(report):
    excerpt = judged(map(report, range(7100, 7104)))
    assert excerpt.began_late
    assert "onset is unknown" in excerpt.stop.evidence
    whole = judged(map(report, range(500, 2001, 500)))
    assert not whole.began_late
    assert "never finite" in whole.stop.evidence


@pytest.mark.parametrize(
    ("events", "words"),
    [
        (evaluations([10, 20, 30]), "No loss"),
        (listed([NAN]), "no usable loss"),
        (listed([0.0] * 4), "no usable loss"),
        ([Loss(1, 2.0)] * 8, "only one"),
        (listed([2, 1]), "only 2"),
    ],
)
def test_too_little_to_judge(events, words):
    assert words in judged(events).too_little


def test_three_losses_or_a_stop_are_enough_to_judge():
    assert judged(listed([3, 2, 1])).too_little is None
    assert judged(listed([NAN] * 6)).too_little is None


CREEPING = [0.0] * 40 + [round(i / 1e5, 4) for i in range(5, 200)]


def test_a_policy_loss_may_start_at_zero_and_grow():
    norms = [random.Random(i).uniform(0.3, 0.8) for i in range(len(CREEPING))]
    rewards = [Reward(step, step / 100) for step in range(1, len(CREEPING) + 1)]
    for events in (merged(rewards, listed(CREEPING)), with_norms(CREEPING, norms), listed(CREEPING[35:])):
        detector = judged(events)
        assert (detector.findings, detector.too_little) == ((), None)
    assert stop(merged(rewards, listed([*CREEPING[:60], NAN, NAN, NAN]))).kind == "non-finite"


def test_a_tiny_loss_after_skipped_steps_is_still_judged():
    assert stop(listed([0, 0, 2.31e-4, 1.52e-4, 1.13e-4, 0, 0, 0, 0])).kind == "zero-loss"


@pytest.mark.parametrize("norm", [0.0, math.sqrt(2)])
def test_zeros_beside_a_norm_that_never_changes_are_no_policy(norm):
    assert stop(with_norms([0.0] * 40, [norm] * 40)).kind == "zero-loss"


def test_nan_from_which_the_reference_came_back_is_no_fault_there():
    def run(start):
        return [Loss(loss.step, NAN) if start <= loss.step < start + 8 else loss for loss in losses(falling)]

    assert stop(run(20), goal(80, 1, run(20))) is None
    assert stop(run(90), goal(80, 1, run(20))).kind == "non-finite"
    assert stop(run(195), goal(80, 1, run(195))).kind == "non-finite"
