import math
from dataclasses import replace
from itertools import product

import pytest

from autotune import audit, scoring
from autotune.core.curve import Curve
from autotune.core.decisions import Verdict
from autotune.core.findings import NON_FINITE, Finding
from autotune.core.problem import Problem
from autotune.core.recipe import FULL_PRECISION, Recipe
from autotune.core.reference import Reference
from autotune.core.space import Choices
from autotune.core.trial import Ending, FileUse, Outcome, Plan, Purpose, Trial

START = Recipe({"lr": 1})


def training(steps=1000, pace=250, first=20, every=20, scale=1.0, done=0, stated=None):
    """Loss and accuracy approach their limits at `pace`, from where `done` steps had left them."""
    left = {step: math.exp(-(step + done) / pace) for step in range(first, steps + 1, every)}
    loss = tuple((step, scale * (0.3 + 2 * share)) for step, share in left.items())
    return Curve(loss, tuple((step, 91 - 80 * share) for step, share in left.items() if step % 100 == 0), steps=stated)


def run(metric, curve=None, seed=None, ending=Ending.FINISHED, **facts):
    curve = curve or replace(training(), metric=((1000, metric),))
    return Plan(START, seed, Purpose.BASELINE, ""), Outcome(ending, metric, curve=curve, **facts)


def facts_of(reference, *runs, steps=None):
    history = tuple(Trial(number, *each) for number, each in enumerate(runs))
    return audit.Facts(Problem(reference, START, {}, steps=steps), history, value_is_logged=bool(reference.curves))


def broken(reference, *runs, **more):
    facts = facts_of(reference, *runs, **more)
    return next((name for name, check in audit.PREMISES.items() if check(facts)), None)


@pytest.mark.parametrize(
    ("metric", "mode", "value", "tolerance", "score", "premise"),
    [
        ("acc", "max", 0.783, 0.005, 61.2, "units"),
        ("err", "min", 0.8, 0.1, 45, None),
        ("wer", "min", 8, 0.5, 0.12, "units"),
        ("acc", "max", 0.783, 0.005, 10.0, "high-score"),
        ("acc", "max", 90, 1, 100, "high-score"),
        ("val_loss", "max", 0.5, 0.02, 0.56, "mode"),
        ("top1", "min", 90, 1, 85, "mode"),
        ("acc", "max", 78.3, 0.3, 83, None),
        ("acc", "max", 78.3, 0.5, 0.1, None),
        ("acc", "max", 99.2, 0.1, 100, None),
        ("val_loss", "min", 0.02, 0.005, 2.3, None),
        ("val_loss", "max", 0.5, 0.02, 0.51, None),
        ("neg_mse", "max", -0.5, 0.02, -0.45, None),
        ("err", "min", 0, 0.5, 0, None),
    ],
)
def test_a_score_is_held_against_the_references_quantity(metric, mode, value, tolerance, score, premise):
    assert broken(Reference(metric, mode, (value,), tolerance), run(score)) == premise


def test_a_model_at_chance_is_not_taken_for_a_fraction():
    flat = Curve(tuple((step, 5.3) for step in range(40)), ((39, 0.5),))
    assert broken(Reference("acc", "max", (60,), 1), run(0.5, flat)) is None


def test_a_low_score_is_a_fraction_once_it_has_improved_or_other_runs_agree():
    reference = Reference("acc", "max", (78.3,), 0.5)
    assert broken(reference, run(0.612, replace(training(), metric=((100, 0.2), (1000, 0.612))))) == "units"
    assert broken(reference, run(0.9)) is None  # only its evaluation may be broken, and at chance
    assert broken(Reference("wer", "min", (0.08,), 0.005), run(8.1), run(9), run(12)) == "units"
    assert broken(reference, run(0.6), run(0.7), run(0.78)) == "units"
    assert audit.audited(facts_of(reference, run(0.78)), Verdict("not-recovered", START, "")).kind == "inconclusive"


def logged(curve, mode="max", metric="acc"):
    return Reference(metric, mode, (curve.metric[-1][1],), 1, curves=(curve,))


def test_the_references_own_log_can_break_a_premise_before_any_run():
    assert broken(logged(training(), "min", "quality")) == "mode"
    assert broken(logged(training(440, stated=1000))) == "reference-length"
    assert broken(logged(replace(training(440), epochs=(4, 10)))) == "reference-length"
    stopped_early = logged(training(800, pace=50, stated=2000))
    assert broken(stopped_early) is None
    assert "800 of 2000" in audit.warnings(facts_of(stopped_early))[0]


@pytest.mark.parametrize(
    ("theirs", "ours", "steps", "premise"),
    [
        (training(400), training(), 1000, "schedule"),
        (training(), training(200), 200, "schedule"),
        (training(500, pace=125), training(), 1000, None),  # twice the batch
        (training(400), training(), None, "high-score"),
        (training(600, pace=50), training(pace=50), 1000, None),
    ],
)
def test_lengths_may_differ_unless_one_run_is_the_start_of_the_other(theirs, ours, steps, premise):
    reference = logged(theirs)
    found = broken(
        replace(reference, values=(reference.value - 5 * (steps is None),)), run(ours.metric[-1][1], ours), steps=steps
    )
    assert found == premise


SAVES = FileUse(written=("/w/ckpt-40.pt",))
LOADS = FileUse(("/w/ckpt-80.pt",), ("/w/ckpt-40.pt",), ("/w/ckpt-40.pt",))


@pytest.mark.parametrize(
    ("second", "files", "premise"),
    [
        (training(done=1000), FileUse(), "independence"),
        (training(first=620), FileUse(), "independence"),
        (training(), LOADS, "independence"),
        (training(), replace(LOADS, written=()), None),
        (training(), replace(LOADS, read_first=()), None),
        (training(scale=0.15), FileUse(), None),
        (training(pace=100), FileUse(), None),
    ],
)
def test_a_trial_may_not_begin_where_another_ended(second, files, premise):
    runs = run(70, training(), files=SAVES), run(70, second, files=files)
    assert broken(Reference("acc", "max", (90,), 1), *runs) == premise


def with_first_loss(curve, loss):
    return replace(curve, loss=((curve.loss[0][0], loss), *curve.loss[1:]))


@pytest.mark.parametrize(
    "files",
    [
        FileUse(("/w/runs/2.json",), ("/w/runs/1.json",), ("/w/runs/1.json",)),
        FileUse((), ("/w/cache/model.safetensors",), ("/w/cache/model.safetensors",)),
    ],
)
@pytest.mark.parametrize(
    ("second", "premise"),
    [(training(done=1000), "independence"), (training(pace=20), None), (with_first_loss(training(), 0.9), None)],
)
def test_a_file_that_may_be_no_checkpoint_needs_more_than_a_low_first_loss(files, second, premise):
    first = run(70, training(), files=FileUse(written=files.read))
    assert (
        broken(Reference("acc", "max", (90,), 1), first, run(None, second, ending=Ending.CUT_SHORT, files=files))
        == premise
    )


def test_a_trainer_that_reads_a_record_of_every_past_run_may_learn_fast():
    records = [f"/w/runs/{number}.json" for number in range(3)]
    files = [FileUse((path,), tuple(records[:at]), tuple(records[:at])) for at, path in enumerate(records)]
    runs = [run(70, training(pace=pace), files=each) for pace, each in zip((250, 250, 2), files, strict=True)]
    last = runs[2][0], replace(runs[2][1], ending=Ending.CUT_SHORT)
    assert broken(Reference("acc", "max", (90,), 1), *runs[:2], last) is None


def test_a_run_that_starts_below_a_broken_one_and_learns_far_more_has_not_resumed():
    stuck = replace(training(), loss=tuple((step, loss + 3) for step, loss in training(scale=2).loss))
    files = FileUse(("/w/runs/2.json",), ("/w/runs/1.json",), ("/w/runs/1.json",))
    runs = run(70, stuck, files=FileUse(files.read)), run(70, training(), files=files)
    assert broken(Reference("acc", "max", (90,), 1), *runs) is None


@pytest.mark.parametrize(
    ("level", "kind"),
    [*product([*FULL_PRECISION, "bf16", "bfloat16"], ["not-recovered"]), *product(["O2", "float16"], ["inconclusive"])],
)
def test_a_loss_scale_needs_to_show_an_effect_only_in_fp16(level, kind):
    start = Recipe({"amp_level": level, "loss_scale": 1, "lr": 1})
    plans = [Plan(start | change, 1, Purpose.BASELINE, "") for change in ({}, {"loss_scale": 1024}, {"lr": 2})]
    outcomes = [run(80)[1], run(80)[1], run(81, training(pace=200))[1]]
    space = {"loss_scale": Choices((1, 1024)), "lr": Choices((1, 2))}
    problem = Problem(Reference("acc", "max", (90,), 1), start, space)
    facts = audit.Facts(problem, tuple(map(Trial, range(3), plans, outcomes)))
    assert audit.audited(facts, Verdict("not-recovered", start, "")).kind == kind


def test_equal_curves_on_other_seeds_or_a_failure_on_the_users_own_undo_a_recovery():
    reference, recovered = Reference("acc", "max", (90,), 1), Verdict("recovered", START, "")

    def kind(*runs):
        return audit.audited(facts_of(reference, *runs), recovered).kind

    other = replace(training(pace=251), metric=((1000, 90),))
    assert kind(run(90, seed=1), run(90, seed=2)) == "inconclusive"
    assert kind(run(90, seed=1), run(90, other, seed=2)) == "recovered"
    assert kind(run(90, seed=1), run(90.1, seed=2)) == "recovered"
    nan = run(None, training(), ending=Ending.DIVERGED, findings=(Finding(NON_FINITE, 9, "The loss is nan."),))
    assert kind(nan, run(90, other, seed=2)) == "inconclusive"


@pytest.mark.parametrize(
    ("evaluated", "is_missing"),
    [
        ([250, 500, 750], True),
        ([0], True),
        ([500], True),
        ([300, 600, 900], False),
        ([0, 250, 500, 750], False),
        ([100, 200, 400, 800], False),
        ([1000], False),
    ],
)
def test_the_last_evaluation_is_missing_only_if_one_was_due(evaluated, is_missing):
    curve = replace(training(), metric=tuple((step, 90) for step in evaluated))
    assert (scoring.score(curve, Reference("acc", "max", (90,), 1)) is None) == is_missing


def test_a_reference_that_evaluates_at_both_ends_shows_that_the_last_evaluation_was_due():
    ours, theirs = (
        replace(training(), metric=tuple((step, 90) for step in range(0, end, 250))) for end in (1000, 1001)
    )
    assert scoring.score(ours, Reference("acc", "max", (90,), 1, curves=(ours,))) == 90
    assert scoring.score(ours, Reference("acc", "max", (90,), 1, curves=(theirs,))) is None


@pytest.mark.parametrize(("value", "take", "score"), [(0.5, "last", None), (0.5, "best", 0.7), (0.01, "last", 0)])
def test_a_zero_far_below_the_reference_is_no_score(value, take, score):
    curve = replace(training(), metric=((500, 0.7), (1000, 0.0)))
    assert scoring.score(curve, Reference("val_loss", "min", (value,), 0.02, take)) == score
