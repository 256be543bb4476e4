"""The answer for one log, and its JSON."""

from __future__ import annotations

import json
import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass

from autotune.core.findings import Finding
from autotune.diagnosis.advice import Advice
from autotune.diagnosis.comparison import ReferenceComparison, Spread

_BATCH = 10_000  # numbers turned into text at a time: a long log has millions


@dataclass(frozen=True)
class Saving:
    seconds: float  # that the log goes on for after the stop
    of_seconds: float  # from its first record to its last
    unlogged_seconds: float | None  # that the rest of a full run would take at the same pace


@dataclass(frozen=True)
class Diagnosis:
    """`loss` and `metrics` hold every value as printed. `stop_at` is where a live trial would have been stopped."""

    log: str
    format: str | None = None
    loss: Sequence[float] = ()
    metrics: Mapping[str, Sequence[float]] = field(default_factory=dict)
    overflows: int | None = None  # None where the log does not report them
    findings: tuple[Finding, ...] = ()  # the one that stops the run comes first
    stop_at: int | None = None
    advice: Advice | None = None
    saving: Saving | None = None
    comparison: ReferenceComparison | None = None
    spread: Spread | None = None
    notes: tuple[str, ...] = ()
    error: str | None = None  # why the command could not read the log; `autotune.diagnose` raises instead

    def to_json(self) -> str:
        """One line, as `autotune diagnose --json` prints it."""
        return "".join(json_pieces(self))


def json_pieces(value: object) -> Iterator[str]:
    """JSON in pieces of bounded size, with NaN and the infinities as strings."""
    if is_dataclass(value) or isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate((value if isinstance(value, dict) else vars(value)).items()):
            yield f"{', ' * bool(index)}{json.dumps(key)}: "
            yield from json_pieces(item)
        yield "}"
    elif isinstance(value, array):
        yield "["
        for start in range(0, len(value), _BATCH):
            batch = [number if math.isfinite(number) else str(number) for number in value[start : start + _BATCH]]
            yield ", " * bool(start) + json.dumps(batch)[1:-1]
        yield "]"
    else:
        yield json.dumps(str(value) if isinstance(value, float) and not math.isfinite(value) else value, default=vars)
