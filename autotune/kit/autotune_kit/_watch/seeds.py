"""Shifts what the script passes to the global seeding calls."""

from __future__ import annotations

from numbers import Integral
from typing import Any, Callable

from autotune_kit._nested import replaced

STRIDE = 1_000_003  # scripts add their rank or epoch to a seed, so a shift of 1 would repeat another's numbers


class Seeds:
    def __init__(self, shift: int) -> None:
        self.shifted_calls = 0
        self._shift = shift
        self._is_seeding = False

    def call(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_seeding:  # `torch.manual_seed` goes on to seed each device
            return original(*args, **kwargs)
        keywords = {name: self._shifted(value) if name in ("seed", "a") else value for name, value in kwargs.items()}
        with replaced(vars(self), "_is_seeding", True):
            return original(*map(self._shifted, args[:1]), *args[1:], **keywords)

    def _shifted(self, seed: Any) -> Any:
        if not isinstance(seed, Integral):
            return seed
        self.shifted_calls += 1
        return (int(seed) + STRIDE * self._shift) % 2**31
