"""What the kit, attach and replay all need to know of PyTorch and MindSpore. It imports neither."""

from __future__ import annotations

from typing import Any

FRAMEWORKS = ("torch", "mindspore")
# The names under which DistributedDataParallel, torch.compile and MindSpore's mixed precision hold the user's model.
WRAPPERS = ("module", "_orig_mod", "_backbone")


def world_size(framework: Any) -> int:
    """The number of ranks that train together. `framework` is its top module."""
    if framework.__name__ == "mindspore":
        communication = framework.communication
        return int(communication.get_group_size()) if communication.GlobalComm.INITED else 1
    distributed = framework.distributed
    return int(distributed.get_world_size()) if distributed.is_available() and distributed.is_initialized() else 1
