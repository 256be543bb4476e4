import math
import pickle

from hypothesis import given
from hypothesis import strategies as st

from autotune.core.curve import MOST_POINTS, CurveRecorder
from autotune.core.events import Loss, Metric, Overflows, Restart
from autotune.core.placeholders import fill
from autotune.core.recipe import Recipe
from autotune.core.reference import Reference
from autotune.core.serialize import from_json, to_json
from autotune.core.space import Subset
from autotune.core.trial import Ending, Outcome, Plan, Purpose

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()


@given(st.dictionaries(st.text(), scalars | st.lists(scalars, max_size=3), max_size=4))
def test_a_recipe_survives_storage_with_its_types(values):
    plan = Plan(Recipe(values), 1, Purpose.REMEDY, "why")
    for copy in (from_json(Plan, to_json(plan)), pickle.loads(pickle.dumps(plan))):
        assert repr(copy) == repr(plan)
        assert hash(copy.recipe) == hash(plan.recipe)


def test_a_nan_metric_is_stored_as_strict_json():
    text = to_json(Outcome(Ending.FINISHED, math.nan))
    assert '"metric":"NaN"' in text
    assert math.isnan(from_json(Outcome, text).metric)


def test_a_long_curve_keeps_its_end_its_best_metric_and_its_overflow_count():
    recorder = CurveRecorder("acc")
    for step in range(1, 20_001):
        for event in (Loss(step, 2.0), Overflows(step, 1), Metric(step, "acc", 9.0 if step == 1234 else 1.0)):
            recorder.feed(event)
    recorder.feed(Metric(20_001, "other", 5.0))
    curve = recorder.curve()
    assert max(len(curve.loss), len(curve.metric)) <= MOST_POINTS
    assert (curve.loss[-1], curve.metric[-1]) == ((20_000, 2.0), (20_000, 1.0))
    assert (1234, 9.0) in curve.metric
    assert sum(count for _, count in curve.overflows) == 20_000


def test_ranks_are_averaged_and_a_restart_replaces_what_it_repeats():
    recorder = CurveRecorder()
    for event in (Loss(1, 1.0), Loss(1, 3.0), Loss(2, 9.0), Restart(2), Loss(2, 1.5)):
        recorder.feed(event)
    assert recorder.curve().loss == ((1, 2.0), (2, 1.5))


def test_the_edge_of_the_tolerance_is_within_it():
    reference = Reference("top1", "max", (0.8,), 0.1)
    assert [reference.is_met_by(score) for score in (0.7, 0.699, 5, math.inf, None)] == [
        True,
        False,
        True,
        False,
        False,
    ]


def test_a_filled_value_is_never_read_as_a_placeholder():
    assert fill("{out}/${dir}/{x}", {"out": "{port}", "port": 1, "dir": "d"}) == "{port}/${dir}/{x}"


def test_the_users_own_pins_stay_first():
    assert Subset(("a", "b", "c")).added_to(("z", "b"), ["c", "a"]) == ("z", "b", "a", "c")
