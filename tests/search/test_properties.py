"""What must hold whatever the space, the budget and the trainer do."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from autotune import search
from autotune.core.space import Choices, Range, Subset
from autotune.core.trial import Ending, Purpose
from autotune.study.sampling import params_of
from tests.search.world import REFUSED, SPACE, START, THREE_SEEDS, Breaks, plans, problem, solve

KNOBS = {
    "amp_level": ([SPACE["amp_level"], Choices(("fp32", "bf16")), Choices(("O3",))], ["O0", "O2", None]),
    "fp32_ops": ([Subset(("a", "a.b", "c")), Subset((), auto=True), Choices(((), ("a",)))], [(), ("c", "z"), None]),
    "loss_scale": ([SPACE["loss_scale"], Range(1, 65536, log=True), Choices((0, 8))], [1, "dynamic", 3.5, None]),
    "loss_scale_window": ([Range(10, 2000, integer=True)], [None, 5]),
    "drop_overflow": ([Choices((True, False))], [False, None]),
    "lr": ([SPACE["lr"], Range(1e-5, 1, log=True), Range(0, 1), Choices((0, "auto"))], [0.01, 7, 0, None]),
    "warmup": ([Range(0, 3, integer=True), Choices((5,))], [0, None]),
    "other": ([Choices((None, "x", 1.5)), Range(-1, 1), Subset(("p", "q"))], [None]),
}


@st.composite
def problems(draw):
    knobs = draw(st.lists(st.sampled_from(list(KNOBS)), unique=True))
    space = {knob: draw(st.sampled_from(KNOBS[knob][0])) for knob in knobs}
    start = {knob: draw(st.sampled_from(KNOBS[knob][1])) for knob in knobs}
    salt = draw(st.integers(0, 3))
    return problem(
        start,
        space,
        trials=draw(st.integers(1, 25)),
        sampler=draw(st.sampled_from(["guided", "guided", "random"])),
        confirm_runs=draw(st.sampled_from([None, None, None, 3, 0, 2, 4])),
        reference=draw(st.sampled_from([THREE_SEEDS, problem().reference])),
        has_seed_knob=draw(st.sampled_from([True, True, False])),
        own_seed=draw(st.integers(0, 3)),
        parallel=draw(st.sampled_from([1, 1, 3])),
        steps=draw(st.sampled_from([1000, None])),
        checkpoint_until=draw(st.sampled_from([None, None, 100])),
        forbids=lambda r: "no" if salt and r != START | start and random.Random(f"{salt}{r}").random() < 0.2 else None,
    )


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(problems(), st.integers(0, 10**6), st.floats(0, 1))
def test_every_search_ends_within_its_budget_with_an_honest_verdict(job, world, kindness):
    def truth(recipe, seed):
        dice = random.Random(f"{world}{recipe}")
        fate = 0 if dice.random() < kindness else dice.choice([Breaks(), Breaks(500), REFUSED, 0.9, 1.2, 6])
        return Breaks(300) if fate == 0 and random.Random(f"{world}{recipe}{seed}").random() < 0.1 else fate

    study = solve(truth, job, noise=0.2)
    verdict, history = study.verdict, study.history
    assert search.spent(job, history).trials <= job.budget.trials
    assert search.next_move(job, history) == verdict
    assert search.outline(job, history) and isinstance(search.known(job, history), tuple)
    assert plans(study)[0].seed is None
    for plan in plans(study):
        assert plan.seed not in (0, job.own_seed)
        assert plan.recipe == job.start or not job.forbids(plan.recipe)
        assert plan.recipe.changes_from(job.start).keys() <= job.space.keys()
        params, distributions = params_of(plan.recipe, job)
        assert all(d._contains(d.to_internal_repr(params[name])) for name, d in distributions.items())
    if verdict.kind == "recovered":
        runs = [history[number] for number in verdict.confirming]
        short = [history[number] for number in verdict.short_confirming]
        assert len({run.plan.seed for run in runs + short} - {None}) == len(runs + short)
        counts_baseline = verdict.recipe == job.start and job.confirm_runs is None and job.reference == THREE_SEEDS
        assert len(runs) + counts_baseline >= 3 and not short  # No probe has seen a fault here.
        assert verdict.model_trial in verdict.confirming
        for run in runs:
            assert (run.plan.recipe, run.outcome.ending, run.plan.until) == (verdict.recipe, Ending.FINISHED, None)
            earlier = [trial.plan for trial in history[: run.number] if trial.plan.seed == run.plan.seed]
            assert all(plan.purpose is Purpose.CONFIRM and plan.recipe == verdict.recipe for plan in earlier)
    if verdict.has_answer:
        assert any(t.plan.recipe == verdict.recipe and job.reference.is_met_by(t.outcome.metric) for t in history)
