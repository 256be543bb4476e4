"""How often the confirmation rule says "recovered", by the recipe's true shortfall and the noise between seeds.

python -m benchmarks.confirmation
"""

from __future__ import annotations

import argparse
import random
from statistics import fmean

from autotune.search.rule import FEWEST_RUNS, Ruling, rule
from autotune.values.reference import Reference


def confirmation(shortfall: float, noise: float, reference_seeds: int, dice: random.Random) -> tuple[bool, int]:
    """Whether it is confirmed, and on how many runs. Both are in tolerances; a reference of one value is exact."""
    values = tuple(dice.gauss(0, noise if reference_seeds > 1 else 0) for _ in range(reference_seeds))
    reference, misses = Reference("score", "max", values, 1.0), list[float]()
    while (ruling := rule(reference, misses, FEWEST_RUNS, 2 * FEWEST_RUNS)) is Ruling.OPEN:
        misses.append(reference.shortfall(dice.gauss(-shortfall, noise)))
    return ruling is Ruling.CONFIRMED, len(misses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5000)
    repeats, dice, shortfalls = parser.parse_args().repeats, random.Random(0), (0, 0.5, 1.05, 1.25, 1.5)
    print(f"| Noise | Reference | {' | '.join(f'Short by {s}' for s in shortfalls)} |\n{'| --- ' * 7}|")
    for noise, seeds in ((0.2, 3), (1 / 3, 3), (0.5, 3), (1 / 3, 1)):
        cells = []
        for shortfall in shortfalls:
            confirmed, runs = zip(*(confirmation(shortfall, noise, seeds, dice) for _ in range(repeats)), strict=True)
            cells.append(f"{fmean(confirmed):.1%}" + f" ({fmean(runs):.1f} runs)" * (shortfall < 1))
        print(f"| {noise:.2f} | {f'{seeds} seeds' if seeds > 1 else 'exact'} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
