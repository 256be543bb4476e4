"""A made-up training job whose truth a test states in one function, for the real search to work on."""

import random
from dataclasses import dataclass, replace

from autotune.core.curve import Curve
from autotune.core.findings import NON_FINITE, PRECISION_ERROR, Finding
from autotune.core.problem import Budget, Problem
from autotune.core.recipe import Recipe
from autotune.core.reference import Reference
from autotune.core.space import Choices, Subset
from autotune.core.trial import Cost, Ending, Outcome, Plan, Purpose, Trial
from benchmarks.simulation import simulate

STEPS = 1000
OPS = ("Conv", "Dense", "Gelu", "Pool", "Add", "Mul")
START = {"amp_level": "O2", "fp32_ops": (), "loss_scale": 1, "lr": 0.01, "warmup": 0}
SPACE = {
    "amp_level": Choices(("O0", "O1", "O2", "O3")),
    "fp32_ops": Subset(OPS),
    "loss_scale": Choices((1, 128, 8192, "dynamic")),
    "lr": Choices((0.001, 0.003, 0.01, 0.03, 0.1)),
    "warmup": Choices((0, 5)),
}


@dataclass(frozen=True)
class Breaks:
    step: int = 40
    kind: str = NON_FINITE


REFUSED = object()
THREE_SEEDS = Reference("accuracy", "max", (79.85, 80.0, 80.15), 1.0)


def problem(start=(), space=SPACE, trials=40, **fields):
    reference = Reference("accuracy", "max", (80.0,), 1.0)
    made = Problem(reference, Recipe(START | dict(start)), space, Budget(trials), steps=STEPS)
    return replace(made, **fields)


def pins(recipe, *needed):
    return recipe["amp_level"] == "O0" or set(needed) <= set(recipe["fp32_ops"] or ())


def trainer(truth, noise=0.1, probe=None):
    """`truth(recipe, seed)` gives the shortfall in tolerances, Breaks or REFUSED. An hour is a full run."""
    dice = random.Random(0)

    def train(plan):
        fate, last = truth(plan.recipe, plan.seed), min(plan.until or STEPS, STEPS)
        if fate is REFUSED:
            return Outcome(Ending.INVALID)
        reading = (probe(plan) if callable(probe) else probe) if plan.probe else None
        if reading and reading.has_fault and plan.most_error is not None:
            is_stopped = max(reading.gradient_error or 0, reading.lost_updates or 0) > plan.most_error
            fate = Breaks(reading.step, PRECISION_ERROR) if is_stopped else fate
        breaks = isinstance(fate, Breaks) and fate.step <= last
        last = fate.step if breaks else last
        loss = tuple((step, 1 / step + dice.random() / 1e4) for step in range(10, last + 1, 10))
        facts = {"cost": Cost(last, 3.6 * last, 1), "curve": Curve(loss), "probe": reading}
        if breaks:
            return Outcome(Ending.DIVERGED, findings=(Finding(fate.kind, fate.step, "It broke."),), **facts)
        if last < STEPS:
            return Outcome(Ending.CUT_SHORT, **facts)
        return Outcome(Ending.FINISHED, 80 - fate + dice.gauss(0, noise), **facts)

    return train


def solve(truth, job=None, history=(), **options):
    return simulate(job or problem(), trainer(truth, **options), history)


def changes(study):
    return {change.knob: change.after for change in study.verdict.changes}


def plans(study, purpose=None):
    return [trial.plan for trial in study.history if trial.number >= 0 and purpose in (None, trial.plan.purpose)]


def tried(number, recipe, outcome):
    return Trial(number, Plan(recipe, None, Purpose.TRIED, "your own run"), outcome)
