"""Events in, findings out: whether a run should be stopped, and how far it is from the reference.

This package knows no log format, recipe or study, and touches no file, clock or process, so that a live trial,
a saved log and a benchmark get the same answer. It never looks ahead of the event that it is given.
"""

from autotune.divergence.compare import LossError, loss_error, mode_of, reference_of, score
from autotune.divergence.watch import Watch

__all__ = ["LossError", "Watch", "loss_error", "mode_of", "reference_of", "score"]
