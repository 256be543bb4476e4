import math
from dataclasses import replace

import pytest

from autotune.core.findings import BEHIND_REFERENCE, FLAT_LOSS, SCALE_COLLAPSE
from autotune.core.problem import Cure
from autotune.core.recipe import Recipe
from autotune.core.space import Choices, Range, Subset
from autotune.core.trial import Cost, Ending, Outcome, Purpose
from tests.search.world import OPS, REFUSED, SPACE, START, Breaks, changes, pins, plans, problem, solve, tried


def test_a_config_that_is_fine_is_confirmed_unchanged_in_four_runs():
    study = solve(lambda recipe, seed: 0)
    assert (study.verdict.kind, changes(study)) == ("recovered", {})
    assert [plan.purpose for plan in plans(study)] == [Purpose.BASELINE] + [Purpose.CONFIRM] * 3


def test_the_symptoms_remedy_comes_before_the_control_and_is_short():
    study = solve(lambda recipe, seed: 0 if recipe["loss_scale"] != 1 else Breaks(100, FLAT_LOSS))
    assert changes(study) == {"loss_scale": "dynamic"}
    assert [(plan.purpose, plan.until) for plan in plans(study)[:2]] == [
        (Purpose.BASELINE, None),
        (Purpose.REMEDY, 150),
    ]
    assert len(plans(study)) == 5


def test_a_fixed_scale_cures_a_chip_that_saturates():
    job = problem({"loss_scale": "dynamic"})
    study = solve(lambda r, seed: 0 if r["loss_scale"] == 8192 or pins(r, "Add") else Breaks(80, SCALE_COLLAPSE), job)
    assert changes(study) == {"loss_scale": 8192}


def test_a_lower_scale_is_found_when_the_trainer_refuses_a_dynamic_one():
    def truth(recipe, seed):
        if recipe["loss_scale"] == "dynamic" or recipe["drop_overflow"]:
            return REFUSED
        return 0 if recipe["loss_scale"] <= 1024 else Breaks(200, FLAT_LOSS)

    space = SPACE | {"loss_scale": Choices((1, 128, 1024, 8192, 65536, "dynamic")), "drop_overflow": Choices((True,))}
    study = solve(truth, problem({"loss_scale": 65536, "drop_overflow": False}, space))
    assert changes(study) == {"loss_scale": 1024}
    assert len(plans(study)) == 7


@pytest.mark.parametrize("unscaled", [Breaks(300, FLAT_LOSS), 10])
def test_a_middle_scale_is_found_between_underflow_and_a_dynamic_scale_that_overflows(unscaled):
    def truth(recipe, seed):
        return 0 if recipe["amp_level"] == "O0" else {1: unscaled, 128: 0}.get(recipe["loss_scale"], Breaks())

    assert changes(solve(truth)) == {"loss_scale": 128}


def test_no_fixed_scale_is_tried_against_a_nan_that_needs_none():
    study = solve(lambda recipe, seed: 0 if pins(recipe, "Add") else Breaks(), problem(parallel=2))
    assert {plan.recipe["loss_scale"] for plan in plans(study)} == {1, "dynamic"}


@pytest.mark.parametrize("is_curable", [True, False])
def test_six_knobs_that_do_nothing_singly_end_within_the_default_budget(is_curable):
    def truth(recipe, seed):
        return 0 if is_curable and recipe["warmup"] and recipe["mode"] == "b" else Breaks(400, BEHIND_REFERENCE)

    space = SPACE | {"clip": Range(0.5, 5), "mode": Choices(("a", "b"))}
    study = solve(truth, problem({"clip": 5, "mode": "a"}, space, trials=30))
    assert changes(study) == ({"warmup": 5, "mode": "b"} if is_curable else {})
    assert "budget" not in study.verdict.summary


def test_when_the_control_misses_too_op_lists_are_left_alone():
    study = solve(lambda recipe, seed: 3 * abs(math.log(recipe["lr"] / 0.003)))
    assert changes(study) == {"lr": 0.003}
    assert not any(plan.recipe["fp32_ops"] for plan in plans(study))
    assert any("workaround" in caution for caution in study.verdict.cautions)


@pytest.mark.parametrize("start", [1e-6, 1e-2, 5.0, None])
def test_a_continuous_lr_is_found_from_any_start(start):
    job = problem({"lr": start}, SPACE | {"lr": Range(1e-6, 1e-1, log=True)})
    study = solve(lambda recipe, seed: 2 * math.log(3e-4 / (recipe["lr"] or 1)) ** 2, job)
    assert study.verdict.kind == "recovered"
    assert list(changes(study)) == ["lr"]
    assert len(plans(study)) <= (17 if start == 5.0 else 14)


def test_a_warm_up_alone_is_preferred_when_it_is_the_cure():
    assert changes(solve(lambda recipe, seed: 0 if recipe["warmup"] else Breaks())) == {"warmup": 5}


@pytest.mark.parametrize("precision_helps", [False, True])
@pytest.mark.parametrize(
    ("start", "dimension", "cures"),
    [
        (True, Choices((True, False)), lambda value: value is False),
        (None, Choices(("a", "b", "c", "d")), lambda value: value == "d"),
        (1e-12, Range(1e-12, 1e-2, log=True), lambda value: value >= 1e-4),
        (0, Range(0, 100, integer=True), lambda value: 40 <= value <= 60),
        ((), Subset(("x", "y", "z")), lambda value: "y" in value),
    ],
)
def test_a_knob_that_we_have_never_heard_of_is_the_whole_answer(start, dimension, cures, precision_helps):
    job = problem({"mystery": start}, SPACE | {"mystery": dimension})
    study = solve(lambda r, seed: 0 if cures(r["mystery"]) or (precision_helps and pins(r, "Add")) else Breaks(), job)
    assert study.verdict.kind == "recovered"
    assert list(changes(study)) == ["mystery"]
    assert not isinstance(dimension, Subset) or changes(study)["mystery"] == ("y",)


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("fault", [Breaks(), Breaks(800), 20])
@pytest.mark.parametrize(
    ("knob", "dimension", "answer"),
    [
        ("amp_level", SPACE["amp_level"], "O1"),
        ("fp32_ops", SPACE["fp32_ops"], ("Gelu",)),
        ("fp32_ops", Choices((OPS, OPS[:1], OPS[:3])), OPS[:3]),
        ("loss_scale", SPACE["loss_scale"], 128),
        ("lr", SPACE["lr"], 0.003),
        ("warmup", SPACE["warmup"], 5),
        ("switches", Subset(tuple("abcdef")), ("e",)),
    ],
)
def test_each_knob_is_searched_alone(knob, dimension, answer, fault, workers):
    def truth(recipe, seed):
        is_cured = set(answer) <= set(recipe[knob]) if isinstance(answer, tuple) else recipe[knob] in (answer, "O0")
        return 0 if is_cured else fault

    start = Recipe({knob: START.get(knob, ())})
    study = solve(truth, replace(problem(space={knob: dimension}, parallel=workers), start=start))
    assert (study.verdict.kind, changes(study)) == ("recovered", {knob: answer})


@pytest.mark.parametrize("sampler", ["guided", "random"])
@pytest.mark.parametrize("needed", [(), ("Add",)])
def test_a_known_pitfalls_cure_is_the_first_trial_though_the_space_lacks_it(needed, sampler):
    cure = Cure(Recipe({"divides": "once"}), "the gradient is divided twice")
    job = problem({"divides": "twice"}, cures=(cure,), sampler="guided" if needed else sampler)
    study = solve(lambda r, seed: Breaks() if not pins(r, *needed) else 20 * (r["divides"] == "twice"), job)
    assert (plans(study)[1].recipe, plans(study)[1].why) == (job.start | cure.changes, cure.reason)
    assert changes(study) == {"divides": "once"} | ({"fp32_ops": needed} if needed else {})
    assert cure.reason in study.verdict.changes[-1].why


@pytest.mark.parametrize("cure", ["O0", None])
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_no_loss_scale_or_overflow_mode_is_tried_where_nothing_overflows(dtype, cure):
    job = problem({"overflow_mode": None}, SPACE | {"overflow_mode": Choices(("SATURATION_MODE",))}, dtype=dtype)
    study = solve(lambda recipe, seed: 0 if recipe["amp_level"] == cure else Breaks(), job)
    assert {(plan.recipe["loss_scale"], plan.recipe["overflow_mode"]) for plan in plans(study)} == {(1, None)}
    assert cure or f"cannot help a job in {dtype}" in " ".join(study.verdict.next_steps)


def test_a_bf16_job_tries_all_switches_before_the_control_and_then_halves_them():
    names = tuple("abcdefgh")
    job = problem({"switches": ()}, SPACE | {"switches": Subset(names)}, dtype="bf16")
    study = solve(lambda recipe, seed: 0 if "f" in recipe["switches"] else Breaks(), job)
    assert (plans(study)[1].recipe["switches"], changes(study)) == (names, {"switches": ("f",)})
    assert len(plans(study, Purpose.SHRINK)) <= 6 and all(plan.until for plan in plans(study, Purpose.SHRINK))


def test_the_sampler_finds_two_knobs_that_matter_only_together():
    job = problem({"a": 0, "b": 0}, {"a": Choices((0, 1, 2)), "b": Choices((0, 1, 2))})
    study = solve(lambda recipe, seed: 0 if (recipe["a"], recipe["b"]) == (2, 1) else 5, job)
    assert changes(study) == {"a": 2, "b": 1}
    assert plans(study, Purpose.EXPLORE)


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_a_stock_samplers_pass_is_shrunk_and_confirmed(sampler):
    study = solve(lambda recipe, seed: 0 if pins(recipe, "Gelu") else Breaks(), problem(sampler=sampler))
    assert (study.verdict.kind, changes(study)) == ("recovered", {"fp32_ops": ("Gelu",)})
    assert plans(study)[1].purpose is Purpose.EXPLORE


def test_a_config_that_crashes_is_followed_by_the_control():
    study = solve(lambda recipe, seed: 0 if recipe["amp_level"] != "O2" else REFUSED)
    assert plans(study)[1].purpose is Purpose.CONTROL
    assert changes(study) == {"amp_level": "O1"}


def test_a_control_that_runs_out_of_memory_gives_way_to_the_next_safest():
    study = solve(lambda r, seed: REFUSED if r["amp_level"] == "O0" else 0 if pins(r, "Mul") else Breaks())
    assert changes(study) == {"fp32_ops": ("Mul",)}


def test_other_amp_levels_are_read_safest_first():
    job = problem({"amp_level": "fp16"}, {"amp_level": Choices(("fp32", "bf16", "fp16"))})
    study = solve(lambda recipe, seed: Breaks() if recipe["amp_level"] == "fp16" else 0, job)
    assert plans(study, Purpose.CONTROL)[0].recipe["amp_level"] == "fp32"
    assert changes(study) == {"amp_level": "bf16"}


def test_a_run_that_the_user_paid_for_is_not_repeated_and_never_confirms():
    job = problem()
    failed = tried(-1, job.start, Outcome(Ending.FINISHED, 70.0, cost=Cost(1000)))
    passed = tried(-2, job.start | {"loss_scale": 128}, Outcome(Ending.FINISHED, 80.0))
    study = solve(lambda recipe, seed: 0 if recipe["loss_scale"] == 128 else 10, job, (failed, passed))
    assert changes(study) == {"loss_scale": 128}
    assert [plan.purpose for plan in plans(study)] == [Purpose.CONFIRM] * 3


def test_runs_from_a_checkpoint_reject_but_never_pass():
    def truth(recipe, seed):
        return Breaks(600) if not pins(recipe, "Add") else 0 if pins(recipe, "Mul") else Breaks(900)

    study = solve(truth, problem(checkpoint_until=700))
    assert (study.verdict.kind, changes(study)) == ("recovered", {"fp32_ops": ("Add", "Mul")})
    assert (plans(study)[0].from_checkpoint, plans(study)[0].until) == (True, 700)
    assert not any(plan.from_checkpoint or plan.until for plan in plans(study, Purpose.CONFIRM))


def test_not_recovered_comes_early_and_says_what_was_ruled_out():
    study = solve(lambda recipe, seed: 4 + abs(math.log(recipe["lr"] / 0.01)))
    verdict = study.verdict
    assert verdict.kind == "not-recovered"
    assert verdict.recipe["lr"] == 0.01
    assert "full fp32" in verdict.ruled_out[0]
    assert any("lr=0.003" in line for line in verdict.ruled_out) and any(
        "lr=0.03" in line for line in verdict.ruled_out
    )
    assert any("910" in step for step in verdict.next_steps)
    assert len(plans(study)) <= 10
