"""Long op lists: how many trials it takes to find two culprits, when one outcome in twenty is wrong.

python -m benchmarks.op_lists [--studies 100]
"""

from __future__ import annotations

import argparse
import random
from dataclasses import dataclass
from statistics import fmean

from autotune import search
from autotune.core import findings
from autotune.core.findings import Finding
from autotune.core.probe import Probe, Suspect
from autotune.core.problem import Budget, Problem
from autotune.core.recipe import Recipe
from autotune.core.reference import Reference
from autotune.core.space import Choices, Subset
from autotune.core.trial import Cost, Ending, Outcome, Plan, Purpose
from benchmarks.simulation import Study, simulate

STEPS, FAULT_AT = 1000, 40
REFERENCE = Reference("accuracy", "max", (80.0,), 1.0)


@dataclass(frozen=True)
class Found:
    is_exact: bool
    trials: int  # all but the first and the confirming ones
    lists: int  # of those, the tests of an op list
    short: int
    full_runs: float


def _probe(names: tuple[str, ...], culprits: list[str], kind: str, dice: random.Random) -> Probe:
    """A right probe blames the culprits and one bystander; a wrong one blames three bystanders."""
    bystanders = dice.sample([name for name in names if name not in culprits], 3)
    blamed = bystanders if kind == "wrong" else dice.sample([*culprits, bystanders[0]], len(culprits) + 1)
    rest = (Suspect(name, 0.0, "") for name in names if name not in blamed)
    return Probe((*(Suspect(name, 2.0, "overflows") for name in blamed), *rest), faulty=tuple(blamed))


def study_of(
    count: int, seed: int, *, culprits: int = 2, flipped: float = 0.05, probe: str | None = None
) -> tuple[Problem, Study, list[str]]:
    """The first run and the confirming ones are never flipped: a seed that diverges there is a real failure."""
    dice, names = random.Random(seed), tuple(f"op{i}" for i in range(count))
    needed = dice.sample(names, culprits)
    ranking = _probe(names, needed, probe, dice) if probe else None

    def train(plan: Plan) -> Outcome:
        pins = plan.recipe["fp32_ops"]
        is_safe = plan.recipe["amp_level"] == "O0" or (isinstance(pins, tuple) and set(needed) <= set(pins))
        is_flipped = plan.purpose not in (Purpose.BASELINE, Purpose.CONFIRM) and dice.random() < flipped
        if is_safe == is_flipped:
            found = (Finding(findings.NON_FINITE, FAULT_AT, "The loss is NaN."),)
            return Outcome(
                Ending.DIVERGED, None, found, Cost(FAULT_AT, FAULT_AT), probe=ranking if plan.probe else None
            )
        if plan.until:
            return Outcome(Ending.CUT_SHORT, cost=Cost(plan.until, plan.until))
        return Outcome(Ending.FINISHED, dice.gauss(80, 0.2), cost=Cost(STEPS, STEPS))

    space = {"amp_level": Choices(("O0", "O2")), "fp32_ops": Subset((), auto=True) if probe else Subset(names)}
    start = Recipe({"amp_level": "O2", "fp32_ops": ()})
    problem = Problem(REFERENCE, start, space, Budget(trials=100), seed=seed, steps=STEPS)
    return problem, simulate(problem, train), needed


def hunt(count: int, seed: int, *, culprits: int = 2, flipped: float = 0.05, probe: str | None = None) -> Found:
    problem, study, needed = study_of(count, seed, culprits=culprits, flipped=flipped, probe=probe)
    searching = [trial for trial in study.history if trial.plan.purpose not in (Purpose.BASELINE, Purpose.CONFIRM)]
    changes = study.verdict.recipe.changes_from(problem.start)
    return Found(
        study.verdict.kind == "recovered" and list(changes) == ["fp32_ops"] and set(changes["fp32_ops"]) == set(needed),
        len(searching),
        sum(bool(trial.plan.recipe["fp32_ops"]) for trial in searching),
        sum(trial.outcome is not None and trial.outcome.ending is not Ending.FINISHED for trial in searching),
        search.spent(problem, study.history).full_runs,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=100)
    parser.add_argument("--sizes", type=int, nargs="+", default=[16, 64, 640])
    parser.add_argument("--probe", choices=["right", "wrong"])
    args = parser.parse_args()
    print("| Candidates | Exact | In 24 list tests | In 24 trials | Trials, mean | Short | Full runs |")
    print("| --- " * 7 + "|")
    for count in args.sizes:
        found = [hunt(count, seed, probe=args.probe) for seed in range(args.studies)]
        print(
            f"| {count} | {fmean(f.is_exact for f in found):.0%} "
            f"| {fmean(f.is_exact and f.lists <= 24 for f in found):.0%} "
            f"| {fmean(f.is_exact and f.trials <= 24 for f in found):.0%} | {fmean(f.trials for f in found):.1f} "
            f"| {sum(f.short for f in found) / sum(f.trials for f in found):.0%} "
            f"| {fmean(f.full_runs for f in found):.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
