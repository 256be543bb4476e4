"""How often a search ends in each verdict, by what is really wrong with the one recipe on offer.

python -m benchmarks.confirmation
"""

from __future__ import annotations

import argparse
import math
import random
import re
from dataclasses import dataclass, replace
from statistics import fmean

from autotune import search
from autotune.core.curve import Curve
from autotune.core.findings import LOSS_RISE, Finding
from autotune.core.probe import Probe
from autotune.core.problem import Problem
from autotune.core.recipe import Recipe
from autotune.core.reference import Reference
from autotune.core.space import Choices
from autotune.core.trial import Cost, Ending, Outcome, Plan
from benchmarks.simulation import Study, simulate

STEPS, EARLY, LATE = 1000, 100, 700
_SCATTER = 0.25  # of the logarithm of the step at which a run collapses


@dataclass(frozen=True)
class Case:
    """Shortfall and noise are in tolerances. A reference of one value is exact."""

    shortfall: float = 0
    noise: float = 1 / 3
    reference_seeds: int = 3
    fault_at: int | None = None  # where the user's config collapses; None if only its final score is far off
    collapses: float = 0  # the share of seeds on which the recipe collapses too
    collapses_at: int | None = None  # None is at any step
    is_probed: bool = False  # The probe finds the config's fault and its cure. It gives no warning of anything else.
    is_unchanged: bool = False  # The user's own config is the recipe on offer.


def _cases(name: str, base: Case) -> dict[str, Case]:
    cases = {
        f"{name}; noise {noise:.2f}, {seeds} reference seed{'s' * (seeds > 1)}; short by {shortfall}": replace(
            base, shortfall=shortfall, noise=noise, reference_seeds=seeds
        )
        for noise, seeds in ((1 / 3, 3), (1.0, 1), (1.0, 3))
        for shortfall in (0, 1.25, 2)
    }
    for share, words in ((1 / 2, "two"), (1 / 6, "six")) if base.fault_at else ():
        cases[f"{name}; returns on one seed in {words}"] = replace(base, collapses=share, collapses_at=base.fault_at)
    return cases | {f"{name}; one seed in six collapses at any step": replace(base, collapses=1 / 6)}


CASES = {
    **_cases("Final score only", Case()),
    **_cases("Early fault", Case(fault_at=EARLY)),
    **_cases("Late fault", Case(fault_at=LATE)),
    **_cases("Probed early fault", Case(fault_at=EARLY, is_probed=True)),
    **_cases("Unchanged config", Case(is_unchanged=True)),
}


def study_of(case: Case, dice: random.Random, confirm_runs: int | None = None) -> tuple[Problem, Study]:
    noise = case.noise if case.reference_seeds > 1 else 0
    reference = Reference("score", "max", tuple(dice.gauss(0, noise) for _ in range(case.reference_seeds)), 1.0)
    space = (
        {}
        if case.is_unchanged
        else {"fp32_ops": Choices((("line",),))}
        if case.is_probed
        else {"knob": Choices(("on",))}
    )
    problem = Problem(reference, Recipe(dict.fromkeys(space)), space, confirm_runs=confirm_runs, steps=STEPS)
    problem = replace(problem, attached=tuple(space) * case.is_probed)
    world = dice.random()

    def fate(dice: random.Random, *, is_on_offer: bool) -> tuple[float, float]:
        """The step at which a run collapses, and its score if it does not."""
        if not is_on_offer:
            return case.fault_at or math.inf, dice.gauss(-20, case.noise)
        usual = case.collapses_at
        step = min(STEPS, usual * dice.lognormvariate(0, _SCATTER)) if usual else dice.uniform(1, STEPS)
        return step if dice.random() < case.collapses else math.inf, dice.gauss(-case.shortfall, case.noise)

    def train(plan: Plan) -> Outcome:
        is_on_offer = case.is_unchanged or plan.recipe != problem.start
        # A seed's fate does not depend on the order of the trials, so both rules meet the same runs.
        collapse, score = fate(random.Random(f"{world} {is_on_offer} {plan.seed}"), is_on_offer=is_on_offer)
        last = math.ceil(min(collapse, plan.until or STEPS, STEPS))
        curve = Curve(tuple((step, 1 / step + dice.random() / 1e4) for step in range(20, last + 1, 20)))
        probe = Probe((), step=last) if is_on_offer else Probe((), fix=Recipe({"fp32_ops": ["line"]}), step=4)
        facts = {"cost": Cost(last, last), "curve": curve, "probe": probe if plan.probe else None}
        if collapse <= last:
            return Outcome(Ending.DIVERGED, None, (Finding(LOSS_RISE, last, "It rose."),), **facts)
        ending, metric = (Ending.FINISHED, score) if last == STEPS else (Ending.CUT_SHORT, None)
        return Outcome(ending, metric, **facts)

    return problem, simulate(problem, train)


def _cell(studies: list[tuple[Problem, Study]]) -> str:
    recovered, refused = (fmean(s.verdict.kind == kind for _, s in studies) for kind in ("recovered", "not-recovered"))
    runs = fmean(search.spent(problem, study.history).full_runs for problem, study in studies)
    return f"{recovered:.1%} / {refused:.1%} ({runs:.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", default="", metavar="PATTERN", help="cases whose name matches this")
    args = parser.parse_args()
    print("Each cell: recovered / not-recovered (full runs). Shortfall and noise are in tolerances.\n")
    print("| Case | By default | With `confirm.runs: 3` |\n| --- | --- | --- |")
    for name in (name for name in CASES if re.search(args.only, name)):
        cells = (
            _cell([study_of(CASES[name], random.Random(f"{args.seed} {i}"), runs) for i in range(args.repeats)])
            for runs in (None, 3)
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
