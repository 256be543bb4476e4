"""The study's memory: Optuna's storage and the run folder's manifest. Only this package imports Optuna.

It stores facts and knows nothing of engines, or of what the search will make of them.
"""

from autotune.study.snapshot import read_snapshot

__all__ = ["read_snapshot"]
