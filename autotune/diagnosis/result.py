"""The answer for one log, and its JSON."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from autotune.core.events import Unit
from autotune.core.findings import Finding
from autotune.diagnosis.advice import Advice
from autotune.diagnosis.comparison import ReferenceComparison
from autotune.diagnosis.spread import RunResult, Spread
from autotune.diagnosis.time_saved import Saving
from autotune.logs.files import Survey

_BATCH = 10_000  # numbers turned into text at a time: a long log has millions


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


@dataclass(frozen=True)
class DiagnosedLog:
    """A diagnosis, with what it takes to draw it and to set it beside other runs."""

    diagnosis: Diagnosis
    survey: Survey
    runs: tuple[RunResult, ...]
    unit: Unit
    too_little: str | None  # why the lack of a stop says nothing of the run
    has_recovered: bool  # from what a live trial would have been stopped for
    should_stop: bool  # false of a run that a live trial would have lost, if it ended as well as the reference
    doubts: tuple[str, ...]  # sentences that stand against an all-clear


def json_pieces(diagnosis: Diagnosis) -> Iterator[str]:
    yield f'{{"log": {_dump(diagnosis.log)}, "format": {_dump(diagnosis.format)}, "loss": '
    yield from _numbers(diagnosis.loss)
    yield ', "metrics": {'
    for index, (name, values) in enumerate(diagnosis.metrics.items()):
        yield f"{', ' if index else ''}{_dump(name)}: "
        yield from _numbers(values)
    rest = ("overflows", "findings", "stop_at", "advice", "saving", "comparison", "spread", "notes", "error")
    yield "}, " + _dump({key: getattr(diagnosis, key) for key in rest})[1:]


def _numbers(values: Sequence[float]) -> Iterator[str]:
    yield "["
    for start in range(0, len(values), _BATCH):
        batch = [value if math.isfinite(value) else str(value) for value in values[start : start + _BATCH]]
        yield (", " if start else "") + json.dumps(batch)[1:-1]
    yield "]"


def _dump(value: object) -> str:
    return json.dumps(_plain(value))


def _plain(value: object) -> object:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(dataclasses.asdict(value))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
