"""What speaks for each op that the answer keeps in fp32."""

from __future__ import annotations

from dataclasses import dataclass

from autotune.values.recipe import AMP_LEVEL, FP32_OPS, Recipe, Scalar
from autotune.values.snapshot import Snapshot
from autotune.values.trial import TRAINED, Probe, Trial


@dataclass(frozen=True)
class OpEvidence:
    name: Scalar
    without: Trial | None  # the trial most like the answer that left this op in half precision
    probed: str


def _ops(recipe: Recipe) -> tuple[Scalar, ...]:
    ops = recipe.get(FP32_OPS)
    return ops if isinstance(ops, tuple) else ()


def op_evidence(snapshot: Snapshot, probe: Probe | None) -> list[OpEvidence]:
    if snapshot.verdict is None:
        return []
    answer = snapshot.verdict.recipe
    seen: dict[Scalar, str] = {suspect.name: suspect.evidence for suspect in probe.ranking} if probe else {}
    comparable = [
        trial
        for trial in snapshot.history
        if trial.outcome
        and trial.outcome.ending in TRAINED
        and trial.plan.recipe.get(AMP_LEVEL) == answer.get(AMP_LEVEL)
    ]

    def distance(trial: Trial) -> int:
        recipe = trial.plan.recipe
        return len(recipe.changes_from(answer)) + len(set(_ops(recipe)) ^ set(_ops(answer)))

    return [
        OpEvidence(
            op,
            min((t for t in comparable if op not in _ops(t.plan.recipe)), key=distance, default=None),
            seen.get(op, ""),
        )
        for op in _ops(answer)
        if op not in _ops(snapshot.problem.start)
    ]
