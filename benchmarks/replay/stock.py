"""What stock Optuna achieves on a scenario: TPE with the median pruner, and three confirming seeds.

It is helped twice. It keeps the user's amp level and is penalised for each fp32 class, so that it seeks a lean
answer; and it is told when it has one, which only the recorded truth can do.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import count
from statistics import fmean

import numpy as np
import optuna

from autotune.core.recipe import Recipe
from benchmarks.replay.recording import EVALUATE_EVERY, SCALES, STEPS, WARMUPS, recorded_seed
from benchmarks.replay.scenarios import Scenario
from benchmarks.replay.scoring import Played, Score, score

_PER_FP32_CLASS = 0.3  # tolerances
_LOST = 1e6
_FRESH_SEEDS = 3


class _Search:
    def __init__(self, scenario: Scenario, seed: int) -> None:
        self.scenario, self.seed, self.played = scenario, seed, list[Played]()
        self._fresh, self._rejected = count(seed + 1), set[Recipe]()

    def _play(self, recipe: Recipe, seed: int, trial: optuna.Trial | None = None) -> float:
        """The final shortfall in tolerances."""
        recording, reference = self.scenario.recording, self.scenario.reference
        cell = recording.cell(recipe)
        metrics = recording.run(cell, recorded_seed(seed, [run.seed for run in self.played])).metric
        for step, metric in zip(count(EVALUATE_EVERY, EVALUATE_EVERY), metrics.tolist()):
            miss = min(_LOST, reference.shortfall(metric) / reference.tolerance)
            if trial:
                trial.report(miss, step)
                if step < STEPS and (not np.isfinite(metric) or trial.should_prune()):
                    self.played.append(Played(cell, seed, step))
                    raise optuna.TrialPruned
        self.played.append(Played(cell, seed, STEPS))
        return miss

    def _confirms(self, recipe: Recipe) -> bool:
        misses: list[float] = []
        while len(misses) < _FRESH_SEEDS and all(miss <= 2 for miss in misses):
            misses.append(self._play(recipe, next(self._fresh)))
        return max(misses) <= 2 and fmean(misses) <= 1

    def objective(self, trial: optuna.Trial) -> float:
        scenario, recording = self.scenario, self.scenario.recording
        recipe = scenario.start | {
            "loss_scale": trial.suggest_categorical("loss_scale", SCALES),
            "lr": recording.lrs[trial.suggest_int("lr", 0, len(recording.lrs) - 1)],
            "warmup": trial.suggest_categorical("warmup", WARMUPS),
            "fp32_ops": [op for op in recording.ops if trial.suggest_categorical(op, (False, True))],
        }
        miss, classes = self._play(recipe, self.seed, trial), scenario.fp32_classes(recipe)
        if miss <= 1 and classes <= (scenario.fewest_fp32_classes or 0) and recipe not in self._rejected:
            if self._confirms(recipe):
                trial.study.set_user_attr("answer", recipe.to_json())
                trial.study.stop()
            self._rejected.add(recipe)
        return max(miss, 1) + _PER_FP32_CLASS * classes


_scores: dict[tuple[str, str, int], Score] = {}


def score_stock(scenario: Scenario, seed: int) -> Score:
    """Optuna never reads the reference's logs, so a problem with them and without is searched once."""
    key = scenario.recording.name, scenario.kind, seed
    if key not in _scores:
        _scores[key] = _search(scenario, seed)
    return replace(_scores[key], scenario=scenario)


def _search(scenario: Scenario, seed: int) -> Score:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    start, recording, search = scenario.start.to_json(), scenario.recording, _Search(scenario, seed)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed), pruner=optuna.pruners.MedianPruner())
    own = {"loss_scale": start["loss_scale"], "lr": recording.lrs.index(start["lr"]), "warmup": start["warmup"]}
    study.enqueue_trial(own | {op: op in start["fp32_ops"] for op in recording.ops})
    study.optimize(search.objective, n_trials=scenario.problem().budget.trials)
    answer = study.user_attrs.get("answer")
    return score(scenario, "recovered" if answer else "not-recovered", Recipe(answer or start), search.played)
