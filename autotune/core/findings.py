"""Something seen in a run or a config, with evidence that a user can read."""

from __future__ import annotations

from dataclasses import dataclass

NON_FINITE = "non-finite"
NON_FINITE_GRADIENT = "non-finite-gradient"
LOSS_RISE = "loss-rise"
EXPLOSION = "explosion"
FLAT_LOSS = "flat-loss"
CHANCE_LOSS = "chance-loss"
ZERO_LOSS = "zero-loss"
SCALE_COLLAPSE = "scale-collapse"
FROZEN_METRIC = "frozen-metric"
METRIC_COLLAPSE = "metric-collapse"
BEHIND_REFERENCE = "behind-reference"
OVERFLOWS = "overflows"  # never a reason to stop
PRECISION_ERROR = "precision-error"  # the probe saw a fault that the loss does not show yet
STOCK_PRUNER = "stock-pruner"


@dataclass(frozen=True)
class Finding:
    kind: str
    step: int
    evidence: str


@dataclass(frozen=True)
class Mismatch:
    """A difference in meaning between two configs, or a trap in one."""

    kind: str
    evidence: str


GLOBAL_BATCH = "global-batch"
