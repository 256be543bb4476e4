"""What the checks are given."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median

from autotune.core.curve import is_measured
from autotune.core.problem import Problem
from autotune.core.trial import TRAINED, Ending, History, Outcome, Plan


@dataclass(frozen=True)
class TrainedRun:
    number: int
    plan: Plan
    outcome: Outcome

    @property
    def name(self) -> str:
        return f"trial {self.number}" if self.number >= 0 else "your own run under `tried`"

    @cached_property
    def loss_range(self) -> tuple[float, float] | None:
        """The first loss and the last, which is a median over the closing twentieth, since batches are noisy."""
        values = [value for _, value in self.outcome.curve.loss if is_measured(value)]
        return (values[0], median(values[-1 - len(values) // 20 :])) if len(values) > 1 else None


@dataclass(frozen=True)
class Facts:
    problem: Problem
    history: History = ()
    value_is_logged: bool = False  # the reference's value was read from its log, and not stated
    accepted: tuple[str, ...] = ()  # the target's `accept`
    code_then: Mapping[str, str] = field(default_factory=dict)  # a digest of each file that the first trial ran
    code_now: Mapping[str, str] = field(default_factory=dict)
    is_evaluated: bool = False  # the score comes from `trial.evaluate`
    unreached: Mapping[str, str] = field(default_factory=dict)  # knobs that the logs show unchanged, with the evidence
    doubted: Mapping[str, str] = field(default_factory=dict)  # knobs that the job's files may ignore, likewise
    has_ended: bool = False  # the search has given its verdict

    @cached_property
    def runs(self) -> list[TrainedRun]:
        ended = (TrainedRun(t.number, t.plan, t.outcome) for t in self.history if t.outcome)
        return [run for run in ended if run.outcome.ending in TRAINED]

    @cached_property
    def ours(self) -> list[TrainedRun]:
        """The runs without those that the user had tried."""
        return [run for run in self.runs if run.number >= 0]

    @cached_property
    def finished(self) -> list[TrainedRun]:
        return [run for run in self.runs if run.outcome.ending is Ending.FINISHED]
