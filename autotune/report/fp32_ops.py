"""What speaks for each op that the answer keeps in fp32."""

from __future__ import annotations

from dataclasses import dataclass

from autotune.core.probe import Probe
from autotune.core.recipe import AMP_LEVEL, FP32_OPS, Scalar
from autotune.core.snapshot import Snapshot
from autotune.core.space import names_in
from autotune.core.trial import TRAINED, Trial


@dataclass(frozen=True)
class OpEvidence:
    name: Scalar
    without: Trial | None  # the trial most like the answer that left this op in half precision
    probe_evidence: str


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
        return len(recipe.changes_from(answer)) + len(
            set(names_in(recipe.get(FP32_OPS))) ^ set(names_in(answer.get(FP32_OPS)))
        )

    return [
        OpEvidence(
            op,
            min((t for t in comparable if op not in names_in(t.plan.recipe.get(FP32_OPS))), key=distance, default=None),
            seen.get(op, ""),
        )
        for op in names_in(answer.get(FP32_OPS))
        if op not in names_in(snapshot.problem.start.get(FP32_OPS))
    ]
