"""Turns a script's training step into a function of the batch, which can be traced as often as is needed."""

from importlib import import_module
from typing import Any

_ADAPTERS = {"torch": "TorchAdapter", "mindspore": "MindSporeAdapter"}


def adapter_class(framework: str) -> Any:
    return getattr(import_module(f"{__name__}.{framework}"), _ADAPTERS[framework])
