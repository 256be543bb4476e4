"""What attach and `compare` both need to know of PyTorch and MindSpore. It imports neither."""

from __future__ import annotations

from typing import Any

FRAMEWORKS = ("torch", "mindspore")


def world_size(framework: Any) -> int:
    """Returns the number of ranks that train together. `framework` is its top module."""
    if framework.__name__ == "mindspore":
        communication = framework.communication
        return int(communication.get_group_size()) if communication.GlobalComm.INITED else 1
    distributed = framework.distributed
    return int(distributed.get_world_size()) if distributed.is_available() and distributed.is_initialized() else 1
