"""All that the search knows besides the history."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from autotune.core.recipe import Recipe, Value
from autotune.core.reference import Reference
from autotune.core.space import Space, Subset
from autotune.core.trial import Trial

SamplerName = Literal["guided", "tpe", "random"]


@dataclass(frozen=True)
class Budget:
    """The limits of a study, confirmation included."""

    trials: int = 30
    device_hours: float | None = None


@dataclass(frozen=True)
class Cure:
    """The fix for a known pitfall in the user's job. It is the first trial after the baseline."""

    changes: Recipe  # only the knobs that it sets; `Problem.start` must hold them, but the space need not
    reason: str  # a clause, such as "the gradient is divided by the loss scale twice"


@dataclass(frozen=True)
class Diagnostic:
    """A setting that points at a cause if it ends the fault. It is run as a control, and is never the answer."""

    switch: str  # an entry of `switches` that the space does not offer
    setting: str  # such as `ASCEND_LAUNCH_BLOCKING=1`
    cause: str  # a clause, such as "streams race on memory"


def _forbids_nothing(recipe: Recipe) -> str | None:
    return None


@dataclass(frozen=True)
class Problem:
    reference: Reference
    start: Recipe  # the user's config: a value for every knob in `space`, and perhaps for others
    space: Space
    budget: Budget = field(default_factory=Budget)
    confirm_runs: int | None = None  # None lets the evidence decide how many full runs confirm a recipe
    sampler: SamplerName = "guided"
    seed: int = 0  # the search's; fresh seeds count up from the next
    has_seed_knob: bool = True
    own_seed: int = 0  # what a trial that keeps the user's seed runs with, so never a fresh one
    steps: int | None = None  # of a full run
    devices: float = 1  # of one trial, on all its nodes
    checkpoint_until: int | None = None  # set when trials may start from the user's checkpoint
    parallel: int = 1
    attached: tuple[str, ...] = ()  # the knobs that are applied inside the trainer's process
    awaits_start: bool = False  # some of their starting values are None until the first run has shown them
    accepts_same_seed: bool = False  # the user has said that repeats on their own seed may confirm
    cures: tuple[Cure, ...] = ()
    diagnostics: tuple[Diagnostic, ...] = ()
    dtype: str | None = None  # fp16, bf16 or fp32, where the job's config says what it computes in
    forbids: Callable[[Recipe], str | None] = field(default=_forbids_nothing, compare=False)  # gives the reason

    @property
    def same_seed(self) -> bool:
        """Whether every run keeps the user's seed. A curve belongs to one seed, but a window compares means."""
        is_one_curve = self.reference.take == "curve" and not (self.reference.window and self.has_seed_knob)
        return is_one_curve or self.accepts_same_seed

    @property
    def full_confirming_runs(self) -> int:
        """How many confirm a recipe where short runs cannot stand in for some."""
        return 3 if self.confirm_runs is None else self.confirm_runs

    @property
    def can_confirm(self) -> bool:
        return self.same_seed or self.has_seed_knob

    def normalized(self, trial: Trial) -> Trial:
        """The trial, with its recipe in the one form that the search gives it today.

        A knob that was added after the trial, or whose value attach had not yet seen, was at its starting value.
        """
        recipe = {
            knob: self._in_order(knob, value)
            for knob, value in trial.plan.recipe.items()
            if value is not None or (knob in self.start and knob not in self.attached)
        }
        return replace(trial, plan=replace(trial.plan, recipe=self.start | recipe))

    def _in_order(self, knob: str, value: Value) -> Value:
        dimension = self.space.get(knob)
        if not isinstance(dimension, Subset) or not isinstance(value, tuple):
            return value
        ordered = dimension.added_to(self.start.get(knob), value)
        return ordered if isinstance(ordered, tuple) and set(ordered) == set(value) else value
