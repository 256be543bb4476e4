"""What the GPU run achieved, and what it takes to match it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from autotune.core.curve import Curve

Mode = Literal["max", "min"]
Take = Literal["last", "best", "curve"]

FINAL_EVALUATION = "final-evaluation"  # in `accept`, it lets a score from before the run's end count
WINDOW_START = "window-start"  # in `accept`, it allows trials that do not continue a checkpoint
EARLY_STOP = "early-stop"  # in `accept`, it allows a run that ends before the length that its log announces
SAME_SEED = "same-seed"  # in `accept`, it lets repeats on one seed confirm a recipe


@dataclass(frozen=True)
class Reference:
    """With `take: curve` the score is the mean relative loss error: the mode is min and the value 0."""

    metric: str
    mode: Mode
    values: tuple[float, ...]  # one for each seed
    tolerance: float  # in the metric's units, above 0
    take: Take = "last"
    curves: tuple[Curve, ...] = ()
    window: tuple[int, int] | None = None  # the only steps that are compared; `take` is then curve
    needs_final_evaluation: bool = True  # False for a job that is known to end without one
    may_stop_early: bool = False  # the job is known to end before the length that its log announces

    @property
    def value(self) -> float:
        return math.fsum(self.values) / len(self.values)

    def shortfall(self, score: float | None) -> float:
        """How much worse than the reference: negative if better, infinite with no finite score."""
        if score is None or not math.isfinite(score):
            return math.inf
        return self.value - score if self.mode == "max" else score - self.value

    def is_met_by(self, score: float | None) -> bool:
        # 78.3 - 78.0 is not exactly 0.3 in binary.
        return self.shortfall(score) <= self.tolerance * (1 + 1e-9)
