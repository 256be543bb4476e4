"""Judges a search from the outside: by the runs that were really played, and the recorded truth."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from autotune.core.recipe import Recipe
from benchmarks.replay.recording import STEPS, Cell
from benchmarks.replay.scenarios import Scenario

CLEAR_MISS = 1.25  # tolerances


@dataclass(frozen=True)
class Played:
    cell: Cell
    seed: int | None
    steps: int


@dataclass(frozen=True)
class Score:
    scenario: Scenario
    verdict: str
    runs: float
    false: bool = False
    found: bool = False
    lean: bool = False
    unchanged: bool = False
    needless: int = 0


def score(scenario: Scenario, verdict: str, recipe: Recipe, played: Sequence[Played]) -> Score:
    runs = sum(run.steps for run in played) / STEPS
    if verdict != "recovered":
        return Score(scenario, verdict, runs)
    cell, first_use = scenario.recording.cell(recipe), {run.seed: run.cell for run in reversed(played)}
    fresh = {run.seed for run in played if run.steps == STEPS and cell == run.cell == first_use[run.seed]}
    found = scenario.miss(recipe) <= CLEAR_MISS and bool(fresh)
    lean = found and scenario.fp32_classes(recipe) <= (scenario.fewest_fp32_classes or 0)
    unchanged = found and cell == scenario.recording.cell(scenario.start)
    return Score(scenario, verdict, runs, not found, found, lean, unchanged, scenario.needless_changes(recipe))


def figures(scores: Sequence[Score]) -> dict[str, float]:
    groups = {
        name: [s for s in scores if s.scenario.group == name] for name in ("broken", "nolog", "fine", "unreachable")
    }
    columns: dict[str, list[float]] = {
        "false recovered": [s.false for s in scores],
        "runs": [s.runs for s in groups["broken"]],
        "found": [s.found for s in groups["broken"]],
        "leanest": [s.lean for s in groups["broken"]],
        "needless changes": [s.needless for s in groups["broken"]],
        "without logs: runs": [s.runs for s in groups["nolog"]],
        "without logs: found": [s.found for s in groups["nolog"]],
        "fine: runs": [s.runs for s in groups["fine"]],
        "fine: unchanged": [s.unchanged for s in groups["fine"]],
        "unreachable: runs": [s.runs for s in groups["unreachable"]],
        "unreachable: not-recovered": [s.verdict == "not-recovered" for s in groups["unreachable"]],
    }
    return {name: fmean(values) for name, values in columns.items() if values}
