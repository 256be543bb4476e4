"""The patches are made when this file is imported."""

from __future__ import annotations

from autotune_kit._apply.patcher import Patcher
from autotune_kit._apply.torch.mixing import allow_mixed_dtypes

allow_mixed_dtypes(Patcher())
