"""Under attach, the search acts on what the process shows."""

from dataclasses import replace
from fnmatch import fnmatchcase

import pytest

from autotune import search
from autotune.core.attach import AttachReport, Observed
from autotune.core.decisions import Wait
from autotune.core.findings import LOSS_RISE
from autotune.core.probe import Probe, Suspect
from autotune.core.recipe import Recipe
from autotune.core.space import Choices, Range, Subset
from autotune.core.trial import Ending, Outcome, Plan, Purpose, Trial
from autotune.search.space import repeated_modules
from benchmarks.simulation import simulate
from tests.search.world import STEPS, THREE_SEEDS, Breaks, changes, plans, problem, solve, trainer, tried

BLOCKS = [f"blocks.{i}" for i in range(4)]
NORMS, DENSE = ([f"{block}.{part}" for block in BLOCKS] for part in ("norm", "fc"))
MODULES = ["embed", *BLOCKS, *NORMS, *DENSE, "head"]
START = {"amp_level": "O1", "fp32_ops": (), "loss_scale": 1, "lr_factor": 1, "warmup": 0}
SPACE = {
    "amp_level": Choices(("O0", "O1")),
    "fp32_ops": Subset((), auto=True),
    "loss_scale": Choices((1, 128, 1024, 65536, "dynamic")),
    "lr_factor": Range(0.1, 3, log=True),
    "warmup": Choices((0, 100)),
}
NAN = Breaks()
JOB = replace(problem(space=SPACE, attached=(*SPACE, "seed")), start=Recipe(START))


def probe_of(*faulty, scale=None):
    ranking = (Suspect(name, 2.0 * (name in faulty), "overflows") for name in dict.fromkeys([*faulty, *MODULES]))
    return Probe(tuple(ranking), scale, scale, faulty)


def needing(*modules, fault=NAN, scale=1):
    def truth(recipe, seed):
        pins = [pattern for pin in recipe["fp32_ops"] for pattern in (pin, f"{pin}.*")]
        if recipe["amp_level"] == "O0":
            return 0
        if not all(any(fnmatchcase(module, pin) for pin in pins) for module in modules):
            return fault
        return 0 if recipe["loss_scale"] == "dynamic" or recipe["loss_scale"] >= scale else 20

    return truth


@pytest.mark.parametrize(
    ("truth", "probe", "answer"),
    [
        (needing("head"), probe_of("head"), {"fp32_ops": ("head",)}),
        (needing("head", fault=20), probe_of("head"), {"fp32_ops": ("head",)}),
        (needing("head", fault=Breaks(600, LOSS_RISE)), probe_of("head"), {"fp32_ops": ("head",)}),
        (needing("head"), probe_of("head", "embed", DENSE[0]), {"fp32_ops": ("head",)}),
        (needing("head"), probe_of("head", "embed", DENSE[0], NORMS[1]), {"fp32_ops": ("head",)}),
        (needing("head", DENSE[0]), probe_of("embed", "head", DENSE[0]), {"fp32_ops": ("head", DENSE[0])}),
        (needing("head"), probe_of("embed", "head"), {"fp32_ops": ("head",)}),
        (needing("embed", DENSE[3]), probe_of("embed", DENSE[3]), {"fp32_ops": ("embed", DENSE[3])}),
        (needing(*NORMS), probe_of(*NORMS[1:]), {"fp32_ops": ("blocks.*.norm",)}),
        (needing(*NORMS), probe_of(NORMS[3]), {"fp32_ops": ("blocks.*.norm",)}),
        (needing(scale=128), probe_of(scale=2048), {"loss_scale": 1024}),
        (needing(scale=128), probe_of("head", scale=2048), {"loss_scale": 1024}),
        (needing("head", scale=128), probe_of("head", scale=2048), {"fp32_ops": ("head",), "loss_scale": 1024}),
    ],
)
def test_a_pin_or_a_scale_costs_at_most_four_and_a_half_runs_and_eight_trials(truth, probe, answer):
    study = solve(truth, JOB, probe=probe)
    spent = search.spent(JOB, study.history)
    assert (study.verdict.kind, changes(study)) == ("recovered", answer)
    assert spent.full_runs <= 4.5 and spent.trials <= 8
    assert not plans(study, Purpose.CONTROL)
    assert all("probe still finds" in caution for caution in study.verdict.cautions)  # This probe never changes.
    assert all("probe" in change.why and change.why.endswith(".") for change in study.verdict.changes)


LINE = "model.py:24"
SEEDED = replace(JOB, reference=THREE_SEEDS)


def proving(fix, watched=STEPS, **readings):
    """A probe that blames a line until the recipe has the fix, and otherwise watches so many steps."""

    def probe(plan):
        if not Recipe(fix).changes_from(plan.recipe):
            return replace(probe_of(), step=min(watched, plan.until or STEPS), gradient_error=0.01)
        return replace(probe_of(LINE), **{"fix": Recipe(fix), "step": 4, "gradient_error": 0.4} | readings)

    return probe


@pytest.mark.parametrize("listed", [Subset((), auto=True), Subset(("model", "head")), Subset(())])
@pytest.mark.parametrize(("was_tried", "error", "runs"), [(False, 0.4, 2.85), (True, 0.4, 1.86), (False, 1.0, 1.86)])
def test_the_probes_fix_is_the_answer_after_one_full_confirming_run(was_tried, error, runs, listed):
    job = replace(SEEDED, space=SPACE | {"fp32_ops": listed})
    history = (tried(-1, job.start, Outcome(Ending.FINISHED, 60.0)),) * was_tried
    study = solve(needing(LINE, fault=20), job, history, probe=proving({"fp32_ops": [LINE]}, gradient_error=error))
    assert (study.verdict.kind, changes(study)) == ("recovered", {"fp32_ops": (LINE,)})
    assert (len(study.verdict.confirming), study.verdict.changes[0].action) == (1, f"run {LINE} in fp32")
    assert search.spent(job, study.history).full_runs <= runs
    assert any("not run to its end" in caution for caution in study.verdict.cautions) == (error == 1)


@pytest.mark.parametrize("flaw", ["watched only the start", "saw the fault late", "still blames a line"])
def test_three_full_runs_confirm_where_the_probes_evidence_falls_short(flaw):
    fix = {"fp32_ops": [LINE]}
    probe = {
        "watched only the start": proving(fix, watched=4),
        "saw the fault late": proving(fix, step=700),
        "still blames a line": lambda plan: replace(proving(fix)(plan), faulty=(LINE,)),
    }[flaw]
    verdict = solve(needing(LINE, fault=20), SEEDED, probe=probe).verdict
    assert (verdict.kind, len(verdict.confirming)) == ("recovered", 3)


@pytest.mark.parametrize("fix", [Recipe({"amp_level": "O1"}), None])
def test_lost_updates_get_master_weights_and_neither_a_pin_nor_a_scale(fix):
    def with_fix(probe):
        return replace(probe, fix=probe.fix and fix)

    job = replace(SEEDED, start=JOB.start | {"amp_level": "O3"})
    seen = AttachReport(observed=Observed("torch", job.start, amp_dtype="bf16", half_weights=True))
    probe = proving({"amp_level": "O1"}, lost_updates=0.6)
    train = trainer(lambda r, seed: 20 * (r["amp_level"] == "O3"), probe=lambda plan: with_fix(probe(plan)))
    study = simulate(job, lambda plan: replace(train(plan), attach=seen))
    assert {plan.recipe for plan in plans(study)[1:]} == {job.start | {"amp_level": "O1"}}
    assert study.verdict.changes[0].action == "keep fp32 master weights"


@pytest.mark.parametrize("sampler", ["guided", "tpe", "random"])
@pytest.mark.parametrize("knobs", [("lr_factor", "loss_scale"), ("lr_factor", "warmup")])
def test_with_no_control_on_offer_no_sampler_picks_another_lr_for_a_fault_that_has_no_fix(knobs, sampler):
    job = replace(JOB, space={knob: SPACE[knob] for knob in knobs}, sampler=sampler)
    study = solve(lambda recipe, seed: 0 if recipe["lr_factor"] < 0.6 else NAN, job, probe=probe_of(LINE))
    assert {(plan.recipe["lr_factor"], plan.recipe["warmup"]) for plan in plans(study)} == {(1, 0)}
    assert any("could only mask the fault" in step for step in study.verdict.next_steps)


def test_another_lr_is_offered_once_the_probe_has_seen_its_fault_cured():
    job = replace(JOB, space={knob: SPACE[knob] for knob in ("lr_factor", "loss_scale")})
    study = solve(
        lambda r, seed: NAN if r["loss_scale"] != 1024 else 20 * (r["lr_factor"] > 0.6),
        job,
        probe=proving({"loss_scale": 1024}),
    )
    assert set(changes(study)) == {"loss_scale", "lr_factor"}


def test_a_fault_that_the_score_does_not_show_is_still_told():
    suspect = Suspect(LINE, 40, "It differs from the CPU.", kind="kernel", error=1, inputs="gelu.pt")
    study = solve(lambda recipe, seed: 0, SEEDED, probe=Probe((suspect,), faulty=(LINE,)))
    told = f"The probe still finds a fault on {LINE}: It differs from the CPU. Its inputs are in gelu.pt."
    assert (changes(study), study.verdict.cautions, len(study.verdict.confirming)) == ({}, (told,), 3)
    assert told in search.known(SEEDED, study.history[:1])


def test_a_nan_that_fp32_has_too_does_not_bar_another_lr():
    probe = Probe((Suspect(LINE, 20, "is NaN in fp32 too", kind="kernel"),), faulty=(LINE,))
    job = replace(JOB, space={"lr_factor": SPACE["lr_factor"]})
    assert "lr_factor" in changes(solve(lambda recipe, seed: 0 if recipe["lr_factor"] < 0.6 else NAN, job, probe=probe))


@pytest.mark.parametrize("level", ["O1", "O0"])
@pytest.mark.parametrize(("knob", "entry"), [("switches", "c"), ("cpu_ops", LINE), ("cpu_ops", "elsewhere")])
def test_a_wrong_kernel_gets_the_switches_and_then_the_cpu_but_no_scale_or_lr(knob, entry, level):
    def probe(plan):
        if entry in plan.recipe[knob]:
            return Probe((), step=plan.until or STEPS)
        return Probe((Suspect(LINE, 2, "differs", kind="kernel", error=1),), faulty=(LINE,), gradient_error=0.1)

    space = SPACE | {"switches": Subset(tuple("abcd")), "cpu_ops": Subset((), auto=True)}
    job = replace(SEEDED, start=JOB.start | {"amp_level": level, "switches": (), "cpu_ops": ()}, space=space)
    study = solve(lambda recipe, seed: 20 * (entry not in recipe[knob]), job, probe=probe)
    assert {(p.recipe["loss_scale"], p.recipe["lr_factor"], p.recipe["warmup"]) for p in plans(study)} == {(1, 1, 0)}
    assert changes(study) == ({} if entry == "elsewhere" else {knob: (entry,)})
    assert entry == "elsewhere" or search.spent(job, study.history).full_runs < 3.3


@pytest.mark.parametrize("knobs", [tuple(SPACE), ("lr_factor",)])
def test_another_lr_is_not_offered_while_the_probes_fault_is_unfixed(knobs):
    job = replace(JOB, space={knob: SPACE[knob] for knob in knobs})
    probe = proving({"fp32_ops": [LINE]})
    study = solve(lambda r, seed: 0 if r["amp_level"] == "O0" or r["lr_factor"] < 0.6 else NAN, job, probe=probe)
    assert {plan.recipe["lr_factor"] for plan in plans(study)} == {1}
    assert changes(study) == {"amp_level": "O0"} or "lies outside the search space" in study.verdict.next_steps[0]


def test_a_config_that_the_probe_ended_is_run_in_full_before_a_larger_change_is_sought():
    probe = proving({"fp32_ops": [LINE]}, gradient_error=1.0)
    study = solve(lambda recipe, seed: NAN if recipe["fp32_ops"] else 0, JOB, probe=probe)
    assert (study.verdict.kind, changes(study), plans(study, Purpose.CONTROL)) == ("recovered", {}, [])


def test_a_cure_that_the_probe_ended_is_run_in_full_before_the_search_gives_up():
    job = replace(JOB, space={"fp32_ops": Subset(())})
    probe = replace(probe_of(LINE), step=4, gradient_error=0.6)
    assert changes(solve(needing(LINE), job, probe=probe)) == {"fp32_ops": (LINE,)}


def test_a_pitfall_that_the_process_saw_is_cured_by_a_knob_that_no_target_names():
    seen = AttachReport(pitfalls={"the gradient is divided twice": Recipe({"optimizer_scale": 1})})
    train = trainer(lambda recipe, seed: 20 * ("optimizer_scale" not in recipe), probe=probe_of())
    study = simulate(JOB, lambda plan: replace(train(plan), attach=seen))
    assert changes(study) == {"optimizer_scale": 1} and len(plans(study)) == 5
    assert "divided twice" in study.verdict.changes[0].why


def test_a_late_faults_line_is_pinned_together_with_its_neighbour_that_is_near_the_limit():
    lines = (("a.py:5", 2.0, "a.py:loss"), ("a.py:4", 0.6, "a.py:loss"), ("a.py:9", 0.6, "a.py:main"))
    probe = Probe(tuple(Suspect(line, score, "", function=at) for line, score, at in lines), faulty=("a.py:5",))
    study = solve(needing("a.py:4", "a.py:5", fault=Breaks(800)), JOB, probe=replace(probe, step=800))
    assert plans(study)[1].recipe == study.verdict.recipe == JOB.start | {"fp32_ops": ["a.py:5", "a.py:4"]}


def test_a_late_fault_in_the_users_own_log_is_probed_where_it_strikes():
    failed = tried(-1, JOB.start, trainer(lambda recipe, seed: Breaks(600))(Plan(JOB.start, None, Purpose.TRIED, "")))
    study = solve(
        needing(LINE, fault=Breaks(600)),
        JOB,
        (failed,),
        probe=lambda plan: probe_of(LINE) if (plan.until or STEPS) > 600 and plan.recipe == JOB.start else probe_of(),
    )
    assert [plan.until for plan in plans(study, Purpose.BASELINE)] == [50, 720]
    assert (changes(study), plans(study, Purpose.CONTROL)) == ({"fp32_ops": (LINE,)}, [])


def test_a_fault_behind_the_first_is_named_by_the_probe_of_the_pinned_run():
    def train(plan):
        is_pinned = "embed" in plan.recipe["fp32_ops"]
        truth = needing("embed", "head", fault=Breaks(70 if is_pinned else 40))
        return trainer(truth, probe=probe_of("head" if is_pinned else "embed"))(plan)

    study = simulate(JOB, train)
    assert changes(study) == {"fp32_ops": ("embed", "head")}
    assert not plans(study, Purpose.CONTROL)


def test_too_large_a_scale_is_lowered_before_the_modules_that_it_ruins_are_pinned():
    def truth(recipe, seed):
        return 0 if recipe["loss_scale"] != 65536 or recipe["fp32_ops"] else NAN

    job = replace(JOB, start=JOB.start | {"loss_scale": 65536})
    assert changes(solve(truth, job, probe=probe_of("head", scale=256))) == {"loss_scale": 128}


def test_a_wrong_probe_is_overruled():
    assert changes(solve(needing("head"), JOB, probe=probe_of("embed"))) == {"fp32_ops": ("head",)}


def test_a_run_that_skips_updates_gets_another_scale_before_any_control():
    def train(plan):
        skips = plan.recipe["loss_scale"] == 65536
        outcome = trainer(lambda recipe, seed: 20 * skips, probe=probe_of())(plan)
        overflows = tuple((step, 5 * skips) for step, _ in outcome.curve.loss)
        return replace(outcome, curve=replace(outcome.curve, overflows=overflows))

    study = simulate(replace(JOB, start=JOB.start | {"loss_scale": 65536}), train)
    assert changes(study) == {"loss_scale": "dynamic"}
    assert search.spent(JOB, study.history).full_runs <= 4.5


def test_lr_factor_is_searched_as_the_learning_rate():
    study = solve(lambda recipe, seed: 0 if recipe["lr_factor"] < 0.6 else Breaks(), JOB, probe=probe_of())
    assert list(changes(study)) == ["lr_factor"]
    assert "lower LR" in plans(study, Purpose.REMEDY)[-1].why
    assert any("workaround" in caution for caution in study.verdict.cautions)


@pytest.mark.parametrize("was_tried", [False, True])
def test_only_the_users_config_runs_until_its_own_values_have_been_seen(was_tried):
    job = replace(JOB, start=JOB.start | {"amp_level": None, "loss_scale": None}, awaits_start=True, parallel=4)
    history = (tried(-1, job.start, Outcome(Ending.FINISHED, 70.0)),) * was_tried
    plan = search.next_move(job, history).plan
    assert (plan.recipe, plan.seed, plan.probe) == (job.start, None, True)
    assert search.next_move(job, (*history, Trial(0, plan))) == Wait()


def test_a_pattern_stands_only_for_modules_of_one_class_and_for_nothing_else():
    classes = {
        "a.0": "Linear",
        "a.1": "ReLU",
        "b.0.fc": "",
        "b.1.fc": "",
        "b.1.mlp.fc": "",
        "c.0.n.1": "",
        "c.1.n.1": "",
    }
    modules = [Suspect(path, 0, "", kind) for path, kind in classes.items()]
    assert repeated_modules(modules) == {"c.*.n.1": ["c.0.n.1", "c.1.n.1"]}


@pytest.mark.parametrize("faulty", [("head",), ()])
def test_no_fixed_scale_is_chosen_by_a_run_that_outlasts_only_a_dynamic_scales_collapse(faulty):
    def train(plan):
        outcome = trainer(needing("head", fault=Breaks(200, LOSS_RISE)), probe=probe_of(*faulty))(plan)
        is_falling = plan.recipe["amp_level"] != "O0" and "head" not in plan.recipe["fp32_ops"]
        scales = tuple((step, 1.0 if is_falling else 1024.0) for step, _ in outcome.curve.loss)
        return replace(outcome, curve=replace(outcome.curve, loss_scale=scales))

    study = simulate(replace(JOB, start=JOB.start | {"loss_scale": "dynamic"}, parallel=2), train)
    assert {plan.recipe["fp32_ops"] for plan in plans(study, Purpose.CONFIRM)} == {("head",)}
    assert not faulty or len(plans(study)) == 5
