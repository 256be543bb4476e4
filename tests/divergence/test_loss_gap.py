"""A loss beside the reference's."""

import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune.core.events import Length, Loss, Metric
from autotune.scoring import reference_of
from tests.divergence.runs import curve_of, evaluations, goal, judged, listed, losses, merged, stop


def downsampler(name):
    """Real MindSpore runs of a small down-sampler: 100 steps, evaluated at 50 and 100."""
    text = (Path(__file__).with_name("logs") / f"downsampler_{name}.log").read_text()
    return [
        Loss(int(step), float(value)) if field == "loss" else Metric(int(step), "top1", float(value))
        for step, field, value in re.findall(r"step (\d+)/100 (\w+) (\S+)", text)
    ]


@pytest.mark.parametrize("printed", [Loss, Metric, Loss | Metric])
def test_a_real_run_with_five_times_the_references_loss_is_stopped(printed):
    sound = [downsampler(f"fp32_seed{seed}") for seed in (101, 102, 103)]
    events = [event for event in downsampler("dynamic_seed2") if isinstance(event, printed)]
    found = stop(events, goal(0.9687, 0.02, *sound), steps=100)
    assert found.kind == "behind-reference"
    assert found.step <= 50
    for run in sound:
        assert stop(run, goal(0.9687, 0.02, *(other for other in sound if other is not run)), steps=100) is None


FIVE = [2.3, 1.2, 0.6, 0.4, 0.3]


@pytest.mark.parametrize("ours", [[900, 870, 950, 910, 880], [300, 500, 400, 700, 900], [15, 140, 130, 140, 135]])
@pytest.mark.parametrize("steps", [None, 500])
def test_hundreds_of_times_the_reference_is_stopped_in_five_reports(ours, steps):
    found = stop(listed(ours, 100), goal(80, 1, listed(FIVE, 100)), steps=steps)
    assert "times the reference's" in found.evidence
    assert found.step <= 400


@pytest.mark.parametrize("ours", [[256 * value for value in FIVE], [*FIVE[:4], 90]], ids=["summed", "one report"])
def test_what_may_be_other_units_or_a_spike_is_a_finding_but_no_stop(ours):
    detector = judged(listed(ours, 100), goal(80, 1, listed(FIVE, 100)))
    assert detector.stop is None
    assert [finding.kind for finding in detector.findings] == ["behind-reference"]


def test_two_losses_that_have_all_but_vanished_are_not_compared():
    reference = goal(80, 1, listed([2.3, 1e-3, 1e-5, 1e-5, 1e-5], 100))
    assert judged(listed([2.3, 4e-3, 2e-3, 2e-3, 2e-3], 100), reference).findings == ()


@pytest.mark.parametrize("second", [1.5, 40])
@pytest.mark.parametrize(("ours", "theirs"), [(10, 100), (1, 100), (50, 10), (10, 125)])
def test_a_second_stage_that_the_reference_has_too_is_kept_at_any_intervals(ours, theirs, second):
    def run(every, level, seed):
        def shape(at):
            return 0.3 + 2 * math.exp(-17 * at) if at <= 0.4 else level

        return losses(shape, 1000 // every, every=every, noise=0.01, seed=seed)

    reference = goal(90, 1, run(theirs, second, 1))
    assert stop(run(ours, second, 2), reference, steps=1000) is None
    assert stop(run(ours, 4 * second, 2), reference, steps=1000)


def test_a_shorter_run_is_held_to_the_same_steps_and_never_stretched():
    def run(steps, slowness=1):
        scores = evaluations([90 * (1 - math.exp(-step / 400 / slowness)) for step in range(20, steps + 1, 20)], 20)
        curve = listed([0.3 + 2 * math.exp(-step / 500 / slowness) for step in range(5, steps + 1, 5)], 5)
        return [Length(steps), *merged(curve, scores)]

    whole = goal(run(2000)[-1].value, 1, run(2000))
    for reference in (whole, replace(whole, values=(37.9,)), goal(0, 0.01, run(2000), mode="min", take="curve")):
        assert judged(run(200), reference).findings == ()
    assert stop(run(1000, slowness=10), whole).kind == "behind-reference"


def pieces(values):
    """A curve of a few straight stretches, each with its own noise."""
    stretch = st.tuples(values, values, st.integers(1, 25), st.sampled_from([0, 0.01, 0.5]))
    return st.lists(stretch, min_size=1, max_size=4).map(
        lambda parts: [
            (start + (end - start) * i / count) * math.exp(noise * math.sin(i * i))
            for start, end, count, noise in parts
            for i in range(count)
        ]
    )


LEVELS = st.sampled_from([0.0, 1e-4, 0.06, 0.5, math.log(10), 3.0, 40.0, 900.0, -2.0])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    pieces(LEVELS),
    st.just([]) | pieces(st.sampled_from([0.0, 0.1, 10.0, 50.0, 80.0])),
    st.sampled_from([1, 10, 500]),
    st.sampled_from([0, 0, 30]),
    st.sampled_from([None, 1, 3]),
    st.sampled_from(["top1", "error"]),
)
def test_a_finite_log_is_never_stopped_against_itself(loss, metric, every, skipped, longer, name):
    end = (skipped + len(loss)) * every
    scores = {end * (i + 1) // len(metric): value for i, value in enumerate(metric)}
    events = merged(
        [Loss((skipped + i) * every, value) for i, value in enumerate(loss, 1)],
        [Metric(step, name, value) for step, value in scores.items()],
    )
    events = [Length(longer * end), *events] if longer else events
    assert stop(events, reference_of([curve_of(events)], name)) is None
