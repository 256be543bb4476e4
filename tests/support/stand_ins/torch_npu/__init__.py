"""Stands in for torch_npu 2.7.1, and does what its source does wherever autotune meets it.

It has no device type of its own: its tensors are the CPU's, and the emulator supplies a chip's arithmetic and flag.
"""

import atexit
import importlib

import torch

from torch_npu import npu, optim  # noqa: F401


def _save(*args, **kwargs):
    return torch.serialization.save(*args, **kwargs)


def __getattr__(name):
    """Operators are declared on first use, since a process can declare each only once."""
    if not name.startswith("npu_"):
        raise AttributeError(name)
    importlib.import_module("torch_npu.operators")
    return getattr(torch.ops.npu, name)


torch.npu, torch.save = npu, _save
atexit.register(npu.shut_down)
