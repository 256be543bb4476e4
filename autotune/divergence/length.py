"""How long a run is, and so how long a symptom must last before it is more than a phase."""

from __future__ import annotations

LONG_PHASE = 2000  # steps: a usual warm-up, and the usual window of a dynamic loss scale
SLOW_START = 0.25  # of a short run


def begins_late(first: int, second: int | None) -> bool:
    """Whether a log whose first reports have these steps is an excerpt, or a run that resumed from a checkpoint."""
    return first > max(2 * ((second or first) - first), 50)


def patience(steps: int | None, share: float) -> float:
    """In steps: this share of a short run, but only a twentieth of a long one, whose start is a smaller part of it."""
    if steps is None:
        return 3 * LONG_PHASE  # longer than ImageNet's first epoch, which some schedules spend at a rate near 0
    return min(share * steps, max(LONG_PHASE, steps / 20))


def is_under_way(steps: int | None, step: int, evaluations: int) -> bool:
    """Whether the run has made enough updates for a working model to have changed at all."""
    counts_epochs = step <= evaluations
    return steps is None or counts_epochs or step >= min(steps / 4, LONG_PHASE)
