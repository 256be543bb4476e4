import pytest

from autotune.core.space import Choices
from autotune.core.trial import Ending, Outcome, Plan, Purpose, Trial
from tests.search.world import Breaks, changes, plans, problem, solve, tried

SPACE = {"loss_scale": Choices((1, 128, 1024))}


@pytest.mark.parametrize(("seed", "own", "fresh"), [(0, 1337, [1, 2, 3]), (0, 2, [1, 3, 4]), (7, 0, [8, 9, 10])])
def test_the_search_keeps_the_users_seed_and_confirms_on_others_above_zero(seed, own, fresh):
    study = solve(lambda r, seed: 20 * (r["loss_scale"] == 1), problem(space=SPACE, seed=seed, own_seed=own))
    assert [plan.seed for plan in plans(study)] == [None, None, *fresh]


def test_a_config_that_breaks_only_on_its_own_seed_is_not_the_answer():
    def truth(recipe, seed):
        return Breaks() if seed is None and recipe["loss_scale"] != 1024 else 0

    assert changes(solve(truth, problem(space=SPACE))) == {"loss_scale": 1024}
    assert solve(truth, problem(space={})).verdict.kind == "not-recovered"


def test_the_seed_of_a_run_that_the_user_tried_is_not_fresh():
    job = problem(space=SPACE, own_seed=1)
    good = job.start | {"loss_scale": 1024}
    passed = Outcome(Ending.FINISHED, 80.0)
    stored = (tried(-1, good, passed), Trial(0, Plan(good, 1, Purpose.CONFIRM, "by an earlier version"), passed))
    study = solve(lambda recipe, seed: 20 * (recipe != good), job, stored)
    assert [trial.plan.seed for trial in study.history if trial.number in study.verdict.confirming] == [2, 3, 4]
