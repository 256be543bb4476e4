"""The numbers behind the page's plots. `page/report.js` draws them."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any, TypeVar

from autotune.core.curve import Curve, Points
from autotune.core.findings import NON_FINITE
from autotune.core.recipe import Recipe
from autotune.core.reference import Reference
from autotune.core.snapshot import Snapshot
from autotune.core.trial import Ending, Trial
from autotune.report import wording
from autotune.report.result import finite

T = TypeVar("T")

_SMOOTHING = 0.04  # of a curve's steps, on each side
_SPARSE = 30  # a curve of so few points is drawn as it is
_MAIN_POINTS = 500
_TRIAL_POINTS = 150  # keeps a page of 500 trials small


def data(snapshot: Snapshot) -> dict[str, Any]:
    reference, progress = snapshot.problem.reference, {p.number: p for p in snapshot.progress}
    curves = {
        trial.number: trial.outcome.curve if trial.outcome else Curve(progress[trial.number].loss)
        for trial in snapshot.history
        if trial.outcome or trial.number in progress
    }
    drawn = [trial for trial in snapshot.history if trial.number in curves]
    runs = []
    for role, name, recipe in _compared(snapshot):
        by_length = sorted((t for t in drawn if t.plan.recipe == recipe), key=lambda t: curves[t.number].last_step)
        longest = {trial.plan.seed: trial for trial in by_length}
        for trial in longest.values():
            run = _run(trial, curves[trial.number], reference, _MAIN_POINTS)
            which = f"{len(longest)} seeds" if len(longest) > 1 else run["name"].lower()
            runs.append({**run, "role": role, "legend": f"{name} ({which})"})
    worst = reference.value + (-reference.tolerance if reference.mode == "max" else reference.tolerance)
    return {
        "metric": _metric_axis(reference),
        "scoresMetric": reference.take != "curve",
        "goal": {"value": reference.value, "limit": worst, "values": reference.values},
        "window": reference.window,
        "reference": _reference(reference),
        "runs": runs,
        "confirming": snapshot.verdict.confirming if snapshot.verdict else (),
        "trials": {str(t.number): _run(t, curves[t.number], reference, _TRIAL_POINTS) for t in drawn},
    }


def _compared(snapshot: Snapshot) -> list[tuple[str, str, Recipe]]:
    start, answer = snapshot.problem.start, snapshot.verdict or snapshot.export
    compared = [("yours", "Your config", start)]
    if answer and answer.recipe != start:
        missed = snapshot.verdict and not snapshot.verdict.has_answer
        compared.append(("fix", "Closest recipe" if missed else "With the change", answer.recipe))
    return compared


def _metric_axis(reference: Reference) -> str:
    """A target that is judged by its loss need not name a metric, and its curves then hold the one that the log has."""
    if reference.take != "curve":
        return reference.metric
    return f"{'evaluation score' if reference.metric == 'loss' else reference.metric} (not judged)"


def _run(trial: Trial, curve: Curve, reference: Reference, most: int) -> dict[str, Any]:
    return {
        "name": f"Trial {trial.number}" if trial.number >= 0 else "Your earlier run",
        "seed": trial.plan.seed,
        "score": finite(trial.outcome.metric) if trial.outcome else None,
        "passed": wording.state(trial, reference) == "passed",
        "marks": _marks(trial, curve),
        "raw": _columns(curve.loss, most),
        "loss": _smoothed(_neighbourhoods(curve.loss, most)),
        "metric": _columns(curve.metric, most),
    }


def _marks(trial: Trial, curve: Curve) -> list[dict[str, Any]]:
    """Where the loss was first not finite, and where the run was stopped."""
    outcome = trial.outcome
    marks: list[dict[str, Any]] = []
    stop = outcome.findings[0] if outcome and outcome.ending is Ending.DIVERGED and outcome.findings else None
    if broken := next(((step, loss) for step, loss in curve.loss if not math.isfinite(loss)), None):
        marks.append({"step": broken[0], "text": f"{'NaN' if math.isnan(broken[1]) else 'inf'} at step {broken[0]}"})
    if stop and marks and stop.kind == NON_FINITE:
        marks[0]["text"] += ", stopped"
    elif stop:
        marks.append({"step": stop.step, "text": f"stopped at step {stop.step}: {stop.kind.replace('-', ' ')}"})
    return marks


def _reference(reference: Reference) -> dict[str, Any]:
    """The loss of all its seeds together. Under a window, the steps around that."""
    points = sorted(point for curve in reference.curves for point in curve.loss)
    if reference.window:
        first, last = reference.window
        points = [point for point in points if abs(point[0] - (first + last) / 2) <= last - first]
    near = _neighbourhoods(tuple(points), _MAIN_POINTS)
    return {
        "loss": _smoothed(near),
        "low": [_rounded(values[len(values) // 10]) if values else None for values in near.values()],
        "high": [_rounded(values[-1 - len(values) // 10]) if values else None for values in near.values()],
        "metrics": [_columns(curve.metric, _MAIN_POINTS) for curve in reference.curves if curve.metric],
    }


def _smoothed(near: dict[int, list[float]]) -> dict[str, list[Any]]:
    """The mean of the middle half of the nearby values, so that one spike does not lift the steps around it."""
    middles = (values[len(values) // 4 : len(values) - len(values) // 4] for values in near.values())
    return {"x": list(near), "y": [_rounded(sum(middle) / len(middle)) if middle else None for middle in middles]}


def _neighbourhoods(points: Points, most: int) -> dict[int, list[float]]:
    """For each step that is drawn, the sorted finite values near it. There are none where the loss was not finite."""
    usable = [point for point in points if math.isfinite(point[1])]
    steps, values = [step for step, _ in usable], [value for _, value in usable]
    known, near = set(steps), {}
    reach = (steps[-1] - steps[0]) * _SMOOTHING if len(known) > _SPARSE else 0
    for step in _thinned(list(dict.fromkeys(step for step, _ in points)), most):
        width = min(reach, step - steps[0]) if step in known else -1  # narrow at first, where a loss falls steeply
        near[step] = sorted(values[bisect_left(steps, step - width) : bisect_right(steps, step + width)])
    return near


def _columns(points: Points, most: int) -> dict[str, list[Any]]:
    kept = _thinned(points, most)
    return {"x": [step for step, _ in kept], "y": [_rounded(value) for _, value in kept]}


def _thinned(items: Sequence[T], most: int) -> Sequence[T]:
    """The first and the last stay."""
    stride = max(math.ceil(len(items) / most), 1)
    return [*items[:-1:stride], *items[-1:]]


def _rounded(value: float) -> float | None:
    return finite(float(f"{value:.5g}"))
