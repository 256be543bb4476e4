"""Outcomes that only an engine can give."""

from __future__ import annotations

from collections.abc import Callable

from autotune.core.trial import Ending, Fault, Outcome
from autotune.worker.outcomes import failed
from autotune.worker.training import cause_of

WAITING = "waiting for devices"


def broken(fault: Fault, detail: str, nodes: tuple[str, ...] = ()) -> Outcome:
    return Outcome(Ending.INFRASTRUCTURE, fault=fault, detail=detail, nodes=nodes)


def always_ending(run: Callable[[], Outcome]) -> Outcome:
    """The driver waits for an ending, so even a fault of our own must give one."""
    try:
        return run()
    except Exception as error:
        if isinstance(error, OSError) and error.errno:  # Ray's timeouts are OSErrors too, but have no number
            return failed(cause_of(error))
        return broken(Fault.LOST, f"its worker failed: {type(error).__name__}: {error}")
