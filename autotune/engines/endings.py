"""Outcomes that only an engine can give."""

from __future__ import annotations

from collections.abc import Callable

from autotune.values.trial import Ending, Fault, Outcome

WAITING = "waiting for devices"


def broken(fault: Fault, detail: str, nodes: tuple[str, ...] = ()) -> Outcome:
    return Outcome(Ending.INFRASTRUCTURE, fault=fault, detail=detail, nodes=nodes)


def always_ending(run: Callable[[], Outcome]) -> Outcome:
    """The driver waits for an ending, so even a fault of our own must give one."""
    try:
        return run()
    except Exception as error:
        return broken(Fault.LOST, f"its worker failed: {type(error).__name__}: {error}")
