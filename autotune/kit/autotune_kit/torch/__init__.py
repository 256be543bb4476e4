"""Applies a recipe to a PyTorch model on `cpu`, `cuda` or `npu`, in fp16 or bf16."""

from autotune_kit.torch._ascend import configure_ascend
from autotune_kit.torch._training import Training, prepare

__all__ = ["Training", "configure_ascend", "prepare"]
