import json
import math

import pytest

from autotune.core.events import Metric, Overflows, UpdateError
from autotune.divergence import loss_error
from tests.divergence.runs import curve_of, evaluations, falling, goal, judged, losses, merged, stop
from tests.worker.support import run, spec_for

LEARNING = [30, 48, 58, 64, 68, 71, 74, 76, 78, 79, 79.7, 80]
STEP_SCHEDULE = [25, 45, 52, 54, 54.5, 54.2, 54.6, 54.4, 76, 77, 80, 80]
LOGGED = goal(80, 0.5, evaluations(LEARNING))


@pytest.mark.parametrize("steps", [None, 1_501_200])
def test_a_frozen_metric_is_called_by_the_fifth_evaluation(steps):
    found = stop(evaluations([0.072] * 24, every=5004), steps=steps)
    assert (found.kind, found.step) == ("frozen-metric", 5 * 5004)


@pytest.mark.parametrize(
    "values",
    [
        [0.5, 0.8, 0.93] + [0.93] * 9,
        [0.98] * 12,
        [0.0] * 6 + [0.1, 0.4, 0.6, 0.7, 0.8, 0.8],
        [60, 70, 5, 72, 74, 75, 76, 77, 78, 78, 78, 78],
        [0.002, 0.0, 0.0, 0.0, 0.05, 0.2, 0.3, 0.4, 0.4, 0.5, 0.5, 0.5],
        [math.nan, math.nan, 0.3, 0.5, math.nan, 0.6, 0.7, 0.7, 0.7, 0.7, 0.7, 0.8],
    ],
    ids=["converged", "perfect from the start", "late start", "one bad evaluation", "early luck", "undefined"],
)
def test_a_healthy_metric_is_kept(values):
    assert stop(evaluations(values)) is None


def test_a_metric_that_is_still_in_the_warm_up_is_not_frozen():
    assert stop(evaluations([68.4] * 8 + [75, 80], every=10), steps=10_000) is None


def test_a_metric_at_chance_while_the_loss_falls():
    events = merged(losses(falling, 120, every=10), evaluations([10.1, 9.8, 10.3, 9.9, 10.0, 10.2] * 2))
    found = stop(events, steps=1200)
    assert (found.kind, found.step) == ("frozen-metric", 500)
    assert "at chance" in found.evidence


def test_a_collapsed_or_lost_metric():
    assert stop(evaluations([0.71, 0.75, 0.0, 0.0])).kind == "metric-collapse"
    assert stop(evaluations([0.71, 0.75, math.nan, math.nan])).kind == "non-finite"
    assert stop(evaluations([0.5, 0.2, 0.1, 0.6, 0.9, 1.2], name="eval_loss")) is None


def test_a_run_far_behind_is_stopped_early_unless_that_is_turned_off():
    events = evaluations([8, 11, 14, 17, 19, 21, 22, 23, 24, 24, 25, 25])
    found = stop(events, LOGGED, steps=1200)
    assert found.kind == "behind-reference"
    assert found.step <= 300
    detector = judged(events, LOGGED, steps=1200, stop_if_behind=False)
    assert detector.stop is None
    assert detector.findings == (found,)


def test_a_run_that_led_at_first_may_trail_until_its_rate_decays():
    def scores(gaps):
        return evaluations([100 - gap / 10 for gap in gaps])

    reference = goal(100, 0.1, scores([225, 145, 40, 9, 3, 2, 1, 0.4, 0.4, 0.3, 0.1, 0]))
    high_rate = [72, 64, 58, 28, 25, 10, 7, 5, 2, 1.3, 0.8, 0.6]
    assert stop(scores(high_rate), reference, steps=1200) is None
    assert stop(scores([225, 145, *high_rate[2:]]), reference, steps=1200).kind == "behind-reference"


def test_one_evaluation_in_a_longer_warm_up_is_forgiven():
    reference = goal(86, 6, evaluations([69, 75, 78, 79, 80, 81, 83, 84, 84, 85, 86, 86]))
    assert stop(evaluations([20, 52, 62, 73, 75, 79, 80, 82, 83, 83, 84, 84]), reference, steps=1200) is None
    assert stop(evaluations([20, 22, 23]), reference, steps=1200).step == 300


def test_a_reference_that_is_done_early_leaves_time_to_catch_up():
    reference = goal(96, 2, evaluations([93, 95, 95, 95, 95, 96, 96, 96, 96, 96, 96, 96]))
    assert stop(evaluations([58, 78, 88, 92, 94, 95, 95, 96, 96, 96, 96, 96]), reference, steps=1200) is None
    assert stop(evaluations([58, 62, 64]), reference, steps=1200).step == 200


def test_evaluations_out_of_order_are_no_error():
    scores = evaluations([20, 30, 40, 50, 60])
    assert stop([*scores, Metric(300, "top1", 41)], goal(80, 0.5), steps=1200) is None


def test_lower_may_be_better():
    reference = goal(20, 0.5, evaluations([100 - value for value in LEARNING]), mode="min")
    assert stop(evaluations([92, 89, 86, 83]), reference, steps=1200).kind == "behind-reference"
    assert stop(evaluations([101 - value for value in LEARNING]), reference, steps=1200) is None


def test_a_run_of_another_length_that_keeps_pace_is_kept():
    assert stop(evaluations(LEARNING, every=800), LOGGED, steps=9600) is None
    assert stop(evaluations(LEARNING, every=10), LOGGED, steps=120) is None


@pytest.mark.parametrize("logs", [[], [evaluations(STEP_SCHEDULE)]], ids=["value only", "with a log"])
def test_a_plateau_before_a_drop_in_the_rate_is_kept(logs):
    assert stop(evaluations([value - 0.3 for value in STEP_SCHEDULE]), goal(80, 0.5, *logs), steps=1200) is None


def test_a_run_that_gains_too_slowly_is_stopped_without_a_log():
    found = stop(evaluations([20 + i / 2 for i in range(12)]), goal(80, 0.5), steps=1200)
    assert (found.kind, found.step) == ("behind-reference", 300)


def test_a_log_that_is_better_than_the_goal_sets_no_pace():
    assert (
        stop(evaluations([value - 20 for value in LEARNING]), goal(60, 0.5, evaluations(LEARNING)), steps=1200) is None
    )


def test_a_best_that_is_already_reached_is_not_thrown_away():
    events = evaluations([60, 80, 10, 10, 10, 10])
    assert stop(events, goal(80, 0.5, take="best"), steps=1200) is None
    assert stop(events, goal(80, 0.5), steps=1200).kind == "metric-collapse"


def test_a_metric_that_keeps_up_outranks_the_loss():
    reference = goal(80, 0.5, merged(losses(falling, 120, every=10), evaluations(LEARNING)))
    slow = losses(lambda at: falling(at / 30), 120, every=10)
    assert stop(slow, reference, steps=1200).kind == "behind-reference"
    assert stop(merged(slow, evaluations(LEARNING)), reference, steps=1200) is None


def test_a_loss_summed_over_ranks_is_not_behind():
    reference = goal(80, 0.5, losses(falling))
    assert stop(losses(lambda at: 8 * falling(at), seed=1), reference, steps=200) is None


def test_a_curve_that_can_no_longer_match_is_stopped():
    reference = goal(0, 0.01, losses(falling), mode="min", take="curve")
    found = stop(losses(lambda at: 1.1 * falling(at)), reference, steps=200)
    assert found.kind == "behind-reference"
    assert found.step < 40
    assert stop(losses(lambda at: falling(at) * (1.04 if at < 0.2 else 1)), reference, steps=200) is None


def test_a_long_curve_matches_itself_while_it_is_still_held_in_finer_detail():
    run = losses(falling, 9000, noise=0.2)
    reference = goal(0, 0.01, run, mode="min", take="curve")
    assert loss_error(curve_of(run[:1500]), curve_of(run)).mean == pytest.approx(0, abs=1e-9)
    assert stop(run, reference, steps=9000) is None


@pytest.mark.parametrize(
    ("shown", "cause"),
    [
        (lambda step: Overflows(step, 30), "overflowed"),
        (lambda step: UpdateError(step, gradient_error=0.8), "80% off that of fp32"),
        (lambda step: UpdateError(step, lost_updates=0.9), "Rounding lost 90%"),
        (lambda step: Overflows(step, 16 * (step == 50)), None),
        (lambda step: UpdateError(step, 0.02, 0.9 * (step == 50)), None),
    ],
)
def test_faulty_updates_stop_a_run_that_trails_a_little_but_not_one_that_keeps_up(shown, cause):
    process = [shown(step) for step in range(50, 1201, 50)]
    found = stop(merged(process, evaluations([1, 25, 40, 55, *LEARNING[4:]])), LOGGED, steps=1200)
    assert (found.step == 100 and cause in found.evidence) if cause else found is None or found.step > 100
    assert stop(merged(process, evaluations(LEARNING)), LOGGED, steps=1200) is None


@pytest.mark.parametrize(
    ("probed", "cause"),
    [({"lost_updates": 0.9}, "Rounding lost 90%"), ({"gradient_error": 0.8}, "80% off"), ({}, None)],
)
def test_the_probes_reading_reaches_the_rules_of_a_live_trial(tmp_path, probed, cause):
    """The trainer reports what the probe found, and then trails a little, as it might in a longer warm-up."""
    line = json.dumps({"probe": {"ranking": [], "faulty": ["head"], **probed}})
    script = f"""
        with open(os.environ["AUTOTUNE_EVENTS"], "a") as events:
            print({line!r}, file=events)
        for step, score in enumerate({[1, 25, 40, 55, *LEARNING[4:]]}, 1):
            print(f"step {{step}}00 loss {{2 / step:.4f}}\\naccuracy {{score}}")
    """
    outcome = run(spec_for(tmp_path, script, reference=LOGGED, steps=1200))
    first = [finding.evidence for finding in outcome.findings if finding.step == 100]
    assert (cause in first[0]) if cause else not first
