"""How often a search ends in each verdict, by its best recipe's true shortfall and the noise between seeds.

python -m benchmarks.confirmation
"""

from __future__ import annotations

import argparse
import random
from statistics import fmean

from autotune.core.problem import Problem
from autotune.core.recipe import Recipe
from autotune.core.reference import Reference
from autotune.core.space import Choices
from autotune.core.trial import Ending, Outcome, Plan
from benchmarks.simulation import Study, simulate

CASES = ((1 / 3, 3), (1.0, 1), (1.0, 3))  # the noise, and the reference's seeds
SHORTFALLS = (0, 1.25, 2)


def noisy_study(shortfall: float, noise: float, reference_seeds: int, dice: random.Random) -> Study:
    """The user's config is far off, and one other recipe is on offer. A reference of one value is exact."""
    values = tuple(dice.gauss(0, noise if reference_seeds > 1 else 0) for _ in range(reference_seeds))
    problem = Problem(Reference("score", "max", values, 1.0), Recipe({"knob": "off"}), {"knob": Choices(("on",))})

    def train(plan: Plan) -> Outcome:
        return Outcome(Ending.FINISHED, dice.gauss(-shortfall if plan.recipe["knob"] == "on" else -20, noise))

    return simulate(problem, train)


def _cell(studies: list[Study]) -> str:
    recovered, refused = (fmean(s.verdict.kind == kind for s in studies) for kind in ("recovered", "not-recovered"))
    return f"{recovered:.1%} / {refused:.1%} ({fmean(len(study.history) for study in studies):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    dice = random.Random(args.seed)
    print("Each cell: recovered / not-recovered (trials). Shortfall and noise are in tolerances.\n")
    columns = ["Noise", "Reference", *(f"Short by {shortfall}" for shortfall in SHORTFALLS)]
    print(f"| {' | '.join(columns)} |\n{'| --- ' * len(columns)}|")
    for noise, seeds in CASES:
        cells = (_cell([noisy_study(s, noise, seeds, dice) for _ in range(args.repeats)]) for s in SHORTFALLS)
        print(f"| {noise:.2f} | {f'{seeds} seeds' if seeds > 1 else 'exact'} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
