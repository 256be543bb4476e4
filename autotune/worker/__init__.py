"""Starts, watches and ends one training command on one node.

It may not know of the study, the search, the target file or the engine: a spec comes in, and an outcome goes out.
"""

from autotune.worker.endings import combine
from autotune.worker.facts import inspect_node
from autotune.worker.folder import clean_up
from autotune.worker.leftovers import sweep
from autotune.worker.placement import Placement, lease_ports
from autotune.worker.secrets import redact
from autotune.worker.trial import run_trial

__all__ = ["Placement", "clean_up", "combine", "inspect_node", "lease_ports", "redact", "run_trial", "sweep"]
