"""One trial, judged by today's tolerance."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto

from autotune.values import findings
from autotune.values.recipe import DYNAMIC, LOSS_SCALE, Recipe
from autotune.values.reference import Reference
from autotune.values.trial import Ending, Outcome, Plan, Purpose, Trial

NEAR = 2.0  # tolerances: a miss beyond this is not bad luck
SETTLING = 24  # steps: MindSpore starts a dynamic scale at 2**24, and halves it once a step
_ONLY_SLOW = (findings.BEHIND_REFERENCE, findings.STOCK_PRUNER)


class Result(Enum):
    PASSED = auto()
    SURVIVED = auto()  # a short run that showed nothing wrong
    MISSED = auto()  # ran to the end, and fell short
    BEHIND = auto()  # ended early for being slower than a good run
    BROKE = auto()  # ended early on a symptom of its own
    INVALID = auto()


@dataclass(frozen=True, eq=False)
class Reading:
    number: int
    plan: Plan
    outcome: Outcome
    result: Result
    miss: float = math.inf  # the shortfall in tolerances

    @property
    def recipe(self) -> Recipe:
        return self.plan.recipe

    @property
    def is_whole(self) -> bool:
        return self.result in (Result.PASSED, Result.MISSED)

    @property
    def failed(self) -> bool:
        return self.result in (Result.MISSED, Result.BEHIND, Result.BROKE)

    @property
    def confirms(self) -> bool:
        return self.plan.purpose is Purpose.CONFIRM

    @property
    def step(self) -> int:
        """Where it ended."""
        outcome = self.outcome
        found = outcome.findings[0].step if outcome.ending is Ending.DIVERGED and outcome.findings else 0
        return max(1, found or outcome.curve.last_step or outcome.cost.steps)

    @property
    def delay(self) -> int:
        """The steps that a dynamic scale may have skipped while it came down from its start."""
        if self.recipe.get(LOSS_SCALE) != DYNAMIC:
            return 0
        overflows = self.outcome.curve.overflows
        return min(SETTLING, round(sum(count for _, count in overflows))) if overflows else SETTLING

    @property
    def kinds(self) -> set[str]:
        return {finding.kind for finding in self.outcome.findings}

    @property
    def name(self) -> str:
        return f"trial {self.number}" if self.number >= 0 else "your own run"

    def told(self, reference: Reference) -> str:
        """What happened, to follow a subject such as "it"."""
        if self.result is Result.INVALID:
            return f"could not run ({self.name})"
        if self.result is Result.SURVIVED:
            return f"showed nothing wrong up to step {self.step} ({self.name})"
        if self.result is Result.BEHIND:
            return f"had fallen behind by step {self.step} ({self.name})"
        if self.result is Result.BROKE:
            kind = self.outcome.findings[0].kind if self.outcome.findings else "diverged"
            return f"failed at step {self.step} ({kind}, {self.name})"
        if not math.isfinite(self.miss):
            return f"ended with no finite {reference.metric or 'score'} ({self.name})"
        short = f", {self.miss * reference.tolerance:.3g} short" if self.result is Result.MISSED else ""
        return f"reached {self.outcome.metric:.5g}{short} ({self.name})"


def read(trial: Trial, reference: Reference) -> Reading | None:
    """None for a trial that says nothing of its recipe."""
    outcome, miss = trial.outcome, math.inf
    if outcome is None or outcome.ending in (Ending.CANCELLED, Ending.INFRASTRUCTURE):
        return None
    if outcome.ending is Ending.INVALID:
        result = Result.INVALID
    elif outcome.ending is Ending.DIVERGED:
        result = Result.BEHIND if outcome.findings and outcome.findings[0].kind in _ONLY_SLOW else Result.BROKE
    elif outcome.ending is Ending.CUT_SHORT or trial.plan.from_checkpoint:
        result = Result.SURVIVED
    else:
        result = Result.PASSED if reference.is_met_by(outcome.metric) else Result.MISSED
        miss = reference.shortfall(outcome.metric) / reference.tolerance
    return Reading(trial.number, trial.plan, outcome, result, miss)
