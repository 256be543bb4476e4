"""One full run and a few short seeds confirm a recipe, but only where the probe has seen its fault gone."""

import random
from dataclasses import replace
from functools import partial

import pytest

from autotune import search
from autotune.core.curve import Curve
from autotune.core.findings import BEHIND_REFERENCE, FLAT_LOSS
from autotune.core.probe import Probe
from autotune.core.recipe import Recipe
from autotune.core.space import Choices
from autotune.core.trial import Purpose
from benchmarks.confirmation import CASES, study_of
from benchmarks.simulation import simulate
from tests.search import world
from tests.search.world import STEPS, THREE_SEEDS, Breaks, changes, plans, problem

JOB = problem(space={"loss_scale": Choices((1, 1024))}, reference=THREE_SEEDS, attached=("loss_scale",))
EARLY = Breaks(100, FLAT_LOSS)


def watching(plan):
    if plan.recipe["loss_scale"] == 1:
        return Probe((), needed_scale=1024, fix=Recipe({"loss_scale": 1024}), step=4)
    return Probe((), step=plan.until or STEPS)


solve, trainer = (partial(function, probe=watching, noise=0.01) for function in (world.solve, world.trainer))


def cured(fault=EARLY, **fates):
    return lambda recipe, seed: fault if recipe["loss_scale"] == 1 else fates.get(f"seed{seed}", 0)


def lengths(study):
    return [plan.until for plan in plans(study, Purpose.CONFIRM)]


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize(("step", "until"), [(100, 250), (300, 450)])
def test_short_seeds_outlast_the_fault_and_the_verdict_says_what_was_run(step, until, workers):
    study = solve(cured(Breaks(step, FLAT_LOSS)), replace(JOB, parallel=workers))
    verdict = study.verdict
    assert (verdict.kind, lengths(study)) == ("recovered", [None, until, until, until])
    assert (verdict.confirming, len(verdict.short_confirming)) == ((verdict.model_trial,), 3)
    assert "on 1 fresh seed in full" in verdict.summary
    assert f"3 more fresh seeds showed nothing wrong up to step {until}" in verdict.summary
    assert f"A collapse after step {until} was looked for on only 1 seed, and is not ruled out" in verdict.scope


def test_a_config_that_was_fine_counts_its_baseline_as_one_of_three_runs():
    study = solve(cured(0), JOB, probe=None)
    assert (lengths(study), search.spent(JOB, study.history).full_runs) == ([None] * 2, 3)
    assert "first run, on your own seed, met it too" in study.verdict.summary and "58%" in study.verdict.scope
    assert "3 full runs, if your config" in search.outline(JOB, ())[-1]


def test_a_reference_with_more_noise_takes_a_second_full_run():
    job = replace(JOB, reference=replace(THREE_SEEDS, values=(79.7, 80.0, 80.3)))
    assert lengths(solve(cured(), job)) == [None, None, 250, 250]


@pytest.mark.parametrize(
    ("truth", "fields", "reason"),
    [
        (cured(), {"confirm_runs": 3}, "confirm.runs is 3"),
        (cured(), {"reference": replace(THREE_SEEDS, values=(80.0,))}, "one reference value"),
        (cured(), {"reference": replace(THREE_SEEDS, values=(79.5, 80.0, 80.5))}, "spread between seeds"),
        (cured(Breaks(600, FLAT_LOSS)), {}, "the fault showed late"),
        (cured(), {"attached": ()}, "no probe has seen"),
        (cured(seed1=0.7, seed2=0.7), {}, "close to the tolerance"),
    ],
)
def test_where_the_evidence_is_missing_full_runs_confirm(truth, fields, reason):
    study = solve(truth, replace(JOB, **fields))
    assert len(study.verdict.confirming) >= 3 and lengths(study)[:3] == [None] * 3
    assert reason in plans(study, Purpose.CONFIRM)[1].why


def test_a_collapse_on_a_short_seed_refutes_the_recipe():
    assert solve(cured(seed4=Breaks(200)), JOB).verdict.kind == "not-recovered"


@pytest.mark.parametrize(("in_full", "kind"), [(0, "recovered"), (9, "not-recovered")])
def test_a_short_seed_that_trails_is_run_in_full(in_full, kind):
    short, full = trainer(cured(seed3=Breaks(200, BEHIND_REFERENCE))), trainer(cured(seed3=in_full))
    study = simulate(JOB, lambda plan: short(plan) if plan.until else full(plan))
    assert (study.verdict.kind, [plan.until for plan in plans(study) if plan.seed == 3]) == (kind, [250, None])


@pytest.mark.parametrize("loss", [(), tuple((step, 1 / step) for step in range(10, 1001, 10))])
def test_short_seeds_count_for_nothing_if_the_loss_is_missing_or_the_same_on_each(loss):
    train = trainer(cured())
    study = simulate(JOB, lambda plan: replace(train(plan), curve=Curve(loss[: (plan.until or 1000) // 10])))
    assert len(study.verdict.confirming) == 3


def test_a_budget_of_few_trials_is_spent_on_full_runs():
    study = solve(cured(), replace(JOB, budget=replace(JOB.budget, trials=5)))
    assert (study.verdict.kind, lengths(study)) == ("recovered", [None] * 3)


def test_an_lr_at_which_the_control_broke_takes_five_full_seeds_and_a_budget_without_them_cannot_tell():
    def truth(recipe, seed):
        return 0 if recipe["warmup"] else Breaks()

    job = problem(space={"amp_level": Choices(("O0", "O2")), "warmup": Choices((0, 5))}, reference=THREE_SEEDS)
    study = world.solve(truth, job)
    assert (study.verdict.kind, lengths(study)) == ("recovered", [None] * 5)
    tight = replace(job, budget=replace(job.budget, trials=len(study.history) - 1))
    assert search.next_move(tight, study.history[:-1]).kind == "inconclusive"


@pytest.mark.parametrize("workers", [1, 4])
def test_a_recipe_that_may_be_unstable_must_also_hold_on_the_users_own_seed(workers):
    def truth(recipe, seed):
        if not recipe["warmup"]:
            return Breaks()
        return Breaks(900) if recipe["amp_level"] == "O2" and seed is None else 0

    job = problem(space={"amp_level": Choices(("O0", "O2")), "warmup": Choices((0, 5))}, parallel=workers)
    assert changes(world.solve(truth, job)) == {"amp_level": "O0", "warmup": 5}


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("Probed") and "returns" in name])
def test_a_fault_that_returns_on_some_seeds_passes_no_more_often_than_with_three_full_runs(name):
    def passes(runs):
        return sum(study_of(CASES[name], random.Random(i), runs)[1].verdict.kind == "recovered" for i in range(60))

    assert passes(None) <= passes(3)
