from torch_npu.npu.amp.grad_scaler import GradScaler  # noqa: F401
