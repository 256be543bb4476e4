"""What a probe of a few training steps found."""

from __future__ import annotations

from dataclasses import dataclass

from autotune.core.recipe import Recipe


@dataclass(frozen=True)
class Suspect:
    name: str  # as `fp32_ops` takes it
    score: float  # 0 when the probe saw nothing wrong
    evidence: str
    module_class: str = ""
    module: str | None = None  # the path of the enclosing module
    line: str | None = None  # such as `train.py:24`
    source: str = ""  # the text of that line
    rounded_at: str | None = None  # the line that rounded its input
    op: str | None = None
    kind: str | None = None  # overflow, underflow, rounding, state or kernel


@dataclass(frozen=True)
class Probe:
    """Every candidate for fp32, the likeliest culprit first."""

    ranking: tuple[Suspect, ...]
    loss_scale: float | None = None  # that suits the gradients, whether or not the script's own will do
    needed_scale: float | None = None  # None when the script's own will do
    faulty: tuple[str, ...] = ()  # the suspects that half precision breaks at any scale, worst first
    fix: Recipe | None = None  # the knobs that removed the error when they were probed
    unchecked: tuple[str, ...] = ()  # what was not looked at, and why
    step: int = 0  # the update at which a fault first showed, or else the last one that was probed
    gradient_error: float | None = None  # relative to fp32, at the worst of the probed updates
    lost_updates: float | None = None  # the share of the change to the weights that was rounded away
