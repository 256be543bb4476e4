import math
from dataclasses import replace

import pytest

from autotune.core.curve import Curve
from autotune.diagnosis.comparison import compare
from autotune.diagnosis.context import Context, RawLoss
from autotune.divergence import loss_error
from autotune.scoring import reference_of, score
from tests.divergence.runs import curve_of, evaluations, falling, goal, listed, losses


def test_score_takes_the_last_or_the_best():
    curve = curve_of(evaluations([60, 80, math.nan, 70]))
    assert score(curve, goal(80, 1)) == 70
    assert score(curve, goal(80, 1, take="best")) == 80
    assert score(curve, goal(80, 1, take="best", mode="min")) == 60
    assert score(curve_of(evaluations([80, math.nan])), goal(80, 1)) is None
    assert score(Curve(), goal(80, 1)) is None


def test_score_of_a_curve_is_its_mean_error():
    reference = goal(0, 0.01, losses(falling), mode="min", take="curve")
    assert score(curve_of(losses(lambda at: 1.02 * falling(at))), reference) == pytest.approx(0.02)
    assert score(curve_of(listed([2.2, math.nan, math.nan])), reference) is None


def test_a_run_that_ends_early_has_no_curve_score():
    reference = goal(0, 0.01, losses(falling), mode="min", take="curve")
    assert score(replace(curve_of(losses(falling)[:20]), steps=200), reference) is None


@pytest.mark.parametrize(("ours", "theirs"), [(10, 10), (1, 20), (20, 1), (7, 11)])
def test_curves_part_where_they_part_at_any_logging_intervals(ours, theirs):
    def logged(every, shape):
        return curve_of(listed([shape(step / 1000) for step in range(every, 1001, every)], every))

    reference = logged(theirs, falling)
    same = loss_error(logged(ours, falling), reference)
    assert same.mean < 0.001
    assert same.parts_at is None
    apart = loss_error(logged(ours, lambda at: falling(at) * (1.2 if at > 0.6 else 1)), reference)
    assert apart.first < 0.001
    assert apart.mean == pytest.approx(0.08, abs=0.005)
    assert 595 <= apart.parts_at <= 620


def test_a_log_that_counts_from_0_matches_one_that_counts_from_1():
    from_0, from_1 = (Curve(tuple(enumerate([4.0, 2.0, 3.0, 1.0, 2.0], first))) for first in (0, 1))
    assert loss_error(from_0, from_1).mean == loss_error(from_1, from_0).mean == 0


def test_noise_is_no_parting():
    for seed in range(1, 20):
        assert loss_error(curve_of(losses(falling, seed=seed)), curve_of(losses(falling))).parts_at is None


@pytest.mark.parametrize(("offset", "score", "gap"), [(0.11, 80, None), (0.11, 60, 0.11), (0.2, 80, 0.2)])
def test_a_gap_near_the_noise_is_a_mismatch_only_if_the_score_differs_too(offset, score, gap):
    theirs = Curve(tuple((step, 1.0) for step in range(1, 41)), ((40, 80),))
    ours = Curve(tuple((step, 1 + offset + 0.05 * (-1) ** step) for step in range(1, 41)), ((40, score),))
    assert compare(ours, RawLoss(), Context(reference_of([theirs], "top1"))).loss_gap == pytest.approx(gap)


def test_an_offset_that_is_smaller_than_the_noise_parts_from_the_start():
    reference = curve_of(losses(falling, 600, noise=0.05))
    for seed in range(1, 6):
        ours = curve_of(losses(lambda at: 1.06 * falling(at), 600, noise=0.05, seed=seed))
        assert loss_error(ours, reference).parts_at <= 10


def test_a_skipped_step_is_left_out_but_zeros_to_the_end_are_not():
    reference = curve_of(listed([4, 3, 2, 1]))
    assert loss_error(curve_of(listed([4, 0, 2, 1])), reference).mean == 0
    assert loss_error(curve_of(listed([4, 3, 0, 0])), reference).mean == 0.5


def test_curves_with_nothing_in_common():
    assert loss_error(Curve(((1, 2.0),)), Curve()) is None
    assert loss_error(Curve(((1, 2.0), (2, 1.0))), Curve(((5, 2.0), (6, 1.0)))) is None


def test_a_reference_from_logs_alone():
    reference = reference_of([curve_of(evaluations([9, 5, 2]))], "x")
    assert (reference.mode, reference.value) == ("min", 2)
    assert reference.tolerance > 0
    assert reference_of([curve_of(listed([2, 1]))], None).metric == ""
