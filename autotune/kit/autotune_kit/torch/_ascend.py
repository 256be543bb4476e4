"""What differs under torch_npu, which the script imports for itself."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator

import torch

from autotune_kit._apply.knobs import RecipeError
from autotune_kit._apply.torch.scaler import chip_overflowed
from autotune_kit._settings import ascend_options


def configure_ascend(
    *, precision_mode: str | None = None, matmul_allow_hf32: bool | None = None, conv_allow_hf32: bool | None = None
) -> None:
    """Call it once, after `import torch_npu` and before any tensor exists. Without torch_npu it does nothing."""
    npu = getattr(torch, "npu", None)
    if npu is None:
        return
    for mode in ascend_options(precision_mode=precision_mode).values():
        npu.set_option({"ACL_PRECISION_MODE": mode})  # torch_npu does not read it from the environment.
    for name, allowed in ascend_options(matmul_allow_hf32=matmul_allow_hf32, conv_allow_hf32=conv_allow_hf32).items():
        backend = getattr(npu, name.split("_")[0], None)
        if backend is None:
            raise RecipeError(f"This torch_npu cannot set {name}")
        backend.allow_hf32 = allowed


@contextmanager
def chip_flag_kept(device: torch.device) -> Iterator[None]:
    """Keeps the chip's overflow flag as it is, so that the training does not take the probe's overflows for its own."""
    sample = torch.ones(1, dtype=torch.float16, device=device)
    was_set = chip_overflowed([sample])
    try:
        yield
    finally:
        chip_overflowed([sample])
        if was_set:
            sample.mul_(65504).mul_(2)  # Only an overflow can set the flag.
