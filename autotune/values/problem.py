"""All that the search knows besides the history."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from autotune.values.recipe import Recipe
from autotune.values.reference import Reference
from autotune.values.space import Space

SamplerName = Literal["guided", "tpe", "random"]


@dataclass(frozen=True)
class Budget:
    """Confirmation is included."""

    trials: int = 30
    device_hours: float | None = None


def _forbids_nothing(recipe: Recipe) -> str | None:
    return None


@dataclass(frozen=True)
class Problem:
    reference: Reference
    start: Recipe  # the user's config: a value for every knob in `space`, and perhaps for others
    space: Space
    budget: Budget = field(default_factory=Budget)
    confirm_runs: int = 3
    sampler: SamplerName = "guided"
    seed: int = 0  # the search's, and the trials' first
    has_seed_knob: bool = True
    steps: int | None = None  # of a full run
    devices: float = 1  # of one trial, on all its nodes
    checkpoint_until: int | None = None  # set when trials may start from the user's checkpoint
    parallel: int = 1
    forbids: Callable[[Recipe], str | None] = field(default=_forbids_nothing, compare=False)  # gives the reason
