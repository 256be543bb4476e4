"""The fast mode: our search against a recording, with no process or file."""

from __future__ import annotations

from dataclasses import replace

from autotune.values.problem import Problem
from autotune.values.trial import Outcome, Plan
from benchmarks.replay.recording import recorded_seed
from benchmarks.replay.scenarios import Scenario, events_of
from benchmarks.replay.scoring import Played, Score, score
from benchmarks.simulation import Study, simulate, watched


def study_of(scenario: Scenario, problem: Problem, *, scaler_is_logged: bool = True) -> Study:
    recording, seeds = scenario.recording, []

    def train(plan: Plan) -> Outcome:
        seeds.append(plan.seed or 0)
        run = recording.run(recording.cell(plan.recipe), recorded_seed(seeds[-1], seeds))
        run = run if scaler_is_logged else replace(run, overflows=None, log2_scale=None)
        return watched(events_of(run, recording.metric), problem, plan)

    return simulate(problem, train)


def score_of(scenario: Scenario, study: Study) -> Score:
    ended = ((trial.plan, trial.outcome) for trial in study.history if trial.outcome)
    played = [
        Played(scenario.recording.cell(plan.recipe), plan.seed or 0, outcome.cost.steps) for plan, outcome in ended
    ]
    return score(scenario, study.verdict.kind, study.verdict.recipe, played)


def score_in_process(scenario: Scenario, seed: int, *, scaler_is_logged: bool = True) -> Score:
    return score_of(scenario, study_of(scenario, scenario.problem(seed), scaler_is_logged=scaler_is_logged))
