"""Chooses the reader for a file, and gathers its events into curves."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from autotune.core.curve import Curve, CurveRecorder, Points
from autotune.core.errors import BadInputError
from autotune.core.events import Event, LogPatterns, Metric, Restart
from autotune.core.rivals import MetricRecorder, Rival
from autotune.logs import LogReader, main_metric
from autotune.logs.files.scalars import ScalarLog
from autotune.logs.files.tables import read_json_table, read_table
from autotune.logs.files.text import Log, TextLog, read_file
from autotune.logs.files.trackers import (
    KitLog,
    event_files,
    has_json_lines,
    has_kit_lines,
    listed_objects,
    read_tensorboard,
    read_trainer_state,
)
from autotune.logs.names import names_of

_NO_PATTERNS = LogPatterns()


@dataclass(frozen=True)
class Survey:
    """All that a file holds. The curve's metric is the one asked for, or else the first."""

    format: str | None
    curve: Curve
    metrics: Mapping[str, Points]
    notes: tuple[str, ...] = ()  # on how it was read
    rivals: Mapping[str, tuple[Rival, ...]] = field(default_factory=dict)  # of each metric

    @property
    def main_metric(self) -> str | None:
        return main_metric(self.metrics)

    def shown_metric(self, wanted: str | None) -> str | None:
        return wanted if self.points_of(wanted) else self.main_metric

    def points_of(self, metric: str | None) -> Points:
        """The metric's points, under this name or another stack's name for it."""
        return self.curve_of(metric).metric

    def curve_of(self, metric: str | None) -> Curve:
        name = next((name for name in names_of(metric) if name in self.metrics), "")
        return replace(self.curve, metric=self.metrics.get(name, ()), rivals=self.rivals.get(name, ()))


class Surveyor:
    """Records every metric of a run, in bounded memory."""

    def __init__(self, metric: str | None) -> None:
        self._metric = metric
        self._metrics: dict[str, MetricRecorder] = {}

    def feed(self, event: Event) -> None:
        if isinstance(event, Metric):
            for name in dict.fromkeys([event.origin.metric if event.origin else event.name, event.name]):
                self._metrics.setdefault(name, MetricRecorder(name)).add(event)
        elif isinstance(event, Restart):
            for recorder in self._metrics.values():
                recorder.rewind(event.step)

    def survey(self, format: str | None, curve: Curve) -> Survey:
        found = {name: result for name, recorder in self._metrics.items() if (result := recorder.result())[0]}
        metrics, rivals = (
            {name: each[0] for name, each in found.items()},
            {name: each[1] for name, each in found.items()},
        )
        survey = Survey(format, curve, metrics, rivals=rivals)
        return replace(survey, curve=survey.curve_of(self._metric or next(iter(found), None)))


def open_log(
    path: Path,
    *,
    metric: str | None = None,
    patterns: LogPatterns = _NO_PATTERNS,
    columns: Mapping[str, str] | None = None,
    format: str | None = None,
) -> Log:
    """A file's name tells its kind; a log's lines tell its format."""
    suffix = path.suffix.lower()
    try:
        if path.is_dir():
            state = path / "trainer_state.json"
            scalars = read_trainer_state(state) if state.exists() else read_tensorboard(event_files(path))
        elif "tfevents" in path.name:
            scalars = read_tensorboard([path])
        elif suffix in (".csv", ".tsv"):
            scalars = read_table(path, columns or {})
        elif suffix in (".json", ".jsonl") and (lines := listed_objects(path)):
            return TextLog(str(path), lines, LogReader(patterns, format=format, metric=metric))
        elif suffix == ".json" and not has_json_lines(path):
            scalars = read_json_table(path, columns or {}) or read_trainer_state(path)
        elif suffix == ".jsonl" and not patterns.loss and has_kit_lines(path):
            return KitLog(path, metric)
        else:
            return TextLog(str(path), read_file(path), LogReader(patterns, format=format, metric=metric))
    except OSError as error:
        raise BadInputError(f"{path}: cannot be read: {error.strerror}") from None
    return ScalarLog(path, scalars, metric, columns or {})


def survey(
    path: Path,
    *,
    metric: str | None = None,
    patterns: LogPatterns = _NO_PATTERNS,
    columns: Mapping[str, str] | None = None,
    listeners: Sequence[Callable[[Event], None]] = (),
) -> Survey:
    source = open_log(path, metric=metric, patterns=patterns, columns=columns)
    recorder, surveyor = CurveRecorder(metric), Surveyor(metric)
    for event in source:
        for feed in (recorder.feed, surveyor.feed, *listeners):
            feed(event)
    return replace(surveyor.survey(source.format, recorder.curve()), notes=source.notes)


def read_curve(
    path: Path, *, metric: str | None, patterns: LogPatterns = _NO_PATTERNS, columns: Mapping[str, str] | None = None
) -> Curve:
    """A log is read as a trial's would be, and what that misses by its names: a reference ran on another stack."""
    try:
        curve = survey(path, metric=metric, patterns=patterns, columns=columns).curve
    except BadInputError:
        if patterns != _NO_PATTERNS:
            with contextlib.suppress(BadInputError):
                return read_curve(path, metric=metric, columns=columns)
        raise
    if patterns != _NO_PATTERNS and not (curve.loss and curve.metric):
        with contextlib.suppress(BadInputError):
            by_names = read_curve(path, metric=metric, columns=columns)
            first, second = (by_names, curve) if by_names.loss and not curve.loss else (curve, by_names)
            return first if first.metric else replace(first, metric=second.metric, rivals=second.rivals)
    return curve
