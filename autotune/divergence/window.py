"""Under `reference.window`, the loss is compared between two steps, and by its means.

Another seed gives other batches, so single steps would differ by their noise however faithful the port.
"""

from __future__ import annotations

import math
from collections import defaultdict

from autotune.core.curve import Points, is_measured
from autotune.core.reference import Reference

PARTS = 4  # enough that a loss which parts late is not averaged away


def window_error(loss: Points, reference: Reference) -> float | None:
    """The relative difference of the mean losses, averaged over the window's parts. None if it has no point there."""
    import numpy as np  # it would slow the start of every command

    assert reference.window
    first, last = reference.window
    ours = [(step, value) for step, value in loss if first <= step <= last]
    if not ours or not is_measured(ours[-1][1]):  # a run that ends as NaN is infinitely wrong
        return math.inf if ours else None
    theirs = np.array([point for point in reference.curves[0].loss if is_measured(point[1])])
    parts = defaultdict(list)
    for step, value in ours:
        if is_measured(value):
            parts[min(PARTS - 1, PARTS * (step - first) // (last - first))].append((step, value))
    error = 0.0
    for steps, values in (np.array(points).T for points in parts.values()):
        expected = np.interp(steps, theirs[:, 0], theirs[:, 1])
        error += abs((values - expected).sum()) / np.abs(expected).mean()
    return float(error / sum(map(len, parts.values())))
