"""The fast mode: our search against a recording, with no process or file."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from autotune.core.problem import Problem
from autotune.core.trial import Outcome, Plan
from benchmarks.replay.recording import Cell, recorded_seed
from benchmarks.replay.scenarios import Scenario, events_of
from benchmarks.replay.scoring import Played, Score, score
from benchmarks.simulation import Study, simulate, watched


@lru_cache(maxsize=1024)
def _played(
    scenario: Scenario, cell: Cell, seed: int, until: int | None, *, stop_if_behind: bool, scaler_is_logged: bool
) -> Outcome:
    run = scenario.recording.run(cell, seed)
    run = run if scaler_is_logged else replace(run, overflows=None, log2_scale=None)
    return watched(events_of(run, scenario.recording.metric), scenario.problem(), until, stop_if_behind=stop_if_behind)


def study_of(scenario: Scenario, problem: Problem, *, scaler_is_logged: bool = True) -> Study:
    recording, seeds = scenario.recording, []

    def train(plan: Plan) -> Outcome:
        seeds.append(problem.own_seed if plan.seed is None else plan.seed)
        cell, seed = recording.cell(plan.recipe), recorded_seed(seeds[-1], seeds) % recording.finals.shape[-1]
        return _played(
            scenario, cell, seed, plan.until, stop_if_behind=plan.stop_if_behind, scaler_is_logged=scaler_is_logged
        )

    return simulate(problem, train)


def score_of(scenario: Scenario, study: Study) -> Score:
    ended = ((trial.plan, trial.outcome) for trial in study.history if trial.outcome)
    played = [Played(scenario.recording.cell(plan.recipe), plan.seed, outcome.cost.steps) for plan, outcome in ended]
    return score(scenario, study.verdict.kind, study.verdict.recipe, played)


def score_in_process(
    scenario: Scenario, seed: int, *, scaler_is_logged: bool = True, confirm_runs: int | None = None
) -> Score:
    problem = replace(scenario.problem(seed), confirm_runs=confirm_runs)
    return score_of(scenario, study_of(scenario, problem, scaler_is_logged=scaler_is_logged))
