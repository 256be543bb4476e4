"""The search on real recorded runs. The whole benchmark is `python -m benchmarks.replay`."""

import pytest

from benchmarks.replay.in_process import score_in_process
from benchmarks.replay.scenarios import all_scenarios
from benchmarks.replay.scoring import Played, figures, score
from benchmarks.replay.stock import score_stock

pytestmark = pytest.mark.xdist_group("replay")


def test_the_recorded_problems_are_solved_leanly_and_cheaply():
    measured = figures([score_in_process(scenario, seed=0) for scenario in all_scenarios()])
    assert measured["false recovered"] <= 0.015
    assert min(measured["found"], measured["leanest"], measured["without logs: found"]) >= 0.9
    assert min(measured["fine: unchanged"], measured["unreachable: not-recovered"]) >= 0.85
    assert measured["runs"] <= 6.6
    assert max(measured["without logs: runs"], measured["unreachable: runs"]) <= 8.5


def test_the_scorer_refuses_a_wrong_recipe_and_a_seed_that_is_not_fresh():
    [scenario] = all_scenarios("vit-fine")
    good, bad = scenario.start, scenario.start | {"loss_scale": 16384}
    runs = {
        recipe: [Played(scenario.recording.cell(recipe), seed, 600) for seed in (1, 2, 3)] for recipe in (good, bad)
    }
    assert score(scenario, "recovered", good, runs[good]).unchanged
    assert score(scenario, "recovered", bad, runs[bad]).false
    assert score(scenario, "recovered", good, runs[bad] + runs[good]).false


def test_stock_optuna_is_scored_on_the_same_terms():
    [scenario] = all_scenarios("vit-fine")
    scored = score_stock(scenario, seed=0)
    assert (scored.unchanged, scored.runs) == (True, 4)
