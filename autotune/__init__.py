"""Find the smallest change to a training config that recovers a reference run's accuracy.

The names in `__all__` are public, as is `autotune_kit`. Everything else is internal.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from autotune.core.errors import AutotuneError, BadInputError, BrokenSetupError

if TYPE_CHECKING:
    from autotune.api import run
    from autotune.diagnosis import Diagnosis, diagnose
    from autotune.report.result import Result, read_result
    from autotune.study.pruner import DivergencePruner

__version__ = "0.1.0"
__all__ = [
    "AutotuneError",
    "BadInputError",
    "BrokenSetupError",
    "Diagnosis",
    "DivergencePruner",
    "Result",
    "diagnose",
    "read_result",
    "run",
]

# Imported on first use: Optuna alone would double the time that `autotune diagnose` takes.
_HOMES = {
    "Diagnosis": "autotune.diagnosis",
    "DivergencePruner": "autotune.study.pruner",
    "Result": "autotune.report.result",
    "diagnose": "autotune.diagnosis",
    "read_result": "autotune.report.result",
    "run": "autotune.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autotune' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
