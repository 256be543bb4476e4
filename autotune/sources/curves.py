"""Chooses the reader for a file, and gathers its events into curves."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from autotune.logs import LogReader
from autotune.sources.scalars import ScalarSource
from autotune.sources.source import Source
from autotune.sources.tables import read_table
from autotune.sources.text import TextSource, read_file
from autotune.sources.trackers import KitSource, event_files, read_tensorboard, read_trainer_state
from autotune.values.curve import Curve, CurveRecorder, Points
from autotune.values.errors import BadInputError
from autotune.values.events import Event, LogPatterns, Loss, Metric, Restart

_NO_PATTERNS = LogPatterns()
# One measure in one unit, as mindcv, timm, apex and timm's summary.csv name it.
_SYNONYMS = (
    ("Top_1_Accuracy", "Acc@1", "Prec@1", "eval_top1"),
    ("Top_5_Accuracy", "Acc@5", "Prec@5", "eval_top5"),
)


def names_of(metric: str) -> tuple[str, ...]:
    """This name, and those that other stacks give the same metric."""
    others = [name for names in _SYNONYMS if metric in names for name in names]
    others.append(re.sub("^eval/", "eval_", metric))  # Hugging Face, in TensorBoard and on the console
    return tuple(dict.fromkeys([metric, *others]))


@dataclass(frozen=True)
class Survey:
    """All that a file holds. The curve's metric is the one asked for, or else the first."""

    format: str | None
    curve: Curve
    metrics: Mapping[str, Points]


class Surveyor:
    """Records a run's curve and every metric in it, in bounded memory."""

    def __init__(self, metric: str | None) -> None:
        self._names = names_of(metric) if metric else ()
        self._curve = CurveRecorder(metric)
        self._metrics: dict[str, CurveRecorder] = {}

    def feed(self, event: Event) -> None:
        self._curve.feed(event)
        if isinstance(event, Loss):
            return
        if isinstance(event, Metric):
            if event.name not in self._metrics:
                self._metrics[event.name] = CurveRecorder(event.name)
            self._metrics[event.name].feed(event)
        elif isinstance(event, Restart):
            for recorder in self._metrics.values():
                recorder.feed(event)

    def survey(self, format: str | None) -> Survey:
        metrics = {name: recorder.curve().metric for name, recorder in self._metrics.items()}
        metrics = {name: points for name, points in metrics.items() if points}
        curve = self._curve.curve()
        scored = next((metrics[name] for name in self._names if name in metrics), curve.metric)
        return Survey(format, dataclasses.replace(curve, metric=scored), metrics)


def open_source(
    path: Path,
    *,
    metric: str | None = None,
    patterns: LogPatterns = _NO_PATTERNS,
    columns: Mapping[str, str] | None = None,
    format: str | None = None,
) -> Source:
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
        elif suffix == ".json":
            scalars = read_trainer_state(path)
        elif suffix == ".jsonl" and not patterns.loss:
            path.open("rb").close()
            return KitSource(path, metric)
        else:
            return TextSource(str(path), read_file(path), LogReader(patterns, format=format, metric=metric))
    except OSError as error:
        raise BadInputError(f"{path}: cannot be read: {error.strerror}") from None
    return ScalarSource(path, scalars, metric, columns or {})


def survey(
    path: Path,
    *,
    metric: str | None = None,
    patterns: LogPatterns = _NO_PATTERNS,
    columns: Mapping[str, str] | None = None,
    format: str | None = None,
) -> Survey:
    source = open_source(path, metric=metric, patterns=patterns, columns=columns, format=format)
    surveyor = Surveyor(metric)
    for event in source:
        surveyor.feed(event)
    return surveyor.survey(source.format)


def read_curve(
    path: Path,
    *,
    metric: str | None,
    patterns: LogPatterns = _NO_PATTERNS,
    columns: Mapping[str, str] | None = None,
    format: str | None = None,
) -> Curve:
    """A log is read as a trial's would be, and failing that in any known format: a reference ran on another stack."""
    read = functools.partial(survey, path, metric=metric, columns=columns, format=format)
    if patterns == _NO_PATTERNS:
        return read().curve
    try:
        curve = read(patterns=patterns).curve
    except BadInputError as with_patterns:
        try:
            return read().curve
        except BadInputError:
            raise with_patterns from None
    if curve.loss and curve.metric:
        return curve
    try:
        known = read().curve
    except BadInputError:
        return curve
    if known.loss and not curve.loss:
        return known if known.metric else dataclasses.replace(known, metric=curve.metric)
    return dataclasses.replace(curve, metric=curve.metric or known.metric)
