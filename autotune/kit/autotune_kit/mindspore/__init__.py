"""Applies a recipe to a MindSpore network, for `Model` or a hand-written loop, in graph or PyNative mode."""

from autotune_kit.mindspore._ascend import configure_ascend
from autotune_kit.mindspore._training import Training, prepare

__all__ = ["Training", "configure_ascend", "prepare"]
