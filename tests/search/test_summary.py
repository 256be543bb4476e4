from dataclasses import replace

import pytest

from autotune import search
from autotune.core.reference import Reference
from autotune.core.trial import Cost, Ending, Outcome, Plan, Purpose, Trial
from benchmarks.simulation import simulate
from tests.search.world import Breaks, pins, problem, solve, tried


def test_the_plan_gives_its_least_cost_in_runs_and_where_known_in_days():
    job = problem(devices=8)
    assert "is 4 full runs, if your config turns out to be fine." in search.outline(job, ())[-1]
    assert "20.0 days with 1 at a time, or 3840 device-hours" in search.outline(job, (), run_hours=120)[-1]
    assert "10.0 days with 4 at a time" in search.outline(replace(job, parallel=4), (), run_hours=120)[-1]


def test_the_plan_learns_a_runs_length_from_the_users_failed_run():
    job = problem()
    half = tried(-1, job.start, Outcome(Ending.DIVERGED, cost=Cost(500, 12 * 3600, 1)))
    assert "3 full runs: 3.0 days" in search.outline(job, (half,))[-1]


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"reference": Reference("accuracy", "max", (79.0, 80.0, 81.0), 0.3)}, "tighter than the noise"),
        ({"has_seed_knob": False}, "no seed knob"),
        ({"confirm_runs": 2}, "confirm.runs is 2"),
        ({"trials": 3}, "cannot hold"),
    ],
)
def test_warnings_come_before_spending(fields, warning):
    assert search.warnings(problem(), ()) == ()
    [line] = search.warnings(problem(**fields), ())
    assert warning in line


def test_only_a_full_run_makes_a_leader():
    job = problem()
    history = solve(lambda recipe, seed: 0 if pins(recipe, "Add") else Breaks()).history
    assert search.leader(job, history[:-3])["amp_level"] == "O0"
    assert search.leader(job, history[:-2]) == job.start | {"fp32_ops": ["Add"]}
    assert search.known(job, history[:-2])[:2] == (
        "Your config failed at step 40 (non-finite, trial 0).",
        "Passed: fp32_ops=[Add], with 1 of 3 confirming runs done.",
    )


def test_cost_counts_steps_trained_and_not_the_users_own_runs():
    job = problem()
    plan = Plan(job.start, 0, Purpose.BASELINE, "")
    history = (
        tried(-1, job.start, Outcome(Ending.FINISHED, 1.0, cost=Cost(1000, 3600, 8))),
        Trial(0, plan, Outcome(Ending.DIVERGED, cost=Cost(250, 900, 8))),
        Trial(1, plan, Outcome(Ending.INFRASTRUCTURE, cost=Cost(500, 1800, 8))),
        Trial(2, plan, Outcome(Ending.FINISHED, 1.0, cost=Cost(990, 3600, 8))),
        Trial(3, plan),
    )
    assert search.spent(job, history) == search.Spent(trials=3, full_runs=1.75, device_hours=14, full_runs_saved=0.75)


def test_under_a_window_no_run_is_cut_short_and_each_costs_its_share():
    reference = Reference("", "min", (0.0,), 0.02, take="curve", window=(500, 600))
    job = problem(reference=reference)

    def train(plan):
        return Outcome(Ending.FINISHED, 0.001 if pins(plan.recipe, "Add") else 0.5, cost=Cost(100, 360, 1))

    history = simulate(job, train).history
    assert not any(trial.plan.until for trial in history)
    assert search.spent(job, history).full_runs == pytest.approx(len(history) / 10)
    assert "4 runs of the window" in search.outline(job, ())[-1]
    assert search.least_hours(job, (), run_hours=100) == pytest.approx(40)
