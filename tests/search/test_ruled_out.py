"""`not-recovered` needs evidence, as `recovered` does."""

import random
from dataclasses import replace

import pytest

from autotune import search
from autotune.core.curve import Curve
from autotune.core.decisions import Wait
from autotune.core.findings import BEHIND_REFERENCE, FLAT_LOSS, Finding
from autotune.core.problem import Diagnostic
from autotune.core.space import Choices, Subset
from autotune.core.trial import Cost, Ending, Fault, Outcome, Purpose, Trial
from benchmarks.confirmation import Case, study_of
from benchmarks.simulation import simulate
from tests.search.world import REFUSED, SPACE, Breaks, changes, pins, plans, problem, solve, trainer

SCALES = {"loss_scale": Choices((1, 1024))}
SMALL = SCALES | {"lr": Choices((0.001, 0.003, 0.01))}


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("lr", [0.001, 0.003])
def test_two_knobs_that_cure_only_together_are_found_in_a_small_space(lr, workers):
    job = problem(space=SMALL, parallel=workers)
    study = solve(lambda recipe, seed: 0 if (recipe["loss_scale"], recipe["lr"]) == (1024, lr) else 20, job)
    assert (study.verdict.kind, changes(study)) == ("recovered", {"loss_scale": 1024, "lr": lr})


@pytest.mark.parametrize("shortfall", [1.6, 20])
def test_a_small_space_is_searched_to_the_end_and_the_closest_recipe_has_two_seeds(shortfall):
    study = solve(lambda recipe, seed: shortfall, problem(space=SMALL))
    assert (study.verdict.kind, len({plan.recipe for plan in plans(study)})) == ("not-recovered", 6)
    assert len({plan.seed for plan in plans(study)}) > 1
    assert len(plans(study)) <= 9


def test_a_space_that_the_budget_cannot_hold_says_how_much_of_it_was_not_run():
    study = solve(
        lambda recipe, seed: 20, problem(space={knob: SPACE[knob] for knob in ("amp_level", "loss_scale", "lr")})
    )
    left = 4 * 4 * 5 - len({plan.recipe for plan in plans(study)})
    assert study.verdict.next_steps[0].startswith(f"{left} recipes in the space were not run.")


def test_a_value_is_ruled_out_only_with_the_other_changes_of_its_run():
    verdict = solve(lambda recipe, seed: 20).verdict
    lines = [line for line in verdict.ruled_out if "lr=" in line]
    assert lines and all(line.startswith("amp_level=O0, ") for line in lines)


def test_a_recipe_that_passes_only_on_the_users_seed_is_said_to_with_each_seeds_result():
    job = problem(space={"amp_level": Choices(("O0", "O2"))})
    verdict = solve(lambda r, seed: 0 if r["amp_level"] == "O0" and not seed else Breaks(), job, noise=0).verdict
    words = "passes on your own seed and fails on fresh ones: your own seed reached 80 (trial 1); seed 1 failed"
    assert verdict.kind == "not-recovered" and verdict.summary.startswith("No recipe met the reference on every seed.")
    assert all(words in text for text in (verdict.summary, verdict.ruled_out[0], verdict.recipes[1].evidence))


def test_an_inconclusive_study_with_a_leader_lists_every_recipe_that_ran():
    study = solve(lambda r, seed: 0 if pins(r, "Add") else Breaks(), problem(confirm_runs=1))
    statuses = {result.recipe: result.status for result in study.verdict.recipes}
    assert (study.verdict.kind, set(statuses)) == ("inconclusive", {plan.recipe for plan in plans(study)})
    assert all((status == "ruled-out") != pins(recipe, "Add") for recipe, status in statuses.items())
    assert study.verdict.ruled_out


def test_a_control_that_could_not_run_is_not_called_unoffered():
    steps = solve(lambda recipe, seed: REFUSED if recipe["amp_level"] == "O0" else 20).verdict.next_steps
    assert [step for step in steps if "fp32" in step] == [
        "Full fp32 could not run (trial 1), so precision is not ruled out."
    ]


@pytest.mark.parametrize("shift", range(6))
@pytest.mark.parametrize(
    ("shortfalls", "wrong"),
    [([0.9, -0.3, 0.5, 0.8, 2.8, 3.1], "recovered"), ([1.3, 1.1, -0.9, -0.4, -1.2, 0.1], "not-recovered")],
)
def test_neither_lucky_nor_unlucky_seeds_give_a_wrong_verdict(shortfalls, wrong, shift):
    def truth(recipe, seed):
        return shortfalls[((seed or 0) + shift) % 6] if recipe["loss_scale"] == 1024 else 20

    assert solve(truth, problem(space=SCALES), noise=0).verdict.kind != wrong


@pytest.mark.parametrize(("shortfall", "wrong"), [(0, "not-recovered"), (2, "recovered")])
def test_with_seeds_a_tolerance_apart_wrong_verdicts_are_rare(shortfall, wrong):
    dice = random.Random(0)
    assert sum(study_of(Case(shortfall, 1, 1), dice)[1].verdict.kind == wrong for _ in range(150)) <= 3


def test_a_near_miss_on_one_seed_is_not_ruled_out_and_a_raised_budget_settles_it():
    def truth(recipe, seed):
        return 20 if recipe["loss_scale"] == 1 else 1.5 * (seed is None)

    first = solve(truth, problem(space=SCALES, trials=2))
    assert (first.verdict.kind, first.verdict.has_answer, first.verdict.ruled_out) == ("inconclusive", False, ())
    assert solve(truth, problem(space=SCALES), first.history).verdict.kind == "recovered"


@pytest.mark.parametrize(("curves", "kind"), [((), "inconclusive"), ((Curve(((1, 1.0),)),), "not-recovered")])
def test_without_reference_logs_a_job_that_is_always_stopped_before_it_learns_is_not_ruled_out(curves, kind):
    job = problem(space=SCALES, reference=replace(problem().reference, curves=curves))
    assert solve(lambda recipe, seed: Breaks(250, FLAT_LOSS), job).verdict.kind == kind


def crashing(times):
    crashes = iter(range(times))

    def train(plan):
        if plan.recipe["loss_scale"] == 1024 and next(crashes, None) is not None:
            return Outcome(Ending.INVALID, fault=Fault.CRASH, cost=Cost(0, 1))
        return trainer(lambda recipe, seed: 0 if recipe["loss_scale"] == 1024 else 20)(plan)

    return train


@pytest.mark.parametrize("sampler", ["guided", "random"])
@pytest.mark.parametrize(
    ("crashes", "trials", "kind"), [(1, 40, "recovered"), (2, 40, "not-recovered"), (1, 2, "inconclusive")]
)
def test_a_crash_rules_a_recipe_out_only_once_it_is_repeated(crashes, trials, kind, sampler):
    assert simulate(problem(space=SCALES, trials=trials, sampler=sampler), crashing(crashes)).verdict.kind == kind


def test_a_crash_is_repeated_alone():
    job = problem(space=SMALL, parallel=4)
    baseline = Trial(0, search.next_move(job, ()).plan)
    plan = search.next_move(job, (baseline,)).plan
    crashed = Trial(1, plan, Outcome(Ending.INVALID, fault=Fault.CRASH))
    assert search.next_move(job, (baseline, crashed)) == Wait()
    ended = replace(baseline, outcome=crashing(0)(baseline.plan))
    again = search.next_move(job, (ended, crashed)).plan
    assert (again.recipe, again.seed) == (plan.recipe, plan.seed)
    assert search.next_move(job, (ended, crashed, Trial(2, again))) == Wait()


def cancelling(knob, value, truth):
    def train(plan):
        return Outcome(Ending.CANCELLED, fault=Fault.USER) if plan.recipe[knob] == value else trainer(truth)(plan)

    return train


def test_a_recipe_that_was_cancelled_by_hand_is_not_ruled_out():
    verdict = simulate(problem(space=SCALES), cancelling("loss_scale", 1024, lambda recipe, seed: 20)).verdict
    assert (verdict.kind, verdict.has_answer, verdict.ruled_out) == ("inconclusive", False, ())
    assert "Not ruled out: loss_scale=1024 was cancelled by hand (trial 1)" in verdict.summary
    assert verdict.next_steps[0] == "Run the same command again to retry it."


def test_a_larger_answer_says_that_a_smaller_one_was_cancelled():
    job = problem(space={"amp_level": Choices(("O0", "O1", "O2"))})
    verdict = simulate(job, cancelling("amp_level", "O1", lambda r, seed: 20 * (r["amp_level"] == "O2"))).verdict
    assert verdict.kind == "recovered"
    assert any("amp_level=O1 was cancelled by hand" in caution for caution in verdict.cautions)


def test_curves_that_were_cut_short_for_trailing_say_nothing_of_a_knob():
    curve = Curve(loss=tuple((step, 1 / step) for step in range(1, 8)))
    stopped = Outcome(Ending.DIVERGED, findings=(Finding(BEHIND_REFERENCE, 7, "It trails."),), curve=curve)
    job = problem(space=SCALES)
    study = simulate(job, lambda plan: stopped)
    assert not study.verdict.cautions and "only if the trainer reads" not in " ".join(search.known(job, study.history))
    broke = replace(stopped, findings=(Finding("loss-rise", 7, "It rose."),))
    assert "had no effect" in simulate(job, lambda plan: broke).verdict.cautions[0]


def test_a_guess_beside_the_control_is_dropped_when_the_control_fails():
    study = solve(lambda r, seed: 20 if pins(r, "Add") else Breaks(), problem(parallel=4, trials=60))
    assert study.verdict.kind == "not-recovered"
    assert {t.outcome.ending for t in study.history if t.plan.purpose is Purpose.CONFIRM} <= {Ending.CANCELLED}


@pytest.mark.parametrize(
    ("fault", "is_a_race", "words"),
    [(Breaks(), True, "possible that streams race"), (Breaks(), False, "unlikely that streams"), (20, True, None)],
)
def test_a_setting_that_only_tells_is_run_for_a_nan_and_reported_but_is_never_the_answer(fault, is_a_race, words):
    diagnostics = (Diagnostic("blocking", "BLOCKING=1", "streams race"),)
    job = problem({"switches": ()}, SCALES | {"switches": Subset(("a",))}, diagnostics=diagnostics)
    study = solve(lambda recipe, seed: 0 if is_a_race and "blocking" in recipe["switches"] else fault, job)
    verdict, controls = study.verdict, [plan for plan in plans(study) if "blocking" in plan.recipe["switches"]]
    assert (verdict.kind, len(controls)) == ("not-recovered", words is not None)
    assert words in verdict.summary if words else "BLOCKING" not in verdict.summary
    assert {result.status for result in verdict.recipes} == {"ruled-out"}
