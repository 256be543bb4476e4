"""How good each setting is: a recipe's knobs other than its arithmetic, such as the LR and the warm-up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from autotune.search.readings import NEAR, Reading
from autotune.values.recipe import Recipe

_ROUNDS = 4


def setting_misses(by_setting: Mapping[Recipe, Sequence[Reading]]) -> dict[Recipe, float]:
    """Each setting's shortfall in tolerances, from its whole runs that came near.

    Some seeds are kind to every recipe. Their effect is fitted and taken out, so that a setting which has met the
    harder seeds of confirmation is not ranked below one that has met only the search's.
    """
    best: dict[Recipe, dict[int | None, float]] = defaultdict(dict)
    for setting, runs in by_setting.items():
        for run in runs:
            if run.miss < NEAR:  # of two runs on one seed, the better shows what the setting can do
                best[setting][run.plan.seed] = min(run.miss, best[setting].get(run.plan.seed, NEAR))
    luck: dict[int | None, float] = {}
    misses: dict[Recipe, float] = {}
    for _ in range(_ROUNDS):
        misses = {s: fmean(miss - luck.get(seed, 0.0) for seed, miss in seeds.items()) for s, seeds in best.items()}
        residuals = defaultdict(list)
        for setting, seeds in best.items():
            for seed, miss in seeds.items():
                residuals[seed].append(miss - misses[setting])
        luck = {seed: sum(values) / (len(values) + 1) for seed, values in residuals.items()}
    return misses
