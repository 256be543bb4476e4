"""The values that a search may give each knob."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from autotune.core.recipe import Scalar, Value


def names_in(value: Value) -> tuple[str, ...]:
    """The entries of a list knob, such as `fp32_ops`. One that is not set has none."""
    return tuple(map(str, value)) if isinstance(value, tuple) else ()


@dataclass(frozen=True)
class Choices:
    """In the user's order. The starting value need not be among them."""

    choices: tuple[Value, ...]


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = False
    integer: bool = False


@dataclass(frozen=True)
class Subset:
    """Names that may be added to the user's own list. With `auto`, the kit's probe supplies them."""

    subset_of: tuple[str, ...]
    auto: bool = False

    def added_to(self, own: Value, names: Iterable[Scalar]) -> Value:
        """The one written form of a list: the user's own entries, then ours in the candidates' order."""
        pins, wanted = own if isinstance(own, tuple) else (), set(names)
        added = tuple(name for name in self.subset_of if name in wanted and name not in pins)
        return pins + added if added else own


Dimension = Choices | Range | Subset
Space = Mapping[str, Dimension]
