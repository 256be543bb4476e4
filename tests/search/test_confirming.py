import math
import random
from dataclasses import replace

import pytest

from autotune import search
from autotune.core.curve import Curve
from autotune.core.decisions import Run, Wait
from autotune.core.findings import FLAT_LOSS
from autotune.core.problem import Budget
from autotune.core.reference import Reference
from autotune.core.space import Choices
from autotune.core.trial import Cost, Ending, Fault, Outcome, Purpose, Trial
from autotune.search.confirmation import Confirmation, decide
from benchmarks.confirmation import Case, study_of
from benchmarks.simulation import simulate
from tests.search.world import STEPS, Breaks, changes, pins, plans, problem, solve, trainer

EXACT = Reference("accuracy", "max", (80.0,), 1.0)
SCATTERED = replace(EXACT, values=(79.3, 80.0, 80.7))


def fine(recipe, seed):
    return 0


def needs_a_scale(recipe, seed):
    return Breaks(40, FLAT_LOSS) if recipe["loss_scale"] == 1 and recipe["amp_level"] != "O0" else 0


@pytest.mark.parametrize(
    ("reference", "shortfalls", "expected"),
    [
        (EXACT, [0.0, 0.0], Confirmation.OPEN),
        (EXACT, [0.5, 0.6, 0.7], Confirmation.CONFIRMED),
        (SCATTERED, [0.5, 0.6, 0.7], Confirmation.OPEN),
        (SCATTERED, [0.5, 0.6, 0.7] * 2, Confirmation.UNDECIDED),
        (EXACT, [0.2, 0.9, 1.4], Confirmation.OPEN),
        (EXACT, [0.9, 1.1, 1.2], Confirmation.REFUTED),
        (EXACT, [-5.0, -5.0, math.inf], Confirmation.REFUTED),
        (EXACT, [-5.0, -5.0, 2.5], Confirmation.REFUTED),
    ],
)
def test_the_rule(reference, shortfalls, expected):
    assert decide(reference, shortfalls, 3, 6, 0.9) is expected


def test_the_rule_seldom_passes_a_recipe_just_outside_the_tolerance():
    dice = random.Random(0)
    assert sum(study_of(Case(1.25), dice)[1].verdict.kind == "recovered" for _ in range(100)) <= 4
    assert sum(study_of(Case(0), dice)[1].verdict.kind == "recovered" for _ in range(100)) >= 97


def test_a_seed_that_diverges_sends_the_search_on_and_is_used_to_test_with():
    study = solve(lambda recipe, seed: Breaks(200) if seed == 2 and not pins(recipe, "Add") else 0)
    assert (study.verdict.kind, changes(study)) == ("recovered", {"fp32_ops": ("Add",)})
    assert {plan.seed for plan in plans(study, Purpose.SHRINK)[:2]} == {2}


def test_a_result_that_stays_close_is_inconclusive_and_says_what_would_settle_it():
    study = solve(lambda recipe, seed: 0.8, problem(space={}, reference=SCATTERED))
    assert (study.verdict.kind, len(study.verdict.confirming)) == ("inconclusive", 6)
    assert "confirm.runs" in study.verdict.next_steps[0]


def test_fewer_runs_are_inconclusive_and_raising_them_continues():
    first = solve(needs_a_scale, problem(confirm_runs=1))
    assert (first.verdict.kind, len(first.verdict.confirming)) == ("inconclusive", 1)
    second = solve(needs_a_scale, problem(), first.history)
    assert (second.verdict.kind, len(second.history)) == ("recovered", len(first.history) + 2)


def test_with_no_seed_knob_a_full_run_passes_and_the_verdict_is_inconclusive():
    study = solve(needs_a_scale, problem(has_seed_knob=False))
    assert (study.verdict.kind, changes(study)) == ("inconclusive", {"loss_scale": "dynamic"})
    assert {plan.seed for plan in plans(study)} == {None}
    assert "no seed knob" in study.verdict.summary


def test_a_loss_curve_is_matched_on_the_users_own_seed():
    reference = Reference("", "min", (0.0,), 0.02, take="curve")
    study = simulate(problem(reference=reference), lambda plan: Outcome(Ending.FINISHED, 0.005, cost=Cost(STEPS, 1)))
    assert (study.verdict.kind, len(study.verdict.confirming)) == ("recovered", 3)
    assert {plan.seed for plan in plans(study)} == {None}
    assert "Every run used your own seed" in study.verdict.scope


def test_a_tighter_tolerance_judges_the_history_anew():
    loose = solve(lambda recipe, seed: 0 if pins(recipe, "Add") else 0.6, noise=0.01)
    tight = problem(reference=replace(EXACT, tolerance=0.2))
    assert (changes(loose), search.leader(tight, loose.history)) == ({}, None)
    assert isinstance(search.next_move(tight, loose.history), Run)


def test_device_hours_are_kept_with_confirmation_set_aside():
    job = problem(budget=Budget(40, device_hours=4.5))
    study = solve(lambda recipe, seed: 0 if pins(recipe, "Add", "Mul") else Breaks(), job)
    assert study.verdict.kind == "recovered"
    assert search.spent(job, study.history).device_hours <= 4.5


@pytest.mark.parametrize(("fault", "again"), [(Fault.LOST, True), (Fault.USER, False)])
@pytest.mark.parametrize("done", [0, 1, 3])
def test_a_lost_trial_is_proposed_again_but_one_that_the_user_cancelled_only_if_it_confirms(done, fault, again):
    job = problem()
    *history, last = solve(needs_a_scale).history[: done + 1]
    ending = Ending.CANCELLED if fault is Fault.USER else Ending.INFRASTRUCTURE
    history = (*history, replace(last, outcome=Outcome(ending, fault=fault)))
    plan = search.next_move(job, history).plan
    assert ((plan.recipe, plan.seed) == (last.plan.recipe, last.plan.seed)) is (again or done == 3)
    assert search.spent(job, history).trials == done + (not again)


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("times", [1, 100])
def test_ending_the_confirming_run_that_looks_bad_does_not_pass_the_recipe(workers, times):
    cancels = iter(range(times))

    def train(plan):
        if plan.seed == 2 and next(cancels, None) is not None:
            return Outcome(Ending.CANCELLED, fault=Fault.USER, cost=Cost(50, 180))
        return trainer(lambda recipe, seed: Breaks(100) if seed == 2 else 0)(plan)

    verdict = simulate(problem(space={}, parallel=workers), train).verdict
    assert verdict.kind == ("not-recovered" if times == 1 else "inconclusive")


def test_four_workers_confirm_side_by_side_and_cancel_the_control():
    serial, parallel = (solve(needs_a_scale, problem(parallel=workers)) for workers in (1, 4))
    assert parallel.verdict.kind == "recovered"
    assert parallel.seconds < serial.seconds / 2
    assert [t.outcome.ending for t in parallel.history if t.plan.purpose is Purpose.CONTROL] == [Ending.CANCELLED]


def test_a_failed_confirming_run_answers_its_siblings():
    job, history = problem(parallel=4), solve(fine).history[:1]
    while isinstance(move := search.next_move(job, history), Run):
        history += (Trial(len(history), move.plan),)
    assert (move, search.answered(job, history)) == (Wait(), ())
    broke = replace(history[2], outcome=trainer(lambda recipe, seed: Breaks())(history[2].plan))
    assert search.answered(job, (*history[:2], broke, history[3])) == (1, 3)


def test_a_recipe_that_overflows_on_most_steps_gets_a_caution_and_more_seeds():
    curve = Curve(overflows=tuple((step, 9) for step in range(10, STEPS, 10)))
    verdict = simulate(problem(), lambda plan: Outcome(Ending.FINISHED, 80.0, curve=curve)).verdict
    assert len(verdict.confirming) == 5
    assert "overflows on most steps (90%)" in verdict.cautions[0]


def test_a_slower_step_gets_a_caution():
    def train(plan):
        outcome = trainer(lambda recipe, seed: 0 if pins(recipe, "Add") else Breaks())(plan)
        return replace(outcome, cost=replace(outcome.cost, step_seconds=1.5 if plan.recipe["fp32_ops"] else 1.0))

    assert any("50% longer" in caution for caution in simulate(problem(), train).verdict.cautions)


def test_knobs_that_the_trainer_ignores_get_one_caution_and_are_ruled_out_only_with_a_proviso():
    curve = Curve(loss=tuple((step, 1 / step) for step in range(10, STEPS, 10)))
    verdict = simulate(problem(), lambda plan: Outcome(Ending.FINISHED, 70.0, curve=curve)).verdict
    [caution] = verdict.cautions
    assert "amp_level (O2 in trial 0, O0 in trial 1)" in caution and "lr (" in caution
    assert "full fp32" in verdict.ruled_out[0]
    assert all("only if the trainer reads" in line for line in verdict.ruled_out if line.startswith(("Prec", "amp")))


def test_a_mean_that_passes_says_how_many_seeds_missed_and_the_model_is_of_one_that_did_not():
    study = solve(lambda recipe, seed: 1.2 if seed in (2, 5) else -2, problem(space={}), noise=0.01)
    assert "on average over 6 fresh seeds, of which 2 missed it" in study.verdict.summary
    assert study.history[study.verdict.model_trial].plan.seed == 6


def test_saturation_is_never_offered_without_saying_that_it_hides_an_overflow():
    job = problem({"overflow_mode": None}, {"overflow_mode": Choices(("SATURATION_MODE",))})
    verdict = solve(lambda recipe, seed: 0 if recipe["overflow_mode"] else Breaks(), job).verdict
    assert "SATURATION_MODE hides an overflow" in verdict.cautions[0]
