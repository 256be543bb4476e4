"""Chooses the reader for a file, and gathers its events into curves."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.core.curve import Curve, CurveRecorder, Points, Rival
from autotune.core.errors import BadInputError
from autotune.core.events import Event, LogPatterns, Metric, Restart
from autotune.core.rivals import MetricRecorder
from autotune.logs.files import tables
from autotune.logs.files.text import Log, TextLog, read_file
from autotune.logs.names import main_metric, names_of
from autotune.logs.reader import NO_PATTERNS, LogReader


@dataclass(frozen=True)
class Survey:
    """All that a file holds. The curve's metric is the one asked for, or else the first."""

    format: str | None
    curve: Curve
    metrics: Mapping[str, Points]
    rivals: Mapping[str, tuple[Rival, ...]]  # of each metric
    notes: tuple[str, ...] = ()  # on how it was read

    @property
    def main_metric(self) -> str | None:
        return main_metric(self.metrics)

    def curve_of(self, metric: str | None) -> Curve:
        """The curve with this metric, which the file may hold under another stack's name for it."""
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
        metrics = {name: points for name, (points, _) in found.items()}
        survey = Survey(format, curve, metrics, {name: rivals for name, (_, rivals) in found.items()})
        return replace(survey, curve=survey.curve_of(self._metric or next(iter(found), None)))


def open_log(path: Path, reader: LogReader, columns: Mapping[str, str]) -> Log:
    """A file's name tells its kind, and a text log's lines tell its format."""
    suffix = path.suffix.lower()
    try:
        if path.is_dir() and (path / "trainer_state.json").exists():
            found = tables.read_json(path / "trainer_state.json", columns)
        elif path.is_dir() or "tfevents" in path.name:
            found = tables.read_tensorboard(path)
        elif suffix in (".csv", ".tsv"):
            found = tables.read_csv(path, columns)
        elif suffix == ".jsonl" and not reader.patterns.loss and tables.has_kit_lines(path):
            return Log(tables.read_kit_events(path, reader.metric or "metric"), "kit")
        else:
            found = tables.read_json(path, columns) if suffix in (".json", ".jsonl") else read_file(path)
    except OSError as error:
        raise BadInputError(f"{path}: cannot be read: {error.strerror}") from None
    if isinstance(found, tables.Scalars):
        return tables.scalar_log(path, found, reader.metric, columns)
    return TextLog(str(path), found, reader)


def survey(
    path: Path,
    *,
    metric: str | None = None,
    patterns: LogPatterns = NO_PATTERNS,
    columns: Mapping[str, str] | None = None,
    on_event: Callable[[Event], None] = lambda _: None,
) -> Survey:
    log = open_log(path, LogReader(patterns, metric=metric), columns or {})
    recorder, surveyor = CurveRecorder(metric), Surveyor(metric)
    for event in log.events:
        for feed in (recorder.feed, surveyor.feed, on_event):
            feed(event)
    return replace(surveyor.survey(log.format, recorder.curve()), notes=log.notes)


def read_curve(
    path: Path, *, metric: str | None, patterns: LogPatterns = NO_PATTERNS, columns: Mapping[str, str] | None = None
) -> Curve:
    """What the patterns miss is read by its name, since a reference may have run on another stack."""
    try:
        curve = survey(path, metric=metric, patterns=patterns, columns=columns).curve
    except BadInputError:
        if patterns != NO_PATTERNS:
            with contextlib.suppress(BadInputError):
                return read_curve(path, metric=metric, columns=columns)
        raise
    if patterns != NO_PATTERNS and not (curve.loss and curve.metric):
        with contextlib.suppress(BadInputError):
            by_names = read_curve(path, metric=metric, columns=columns)
            first, second = (by_names, curve) if by_names.loss and not curve.loss else (curve, by_names)
            return first if first.metric else replace(first, metric=second.metric, rivals=second.rivals)
    return curve
