"""Events in, findings out: whether a run should be stopped, and how far it is from the reference.

This package knows no log format, recipe or study, and touches no file, clock or process, so that a live trial,
a saved log and a benchmark get the same answer. It never looks ahead of the event that it is given.
"""

from autotune.divergence.detector import Detector, RunJudge, replay
from autotune.divergence.loss_difference import LossError, loss_error
from autotune.divergence.reference_curves import events_of

__all__ = ["Detector", "LossError", "RunJudge", "events_of", "loss_error", "replay"]
