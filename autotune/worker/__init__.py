"""Starts, watches and ends one training command on one node.

It may not know of the study, the search, the target file or the engine: a spec comes in, and an outcome goes out.
"""

from autotune.worker.foreground import run_in_foreground
from autotune.worker.node_info import start_problems
from autotune.worker.one_off import AttachedRun, run_attached
from autotune.worker.orphans import sweep
from autotune.worker.placement import Placement
from autotune.worker.trial import run_trial

__all__ = ["AttachedRun", "Placement", "run_attached", "run_in_foreground", "run_trial", "start_problems", "sweep"]
