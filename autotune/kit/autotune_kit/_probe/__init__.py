"""Finds where half precision goes wrong. This package knows no framework."""

from autotune_kit._probe.modules import Probe, host_random_state_kept

__all__ = ["Probe", "host_random_state_kept"]
