from dataclasses import replace
from statistics import fmean

import pytest

from autotune.core.curve import Curve
from autotune.core.findings import SCALE_COLLAPSE
from autotune.core.probe import Probe, Suspect
from autotune.core.space import Choices, Subset
from autotune.core.trial import Ending, Purpose
from autotune.search.observations import PassingCurve
from benchmarks.op_lists import hunt
from benchmarks.simulation import simulate
from tests.search.world import OPS, SPACE, Breaks, changes, pins, plans, problem, solve, trainer

MODULES = ("net", "net.conv", "net.relu", "loss", "loss.ssim", "loss.pool")


def needing(*ops, step=40):
    return lambda recipe, seed: 0 if pins(recipe, *ops) else Breaks(step)


@pytest.mark.parametrize("needed", [OPS[:1], OPS[2:4], OPS[1:5], OPS])
def test_the_exact_ops_are_found_with_short_runs(needed):
    study = solve(needing(*needed))
    assert changes(study) == {"fp32_ops": needed}
    assert all(plan.until and plan.until <= 100 for plan in plans(study, Purpose.SHRINK))


@pytest.mark.parametrize("needed", [OPS[:1], OPS[2:4], OPS[1:5]])
def test_spare_workers_leave_the_fresh_seeds_to_confirmation(needed):
    study = solve(needing(*needed), problem(parallel=4, trials=60))
    assert changes(study) == {"fp32_ops": needed}
    cancelled = [t for t in study.history if t.outcome.ending is Ending.CANCELLED]
    assert {t.plan.seed for t in cancelled if t.plan.purpose is Purpose.SHRINK} <= {None}


def test_a_fault_that_only_the_final_score_shows_takes_full_runs():
    study = solve(lambda recipe, seed: 0 if pins(recipe, "Pool") else 4)
    assert changes(study) == {"fp32_ops": ("Pool",)}
    assert not any(plan.until for plan in plans(study))


def test_a_later_fault_behind_an_early_one_is_found_too():
    study = solve(lambda r, seed: Breaks(40) if not pins(r, "Conv") else 0 if pins(r, "Mul") else Breaks(300))
    assert changes(study) == {"fp32_ops": ("Conv", "Mul")}


def test_either_of_two_cures_will_do():
    study = solve(lambda recipe, seed: 0 if pins(recipe, "Conv") or pins(recipe, "Mul") else Breaks())
    assert changes(study)["fp32_ops"] in (("Conv",), ("Mul",))


def test_the_users_own_pins_stay():
    job = problem({"fp32_ops": ("Custom", "Conv")})
    study = solve(needing("Add"), job)
    assert changes(study) == {"fp32_ops": ("Custom", "Conv", "Add")}
    assert all(plan.recipe["fp32_ops"][:2] == ("Custom", "Conv") for plan in plans(study))


def test_whole_lists_as_choices_give_the_shortest_that_works():
    job = problem(space=SPACE | {"fp32_ops": Choices((OPS, OPS[:1], OPS[:3]))})
    assert changes(solve(needing("Dense"), job)) == {"fp32_ops": OPS[:3]}


def test_full_precision_is_the_last_resort_and_says_so():
    study = solve(needing("NotOnTheList"))
    assert changes(study) == {"amp_level": "O0"}
    assert any("gives up mixed precision" in caution for caution in study.verdict.cautions)


@pytest.mark.parametrize(("knob", "value"), [("warmup", 5), ("lr", 0.003)])
def test_a_warm_up_may_save_the_amp_level_but_a_lower_lr_may_not_hide_a_precision_fault(knob, value):
    study = solve(lambda recipe, seed: 0 if recipe["amp_level"] == "O0" or recipe[knob] == value else Breaks())
    assert changes(study) == ({"warmup": 5} if knob == "warmup" else {"amp_level": "O0"})


def test_each_change_names_the_trial_that_shows_it_is_needed():
    study = solve(lambda recipe, seed: 0 if pins(recipe, "Add") and recipe["loss_scale"] != 1 else Breaks())
    assert changes(study) == {"fp32_ops": ("Add",), "loss_scale": "dynamic"}
    for change in study.verdict.changes:
        [witness] = [study.history[number].plan.recipe for number in change.trials]
        assert witness == study.verdict.recipe | {change.knob: change.before}


def probed(*blamed, faulty=()):
    rest = (Suspect(name, 0, "") for name in MODULES if name not in blamed)
    return Probe((*(Suspect(name, 2, "cancels") for name in blamed), *rest), faulty=faulty)


def in_fp32(recipe, module):
    return recipe["amp_level"] == "O0" or any(f"{module}.".startswith(f"{pin}.") for pin in recipe["fp32_ops"])


@pytest.mark.parametrize("blamed", [("loss.ssim", "loss"), ("loss",), ("net.conv", "net"), ()])
def test_the_innermost_module_is_found_whatever_the_probe_ranks_first(blamed):
    job = problem(space=SPACE | {"fp32_ops": Subset((), auto=True)})
    study = solve(lambda r, seed: 0 if in_fp32(r, "loss.ssim") else Breaks(), job, probe=probed(*blamed))
    assert changes(study) == {"fp32_ops": ("loss.ssim",)}


def hidden_by_a_dynamic_scale(recipe, seed):
    return (
        0
        if in_fp32(recipe, "loss.ssim")
        else Breaks(850, SCALE_COLLAPSE)
        if recipe["loss_scale"] == "dynamic"
        else Breaks()
    )


@pytest.mark.parametrize("workers", [1, 2])
def test_the_probes_pin_comes_first_and_a_dynamic_scale_must_outlast_the_nan_that_it_hides(workers):
    job = problem(space=SPACE | {"fp32_ops": Subset((), auto=True)}, parallel=workers)
    study = solve(hidden_by_a_dynamic_scale, job, probe=probed("loss.ssim", faulty=("loss.ssim",)))
    assert plans(study)[1].recipe == study.verdict.recipe == job.start | {"fp32_ops": ["loss.ssim"]}
    assert {plan.recipe for plan in plans(study, Purpose.CONFIRM)} == {study.verdict.recipe}
    assert not plans(study, Purpose.CONTROL)


def test_the_steps_that_a_dynamic_scale_skips_at_first_are_not_held_against_it():
    def curve(skipped):
        return Curve(tuple((step, 1 - min(60, max(0, step - skipped)) / 61) for step in range(1, 101)))

    passing = PassingCurve(curve(0))
    assert passing.is_ahead_of(curve(20), 48)
    assert not passing.is_ahead_of(curve(20), 48, delay=20)


def test_with_no_probe_a_safer_level_is_the_answer_and_a_caution_says_why():
    job = problem(space=SPACE | {"fp32_ops": Subset((), auto=True)})
    study = solve(lambda recipe, seed: 0 if recipe["amp_level"] in ("O0", "O1") else Breaks(), job)
    assert changes(study) == {"amp_level": "O1"}
    assert any("no trial reported a probe" in caution for caution in study.verdict.cautions)


def test_two_culprits_among_many_are_found_despite_wrong_outcomes():
    found = [hunt(64, seed) for seed in range(5)]
    assert sum(f.is_exact for f in found) >= 4
    assert fmean(f.trials for f in found) <= 24


def test_the_probe_halves_the_trials():
    blind, probing = (hunt(64, 0, culprits=1, flipped=0, probe=probe) for probe in (None, "right"))
    assert blind.is_exact and probing.is_exact
    assert probing.trials <= blind.trials / 2


def test_a_tight_budget_cuts_shrinking_short_and_a_raised_one_continues():
    tight = solve(needing("Gelu", "Add"), problem(trials=5))
    assert (tight.verdict.kind, len(tight.history)) == ("recovered", 5)
    assert any("Shrinking gave way" in caution for caution in tight.verdict.cautions)
    raised = solve(needing("Gelu", "Add"), problem(), tight.history)
    assert changes(raised) == {"fp32_ops": ("Gelu", "Add")}


def test_a_short_run_whose_dynamic_scale_collapses_has_failed_though_its_loss_looks_sound():
    def train(plan):
        outcome = trainer(needing("Add", step=900))(plan)
        scale = [(step, 1024.0 if pins(plan.recipe, "Add") or step < 40 else 1.0) for step, _ in outcome.curve.loss]
        return replace(outcome, curve=replace(outcome.curve, loss_scale=tuple(scale)))

    study = simulate(problem({"loss_scale": "dynamic"}, SPACE | {"loss_scale": Choices(("dynamic",))}), train)
    assert changes(study) == {"fp32_ops": ("Add",)}
    assert all(plan.until <= 100 for plan in plans(study, Purpose.SHRINK))


def test_a_smaller_change_that_could_not_be_confirmed_is_named():
    def truth(recipe, seed):
        if recipe["amp_level"] == "O0":
            return 0
        return (0.65, 1.25)[(seed or 0) % 2] if pins(recipe, "Add") else Breaks()

    space = {"amp_level": Choices(("O0", "O2")), "fp32_ops": Choices(((), ("Add",)))}
    study = solve(truth, problem(space=space), noise=0)
    assert changes(study) == {"amp_level": "O0"}
    assert any("fp32_ops=[Add], was within the tolerance on average" in each for each in study.verdict.cautions)
