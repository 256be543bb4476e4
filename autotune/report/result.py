"""`result.json`, and the typed view of it that the Python API returns."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from autotune import search
from autotune.core.comparison import PortComparison
from autotune.core.decisions import Change, RecipeResult, Verdict, VerdictKind
from autotune.core.errors import BadInputError
from autotune.core.layout import FORMAT, RunFolder, require_known_format
from autotune.core.recipe import Recipe
from autotune.core.reference import Mode, Take
from autotune.core.serialize import from_json, to_json
from autotune.core.snapshot import Snapshot
from autotune.core.trial import TRAINED, Ending, Purpose, Trial, step_seconds_of

_CHANGE_KEYS = {"before": "from", "after": "to"}  # `from` cannot be the name of a field


@dataclass(frozen=True)
class Goal:
    metric: str
    mode: Mode
    take: Take
    value: float
    tolerance: float


@dataclass(frozen=True)
class ConfirmingRun:
    trial: int
    seed: int | None
    metric: float | None
    until: int | None = None  # the step at which a short run was ended


@dataclass(frozen=True)
class StudyCost:
    trials: int
    stopped_early: int
    full_runs: float  # steps trained, in full runs
    full_runs_saved: float  # by ending trials early
    device_hours: float


@dataclass(frozen=True)
class StepTime:
    """Seconds a step, where they were measured."""

    yours: float | None
    recipe: float | None


@dataclass(frozen=True)
class Result:
    """For `not-recovered`, `recipe` and `changes` are those of the closest recipe."""

    format: int
    name: str
    verdict: VerdictKind
    summary: str
    recipe: Recipe
    changes: tuple[Change, ...]
    cautions: tuple[str, ...]
    reference: Goal
    confirming: tuple[ConfirmingRun, ...]
    cost: StudyCost
    step_seconds: StepTime
    ruled_out: tuple[str, ...]
    next_steps: tuple[str, ...]
    versions: Mapping[str, Mapping[str, str]]  # by node
    window: tuple[int, int] | None = None  # the only steps that the verdict covers
    comparison: PortComparison | None = None  # with reference.record
    short_confirming: tuple[ConfirmingRun, ...] = ()  # fresh seeds that were ended early, and so have no metric
    scope: str = ""  # what the confirming runs can and cannot rule out
    recipes: tuple[RecipeResult, ...] = ()
    checkpoint: str | None = None  # the model that a confirming run trained
    emulated: str | None = None  # the chip whose arithmetic the trials imitated

    def to_json(self) -> str:
        data = json.loads(to_json(self))
        data["changes"] = [{_CHANGE_KEYS.get(k, k): v for k, v in change.items()} for change in data["changes"]]
        return json.dumps(data, indent=2, ensure_ascii=False) + "\n"


def read_result(folder: str | PathLike[str]) -> Result:
    """The result of the finished study in `folder`."""
    path = RunFolder(Path(folder)).result
    fields = {key: field for field, key in _CHANGE_KEYS.items()}
    try:
        data = json.loads(path.read_text(encoding="utf-8"))
        require_known_format(data["format"], str(path))
        data["changes"] = [{fields.get(k, k): v for k, v in change.items()} for change in data["changes"]]
        return from_json(Result, json.dumps(data))
    except OSError as error:
        raise BadInputError(f"{path}: {error.strerror}. `autotune run` writes it when the study ends.") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BadInputError(f"{path} is damaged. `autotune run` on the same folder writes it again.") from error


def result_of(snapshot: Snapshot, verdict: Verdict) -> Result:
    reference = snapshot.problem.reference
    return Result(
        format=FORMAT,
        name=snapshot.name,
        verdict=verdict.kind,
        summary=verdict.summary,
        recipe=verdict.recipe,
        changes=verdict.changes,
        cautions=cautions_of(snapshot),
        reference=Goal(reference.metric, reference.mode, reference.take, reference.value, reference.tolerance),
        confirming=_runs(snapshot, verdict.confirming),
        cost=cost_of(snapshot),
        step_seconds=step_time(snapshot, verdict.recipe),
        ruled_out=verdict.ruled_out,
        next_steps=verdict.next_steps,
        versions={node.name: dict(node.versions) for node in snapshot.nodes},
        comparison=snapshot.comparison,
        window=reference.window,
        short_confirming=_runs(snapshot, verdict.short_confirming),
        scope=verdict.scope,
        recipes=verdict.recipes,
        checkpoint=checkpoint_of(snapshot),
        emulated=snapshot.emulated,
    )


def cautions_of(snapshot: Snapshot) -> tuple[str, ...]:
    return tuple(dict.fromkeys((snapshot.verdict.cautions if snapshot.verdict else ()) + snapshot.warnings))


def _runs(snapshot: Snapshot, numbers: tuple[int, ...]) -> tuple[ConfirmingRun, ...]:
    return tuple(
        ConfirmingRun(trial.number, trial.plan.seed, finite(trial.outcome.metric), trial.plan.until)
        for trial in snapshot.history
        if trial.number in numbers and trial.outcome
    )


def checkpoint_of(snapshot: Snapshot) -> str | None:
    number = snapshot.verdict.model_trial if snapshot.verdict else None
    return next((path for t in snapshot.history if t.number == number and t.outcome for path in t.outcome.saved), None)


def seed_runs(snapshot: Snapshot) -> dict[Recipe, list[Trial]]:
    """Every run of the answer once its confirmation has begun. With no answer, of each recipe that got that far."""
    answer, runs = snapshot.export, dict[Recipe, list[Trial]]()
    for trial in snapshot.history:
        if trial.outcome and trial.outcome.ending in TRAINED and (not answer or trial.plan.recipe == answer.recipe):
            runs.setdefault(trial.plan.recipe, []).append(trial)
    return {recipe: ran for recipe, ran in runs.items() if any(t.plan.purpose is Purpose.CONFIRM for t in ran)}


def cost_of(snapshot: Snapshot) -> StudyCost:
    """It includes what the running trials have spent so far."""
    spent = search.spent(snapshot.problem, snapshot.history)
    endings = [trial.outcome.ending for trial in snapshot.history if trial.outcome and trial.number >= 0]
    shares = ((run.step - run.loss[0][0]) / run.steps for run in snapshot.progress if run.loss and run.steps)
    seconds = sum(snapshot.elapsed.values()) if snapshot.live else 0
    return StudyCost(
        trials=spent.trials,
        stopped_early=sum(ending in (Ending.DIVERGED, Ending.CUT_SHORT) for ending in endings),
        full_runs=round(spent.full_runs + sum(shares), 3),
        full_runs_saved=round(spent.full_runs_saved, 3),
        device_hours=round(spent.device_hours + seconds * snapshot.problem.devices / 3600, 6),
    )


def step_time(snapshot: Snapshot, recipe: Recipe) -> StepTime:
    history = snapshot.history
    return StepTime(step_seconds_of(history, snapshot.problem.start), step_seconds_of(history, recipe))


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
