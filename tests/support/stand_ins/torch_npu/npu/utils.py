from torch_npu import device


def npu_check_overflow(tensor):
    """A 910A reads its flag and clears it. A 910B has none, and sums the tensor."""
    return device.chip.check_overflow() if device.NAME == "910A" else not tensor.float().sum().isfinite()
