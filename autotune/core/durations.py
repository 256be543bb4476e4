"""Lengths of time, as they are written for people."""

from __future__ import annotations

_MINUTE, _HOUR, _DAY = 60, 3600, 86400


def show_duration(seconds: float, *, of_devices: bool = False) -> str:
    """Device time stays in hours however long it is, since budgets are given in them."""
    prefix = "device-" * of_devices
    if seconds < _MINUTE:
        return f"{seconds:.0f} {prefix}second{'s' * (round(seconds) != 1)}"
    if seconds < _HOUR:
        return f"{seconds / _MINUTE:.1f} {prefix}minutes"
    if seconds < 2 * _DAY or of_devices:
        return f"{seconds / _HOUR:,.1f} {prefix}hours"
    return f"{seconds / _DAY:.1f} days"
