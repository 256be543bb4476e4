from dataclasses import replace

import pytest

from autotune.core.decisions import Explore
from autotune.core.space import Choices, Range, Subset
from autotune.core.trial import Ending, Outcome, Plan, Purpose, Trial
from autotune.study.sampling import params_of, sample
from tests.search.world import plans, problem, solve


def explore(job, history):
    return sample(Explore(Plan(job.start, 0, Purpose.EXPLORE, ""), job.space), job, tuple(history))


def finished(number, recipe, score):
    return Trial(number, Plan(recipe, 0, Purpose.EXPLORE, ""), Outcome(Ending.FINISHED, score))


def test_params_hold_the_users_own_values_even_outside_the_space():
    space = {"lr": Range(1e-4, 1e-3, log=True), "loss_scale": Choices((128,)), "warmup": Range(0, 5, integer=True)}
    job = problem({"warmup": None}, space | {"fp32_ops": Subset(("A", "B"))})
    params, distributions = params_of(job.start | {"fp32_ops": ["B"]}, job)
    assert params == {"lr": 0.01, "loss_scale": 1, "fp32_ops.A": False, "fp32_ops.B": True}
    assert (distributions["lr"].high, distributions["loss_scale"].choices) == (0.01, (128, 1))


def test_a_value_that_attach_has_not_yet_seen_is_no_param():
    job = problem({"loss_scale": None, "warmup": 0}, {"loss_scale": Choices((1, 8)), "warmup": Choices((9,))})
    job = replace(job, attached=tuple(job.space), awaits_start=True)
    assert params_of(job.start, job)[0] == {"warmup": 0}


def test_a_long_or_probed_op_list_is_shown_as_a_count():
    job = problem(space={"fp32_ops": Subset((), auto=True)})
    assert params_of(job.start | {"fp32_ops": ["a", "b"]}, job)[0] == {"fp32_ops.count": 2}


@pytest.mark.parametrize("sampler", ["guided", "tpe", "random"])
def test_a_sampler_neither_repeats_a_recipe_nor_proposes_a_forbidden_one(sampler):
    job = problem(space={"warmup": Choices(tuple(range(6)))}, sampler=sampler)
    job = replace(job, forbids=lambda recipe: "no" if recipe["warmup"] == 3 else None)
    first_runs = [plan.recipe["warmup"] for plan in plans(solve(lambda recipe, seed: 20, job)) if plan.seed is None]
    assert sorted(first_runs) == [0, 1, 2, 4, 5]


def test_tpe_is_seeded_and_goes_where_the_shortfall_was_least():
    job = problem(space={"lr": Range(0, 1)}, sampler="tpe")
    history = [finished(i, job.start | {"lr": i / 40}, 70 - 50 * abs(i / 40 - 0.8)) for i in range(41)]
    picks = [explore(replace(job, seed=seed), history)["lr"] for seed in (0, 1, 2, 0)]
    assert picks[0] == picks[3] != picks[1]
    assert all(abs(pick - 0.8) < 0.2 for pick in picks)
