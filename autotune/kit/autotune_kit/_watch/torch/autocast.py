"""Sees the script's autocast regions, and turns them off on request."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Callable, Iterator

import torch

from autotune_kit._nested import replaced
from autotune_kit._watch.run import Run
from autotune_kit.torch._precision import HALF_DTYPES, enter_disabled


class Autocast:
    def __init__(self, run: Run) -> None:
        self.script_dtype: Any = None  # of the regions in which it trains
        self.entered = 0  # regions in half precision
        self._is_off = run.request.knobs.amp_level == "O0"
        run.patch(torch.autocast, "__enter__", self._enter, guarded=False)

    @contextmanager
    def off(self) -> Iterator[None]:
        """Also for regions that begin later, such as the one that Accelerate puts inside `forward`."""
        with replaced(vars(self), "_is_off", True):
            yield

    def _enter(self, enter: Callable[[Any], Any], region: Any) -> Any:
        if not region._enabled:
            return enter(region)
        if torch.is_grad_enabled():
            self.script_dtype = self.script_dtype or region.fast_dtype
        if self._is_off:
            return enter_disabled(enter, region)
        self.entered += region.fast_dtype in HALF_DTYPES
        return enter(region)
