"""The two sides as every check sees them, and the findings before those of one cause are merged."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from autotune_kit._step.schema import Call, Difference, Group, Replay, Setting, Side, Weight


@dataclass(frozen=True)
class Lead:
    kind: str
    module: str | None
    what: str  # was seen, with the two values
    why: str = ""
    cause: Hashable = None  # leads of one kind and cause make one finding
    position: int = 0  # among the port's calls
    line: str | None = None  # unless the kind and the position tell it
    is_slight: bool = False
    harm: str = ""  # by which it is ranked, if not by its kind


@dataclass(frozen=True)
class Sides:
    reference: Side
    replay: Replay
    is_split: bool = False  # the two sides divide a step into different backward passes

    @property
    def port(self) -> Side:
        return self.replay.port

    @property
    def tolerance(self) -> float:
        return max(self.port.tolerance, self.reference.tolerance)

    def calls(self) -> Iterator[tuple[int, Call, Call]]:
        return ((i, self.port.calls[i], self.reference.calls[j]) for i, j in self.replay.pairs)

    def weights(self) -> Iterator[tuple[Weight, Weight]]:
        for ours, sources in zip(self.port.weights, self.replay.sources, strict=True):
            yield from ((ours, self.reference.weights[number]) for number in sources)

    def trained(self) -> Iterator[tuple[Weight, Weight, Group, Group]]:
        for ours, theirs in self.weights():
            if ours.group is not None and theirs.group is not None:
                yield ours, theirs, self.port.groups[ours.group], self.reference.groups[theirs.group]

    def is_before_layers(self, difference: Difference) -> bool:
        first = next((i for i, call in enumerate(self.port.calls) if call.weights), 0)
        return difference.kind != "layer" and difference.seen_at == first

    def module_from(self, position: int) -> str | None:
        """The port's first module call from there on, for what has no path of its own."""
        modules = (call for call in self.port.calls[position:] if call.is_module and call.family != "loss")
        return next((call.path for call in modules), None)

    def position_of(self, their_position: int) -> int:
        """Where a call that the reference alone makes would stand in the port."""
        later = ((j, i) for i, j in self.replay.pairs if j >= their_position)
        return min(later, default=(0, len(self.port.calls)))[1]


def differ(ours: Setting | None, theirs: Setting | None) -> bool:
    """A value that one side does not tell is no difference."""
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        return not math.isclose(ours, theirs, rel_tol=1e-4)
    return ours is not None and theirs is not None and str(ours).lower() != str(theirs).lower()


def shape_text(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "a scalar"


def times(ratio: float) -> str:
    """Words a ratio, as in "9 times" or "1/1024 of"."""
    return f"1/{1 / ratio:.4g} of" if 0 < ratio < 0.51 else f"{ratio:.4g} times"


def percent(share: float) -> str:
    return f"{100 * share:.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"


def listed(names: Iterable[str | None]) -> str:
    quoted = [f"`{name}`" for name in dict.fromkeys(names) if name]
    return ", ".join(quoted[:3]) + (f" and {len(quoted) - 3} more" if quoted[3:] else "")


def label(call: Call) -> str:
    if call.is_module:
        return f"`{call.path}` ({call.name})" if call.path != call.name else f"`{call.name}`"
    return f"`{call.name}()`" + (f" in `{call.path}`" if call.path else "")
