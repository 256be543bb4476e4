"""The probe for PyTorch, which attach and the kit share."""

from autotune_kit._probe.torch.updates import TorchProbe

__all__ = ["TorchProbe"]
