import math
import pickle
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.core.events import GaveUp, Length, Loss, LossScale, Metric, Overflows, Restart
from autotune.divergence import Detector
from tests.divergence.runs import evaluations, falling, goal, judged, listed, losses, merged, stop

NAN = math.nan


def bump(at, centre, width):
    return math.exp(-(((at - centre) / width) ** 2))


HEALTHY = {
    "falling": falling,
    "warm-up bump": lambda at: falling(at) + 1.2 * bump(at, 0.08, 0.04),
    "rises first": lambda at: falling(max(0, at - 0.08)) + bump(at, 0.06, 0.03),
    "slow start": lambda at: falling(max(0, at - 0.15)),
    "plateaus before drops": lambda at: falling(at) + (0.6 if at < 0.5 else 0.2 if at < 0.8 else 0),
    "cosine restarts": lambda at: falling(at) + 0.3 * (1 + math.cos(math.pi * (at * 3 % 1))),
    "deep restarts": lambda at: falling(at) + 0.8 * (1 + math.cos(math.pi * (at * 4 % 1))),
    "spike that decays": lambda at: falling(at) + (4 * math.exp(-(at - 0.5) * 60) if at >= 0.5 else 0),
    "converged": lambda at: falling(min(at * 10, 1)),
}
RISING = {
    "climbs": lambda at: falling(at) + 6 * max(0, at - 0.4),
    "jumps and stays": lambda at: falling(at) if at < 0.4 else 1.8,
    "loses half its fall": lambda at: falling(at) if at < 0.4 else 1.3,
    "back to untrained": lambda at: falling(at) if at < 0.4 else 2.3,
}
UNITS = {"plain": lambda x: x, "tiny": lambda x: x * 1e-9, "negative": lambda x: x - 5, "crossing 0": lambda x: x - 1}


def in_units(events, units):
    return [Loss(event.step, UNITS[units](event.value)) for event in events]


@pytest.mark.parametrize("units", ["plain", "negative", "crossing 0"])
@pytest.mark.parametrize("shape", HEALTHY)
def test_a_healthy_loss_is_kept(shape, units):
    for seed, (count, every, noise) in enumerate([(30, 500, 0.02), (200, 1, 0.03), (200, 10, 0.3), (1000, 1, 0.1)]):
        events = in_units(losses(HEALTHY[shape], count, every=every, noise=noise, seed=seed), units)
        assert stop(events, steps=count * every) is None
        assert stop(events) is None


@pytest.mark.parametrize("known_length", [True, False])
@pytest.mark.parametrize("units", UNITS)
@pytest.mark.parametrize("shape", RISING)
def test_a_loss_that_rises_and_stays_up_is_stopped(shape, units, known_length):
    for count, every in [(30, 500), (100, 1), (1000, 1)]:
        steps = count * every
        found = stop(in_units(losses(RISING[shape], count, every=every), units), steps=steps if known_length else None)
        assert found.kind == "loss-rise"
        assert 0.4 < found.step / steps <= 0.8


def test_heavy_tailed_noise_is_no_rise():
    stops = [stop(losses(lambda at: 0.01, 100, every=50, noise=1.5, seed=seed)) for seed in range(40)]
    assert stops == [None] * 40


@pytest.mark.parametrize("odd", [1e6, NAN, math.inf, 0.0])
@pytest.mark.parametrize("every", [1, 500])
def test_one_odd_report_is_forgiven(odd, every):
    for at in (0, 3, 50, 99):
        events = losses(falling, 100, every=every)
        events[at] = Loss(events[at].step, odd)
        assert stop(events, steps=100 * every) is None


@pytest.mark.parametrize(("every", "step"), [(1, 6), (100, 500)])
def test_a_lasting_nan_is_stopped(every, step):
    found = stop(listed([2, 1.5, 1.2] + [NAN] * 5, every))
    assert (found.kind, found.step) == ("non-finite", step)
    assert "after 1.2" in found.evidence


def test_a_last_nan_is_listed_without_stopping():
    detector = judged(listed([2, 1.5, NAN]))
    assert detector.stop is None
    assert [finding.kind for finding in detector.findings] == ["non-finite"]


@pytest.mark.parametrize("printed", [math.inf, 0.0])
def test_a_dynamic_scale_may_skip_its_way_down(printed):
    skips = [[Loss(i, printed), Overflows(i, 1), LossScale(i, 2.0 ** (32 - i))] for i in range(1, 21)]
    assert stop(merged(*skips, losses(falling)[20:]), steps=200) is None


def test_zeros_that_hide_nan_are_stopped_but_a_vanished_loss_is_not():
    assert stop(listed([2, 1.5, 1.2] + [0] * 4)).kind == "zero-loss"
    assert stop(listed([0] * 6, every=10)).kind == "zero-loss"
    assert stop(listed([2, 0.5, 0.1, 0.01, 0.003, 0.001, 0.001, 0.0001, 0.0001] + [0] * 20)) is None


def test_an_explosion_is_stopped_within_a_few_reports_however_long_the_run():
    events = losses(falling, 20_000) + [Loss(20_000 + i, 6e4) for i in range(1, 20)]
    found = stop(events, steps=1_000_000)
    assert (found.kind, found.step) == ("explosion", 20_005)


@pytest.mark.parametrize(("level", "kind"), [(math.log(1000), "chance-loss"), (3e-7, "flat-loss"), (-4.0, "flat-loss")])
def test_a_loss_that_never_falls_is_stopped(level, kind):
    found = stop(losses(lambda at: level, noise=0.005), steps=200)
    assert found.kind == kind
    assert 50 <= found.step <= 60


def test_a_very_long_run_may_start_slowly():
    events = losses(lambda at: math.log(1000), every=100, noise=0.002)
    detector = judged(events, steps=1_500_000)
    assert detector.stop is None
    assert [finding.kind for finding in detector.findings] == ["chance-loss"]
    at_chance = evaluations([0.1, 0.09, 0.11, 0.1, 0.1, 0.09], every=3000)
    assert stop(merged(events, at_chance), steps=1_500_000).kind == "chance-loss"


def test_a_resumed_run_on_its_plateau_is_not_flat():
    assert stop(losses(lambda at: 0.4, 400, noise=0.005)[300:], steps=500) is None


@pytest.mark.parametrize("first_steps", [3, 20])
def test_a_fine_tune_that_is_flat_after_its_first_steps_is_kept(first_steps):
    def shape(at):
        return 0.92 + 0.2 * math.exp(-600 * at / first_steps)

    for seed in range(10):
        assert judged(losses(shape, 600, noise=0.04, seed=seed), steps=600).findings == ()


def detector_loss(step):
    return 0.06 + 1.5 * (step / 60) ** 2 if step < 60 else 0.5 + 1.06 * math.exp((60 - step) / 80)


@pytest.mark.parametrize("known", ["rate", "length"])
def test_a_loss_may_climb_through_the_warm_up_if_it_then_falls(known):
    def run(shape):
        events = losses(lambda at: shape(round(1000 * at)), 1000, noise=0.01)
        if known == "length":
            return [Length(1000), *events]
        return [replace(loss, lr=min(loss.step, 100) / 1e5) for loss in events]

    assert judged(run(detector_loss)).findings == ()
    assert stop(run(lambda step: detector_loss(min(step, 60)))).step <= 400
    assert stop(run(lambda step: 0.06 if step < 10 else 5)).step < 20


@pytest.mark.parametrize("every", [1, 100])
@pytest.mark.parametrize(
    ("before", "classes", "noise"),
    [
        ([2.31, 9, 400], 10, 0),
        ([2.31, 1.6, 1.1, 0.9, 14], 10, 0.002),
        ([850], 1000, 0),
        ([10.5, 8.2, 95], 32000, 0),
        ([3.7, 60], 37, 0),
    ],
)
def test_a_loss_that_explodes_and_then_sits_at_chance_is_stopped(before, classes, noise, every):
    dead = [round(loss.value, 4) for loss in losses(lambda _: math.log(classes), 7, noise=noise)]
    found = stop(listed(before + dead, every))
    assert found.kind == "chance-loss"
    assert f"ln({classes})" in found.evidence


def test_a_healthy_loss_may_settle_near_chance_and_an_excerpt_may_not_sit_exactly_there():
    settling = losses(lambda at: math.log(10) + 8 * math.exp(-20 * at), noise=0.002)
    assert stop(settling) is None
    assert stop(settling[150:]) is None
    assert stop([Loss(step, 2.3026) for step in range(5000, 5006)]).kind == "chance-loss"


def overflowing(count, scale):
    return merged(*([Overflows(i, 1), LossScale(i, scale(i))] for i in range(1, count + 1)))


def test_overflows_alone_stop_nothing():
    detector = judged(merged(losses(falling), overflowing(200, lambda i: 1024)), steps=200)
    assert detector.stop is None
    assert [finding.kind for finding in detector.findings] == ["overflows"]


@pytest.mark.parametrize("floor", [1, 0])
def test_a_collapsed_scale_is_stopped(floor):
    events = merged(losses(lambda at: 5.0), overflowing(200, lambda i: max(floor, 2.0 ** (16 - i))))
    found = stop(events)
    assert found.kind == "scale-collapse"
    assert found.step <= 22


def test_a_scale_at_its_floor_that_still_updates_is_kept():
    events = [[Overflows(i, 10 if i < 30 else 7), LossScale(i, max(1, 2.0 ** (16 - i)))] for i in range(10, 2000, 10)]
    assert stop(merged(losses(falling, every=10), *events)) is None


def test_ranks_count_once_and_a_stage_without_a_loss_is_ignored():
    one = losses(falling, 100)
    one[40] = Loss(41, NAN)
    assert stop([event for loss in one for event in [loss] * 8]) is None
    assert stop([event for loss in losses(falling, 100) for event in (Loss(loss.step, 0.0), loss)]) is None


def test_a_restart_is_no_rise():
    assert stop([*losses(falling, 150), Restart(1), *losses(lambda at: falling(at / 5), 150)]) is None


def test_only_nan_stops_on_the_last_step():
    exploding = listed([2, 1, 1, 50, 60, 70], every=10)
    detector = judged([Length(60), *exploding])
    assert detector.stop is None
    assert detector.findings[0].kind == "explosion"
    assert stop(exploding, steps=70).kind == "explosion"
    assert stop(listed([2, 1, NAN, NAN]), steps=4).kind == "non-finite"


def test_a_rise_is_no_fault_where_the_reference_has_it_or_the_metric_gains():
    rising = losses(RISING["climbs"])
    assert stop(rising, goal(80, 1, losses(RISING["climbs"], seed=1)), steps=200) is None
    assert stop(merged(rising, evaluations(range(40, 80, 2), every=10)), steps=200) is None


def test_the_stop_is_returned_once_and_listed_first():
    detector = Detector()
    returned = [detector.feed(event) for event in [GaveUp(3, "scale-collapse", "at minimum"), *listed([NAN] * 9)]]
    assert [finding.kind for finding in returned if finding] == ["scale-collapse"]
    assert [finding.kind for finding in detector.findings] == ["scale-collapse", "non-finite"]


def test_memory_does_not_grow_with_the_run():
    def size(count):
        scores = evaluations([80 - 50 / i for i in range(1, count // 10)], every=10)
        return len(pickle.dumps(judged(merged(losses(falling, count), scores), goal(80, 1), steps=count)))

    assert size(30_000) < 1.5 * size(3_000)


steps = st.integers(0, 300)
numbers = st.floats() | st.sampled_from([0.0, 1.0, 2.3, -1.0])
any_event = st.one_of(
    st.builds(Loss, steps, numbers),
    st.builds(Metric, steps, st.sampled_from(["top1", "eval_loss", "x"]), numbers),
    st.builds(Overflows, steps, st.integers(0, 20)),
    st.builds(LossScale, steps, numbers),
    st.builds(Length, steps),
    st.builds(Restart, steps),
)
LOGGED = merged(losses(falling, 30, every=10), evaluations([20, 50, 70, 75, 79, 80], every=50))
REFERENCES = [None, goal(80, 1), goal(80, 1, LOGGED), goal(0, 0.01, LOGGED, mode="min", take="curve")]


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(any_event, min_size=15, max_size=60), st.booleans(), st.sampled_from(REFERENCES), st.none() | steps)
def test_any_events_give_at_most_one_stop(events, in_order, reference, length):
    if in_order:
        events = sorted(events, key=lambda event: getattr(event, "step", 0))
    detector = Detector(reference, steps=length)
    returned = list(filter(None, map(detector.feed, events)))
    assert returned == ([detector.findings[0]] if detector.stop else [])
