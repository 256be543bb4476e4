"""What the search can answer when it is asked for its next move."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from autotune.core.recipe import Recipe, Value
from autotune.core.space import Space
from autotune.core.trial import Plan

VerdictKind = Literal["recovered", "inconclusive", "not-recovered"]
RecipeStatus = Literal["confirmed", "ruled-out", "not-ruled-out"]


@dataclass(frozen=True)
class Run:
    plan: Plan


@dataclass(frozen=True)
class Explore:
    """Let an Optuna sampler choose the knobs in `space`; the others stay as `plan.recipe` has them."""

    plan: Plan
    space: Space
    allows: Callable[[Recipe], bool] = field(default=lambda recipe: True, compare=False)  # whether a choice may run


@dataclass(frozen=True)
class Wait:
    """Nothing is worth starting until a running trial ends."""

    cancel: tuple[int, ...] = ()  # running trials whose question has been answered


@dataclass(frozen=True)
class Change:
    knob: str
    before: Value
    after: Value
    why: str
    trials: tuple[int, ...] = ()  # the evidence that it is needed
    action: str = ""  # the change in a user's words, such as "keep fp32 master weights"


@dataclass(frozen=True)
class RecipeResult:
    """What the study shows of one recipe that was run."""

    recipe: Recipe
    status: RecipeStatus
    evidence: str  # a sentence that gives each run's result
    trials: tuple[int, ...] = ()


@dataclass(frozen=True)
class Verdict:
    """Trials that still run are cancelled. Where no recipe met the reference, `recipe` is the closest one."""

    kind: VerdictKind
    recipe: Recipe
    summary: str  # a sentence or two
    changes: tuple[Change, ...] = ()
    confirming: tuple[int, ...] = ()  # the trial numbers of the full confirming runs
    cautions: tuple[str, ...] = ()
    ruled_out: tuple[str, ...] = ()  # each with its evidence
    next_steps: tuple[str, ...] = ()
    is_unmet: bool = False  # `inconclusive`, although no recipe has met the reference
    short_confirming: tuple[int, ...] = ()  # fresh seeds that were ended once they had outlasted the fault
    model_trial: int | None = None  # the full confirming run whose checkpoint is the user's trained model
    scope: str = ""  # what the confirming runs can and cannot rule out
    recipes: tuple[RecipeResult, ...] = ()  # every recipe that ran, in order of its first trial

    @property
    def has_answer(self) -> bool:
        """Whether `recipe` has met the reference, and so may be exported."""
        return self.kind != "not-recovered" and not self.is_unmet


Move = Run | Explore | Wait | Verdict
