"""The numbers behind the page's plots. `page/report.js` draws them."""

from __future__ import annotations

import math
from typing import Any

from autotune.report import wording
from autotune.report.result import confirming_runs, finite
from autotune.values.curve import Curve, Points
from autotune.values.recipe import Recipe
from autotune.values.snapshot import Snapshot
from autotune.values.trial import Ending, Purpose, Trial

_MAIN_POINTS = 500
_TRIAL_POINTS = 150  # keeps a page of 500 trials small


def data(snapshot: Snapshot) -> dict[str, Any]:
    reference, progress = snapshot.problem.reference, {p.number: p for p in snapshot.progress}
    curves = {
        trial.number: trial.outcome.curve if trial.outcome else Curve(progress[trial.number].loss)
        for trial in snapshot.history
        if trial.outcome or trial.number in progress
    }
    runs = [{"role": "reference", "name": "Reference", **_series(curve, _MAIN_POINTS)} for curve in reference.curves]
    for role, name, recipe in _compared(snapshot):
        if trial := _longest_run(snapshot, recipe, curves):
            label = f"{name} (trial {trial.number})" if trial.number >= 0 else name
            runs.append(
                {"role": role, "name": label, "stop": _stop(trial), **_series(curves[trial.number], _MAIN_POINTS)}
            )
    worst = reference.value + (-reference.tolerance if reference.mode == "max" else reference.tolerance)
    return {
        "metric": reference.metric,
        "scoresMetric": reference.take != "curve",
        "goal": {"value": reference.value, "limit": worst, "values": reference.values},
        "runs": runs,
        "confirming": [
            {"seed": run.seed, "trial": run.trial, "metric": run.metric} for run in confirming_runs(snapshot)
        ],
        "trials": {
            str(t.number): {"name": f"Trial {t.number}", "stop": _stop(t), **_series(curves[t.number], _TRIAL_POINTS)}
            for t in snapshot.history
            if t.number in curves
        },
        "time": _time_by_purpose(snapshot),
    }


def _compared(snapshot: Snapshot) -> list[tuple[str, str, Recipe]]:
    start, answer = snapshot.problem.start, snapshot.verdict or snapshot.export
    compared = [("yours", "Your config", start)]
    if answer and answer.recipe != start:
        missed = snapshot.verdict and snapshot.verdict.kind == "not-recovered"
        compared.append(("fix", "Closest recipe" if missed else "With the change", answer.recipe))
    return compared


def _longest_run(snapshot: Snapshot, recipe: Recipe, curves: dict[int, Curve]) -> Trial | None:
    """Among equals a confirming run, whose seed played no part in choosing the recipe."""
    runs = [trial for trial in snapshot.history if trial.plan.recipe == recipe and trial.number in curves]
    return max(runs, key=lambda t: (curves[t.number].last_step, t.plan.purpose is Purpose.CONFIRM), default=None)


def _stop(trial: Trial) -> dict[str, Any] | None:
    if trial.outcome and trial.outcome.ending is Ending.DIVERGED and trial.outcome.findings:
        return {"step": trial.outcome.findings[0].step, "kind": trial.outcome.findings[0].kind}
    return None


def _series(curve: Curve, most: int) -> dict[str, Any]:
    return {"loss": _columns(curve.loss, most), "metric": _columns(curve.metric, most)}


def _columns(points: Points, most: int) -> dict[str, list[Any]]:
    kept = points[:: -max(math.ceil(len(points) / most), 1)][::-1]  # counted from the end, which must stay
    return {"x": [step for step, _ in kept], "y": [finite(float(f"{value:.5g}")) for _, value in kept]}


def _time_by_purpose(snapshot: Snapshot) -> list[dict[str, Any]]:
    hours: dict[str, float] = {}
    for trial in snapshot.history:
        if trial.outcome and trial.number >= 0:
            hours[trial.plan.purpose.value] = hours.get(trial.plan.purpose.value, 0) + trial.outcome.cost.device_hours
    return [{"purpose": name, "hours": spent, "text": wording.device_time(spent)} for name, spent in hours.items()]
