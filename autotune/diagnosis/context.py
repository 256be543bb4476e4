"""What a log is read with and held against: a target file, reference logs, both or neither."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from autotune import scoring
from autotune.core.errors import BadInputError
from autotune.core.events import Event, LogPatterns, Loss, Restart
from autotune.core.reference import Reference
from autotune.logs import files, main_metric
from autotune.logs.reader import NO_PATTERNS, LogReader

_MOST_STEPS = 1_000_000


class RawLoss:
    """The loss as printed. A long run's curve holds means, and a mean beside one batch's loss reads as an error."""

    def __init__(self) -> None:
        self.steps, self.values = array("d"), array("d")

    def feed(self, event: Event) -> None:
        steps = self.steps
        if isinstance(event, Loss) and len(steps) < _MOST_STEPS and (not steps or event.step > steps[-1]):
            steps.append(event.step)
            self.values.append(event.value)
        elif isinstance(event, Restart):
            kept = bisect_left(steps, event.step)
            del steps[kept:], self.values[kept:]


@dataclass(frozen=True)
class Context:
    reference: Reference | None = None
    patterns: LogPatterns = NO_PATTERNS
    log_format: str | None = None
    steps: int | None = None
    is_stated: bool = False  # A target file gave the metric and the tolerance, which are otherwise guesses.
    raw_losses: tuple[RawLoss, ...] = ()  # one for each of the reference's curves, or none

    @property
    def metric(self) -> str | None:
        return self.reference.metric or None if self.reference else None

    def reader(self) -> LogReader:
        return LogReader(self.patterns, format=self.log_format, metric=self.metric)


def load_context(references: Sequence[Path], target: Path | None) -> Context:
    """Reads the references and the target. Reference logs take the place of the target's own."""
    if target is None:
        return _from_logs(references, Context())
    from autotune.target import load_log_spec  # pydantic takes as long to import as all the rest.
    from autotune.target.located_yaml import LocatedYaml
    from autotune.target.schema import TrialSection

    source = LocatedYaml(target)
    match source.data:
        # Reading a log takes no reference and no command, so the patterns that we suggest are a whole file.
        case {"trial": dict(section), **rest} if not rest:
            trial = source.validated(TrialSection, {"command": "unused", **section}, ("trial",))
            patterns = LogPatterns(**trial.log.model_dump(exclude={"files"}))
            return _from_logs(references, Context(patterns=patterns, steps=trial.steps))
    spec = load_log_spec(target)
    curves = tuple(files.read_curve(path, metric=spec.reference.metric, patterns=spec.patterns) for path in references)
    reference = replace(spec.reference, curves=curves or spec.reference.curves)
    return Context(reference, spec.patterns, spec.log_format, spec.steps, is_stated=True)


def _from_logs(paths: Sequence[Path], base: Context) -> Context:
    if not paths:
        return base
    surveys, raw_losses = zip(*(_read_reference(path, base.patterns) for path in paths), strict=True)
    metric = main_metric([name for survey in surveys if (name := survey.main_metric)])
    curves = [survey.curve_of(metric) for survey in surveys]
    return replace(base, reference=scoring.reference_of(curves, metric), raw_losses=raw_losses)


def _read_reference(path: Path, patterns: LogPatterns) -> tuple[files.Survey, RawLoss]:
    """The reference may have run on another stack, whose lines the user's patterns do not fit."""
    raw_loss = RawLoss()
    try:
        survey = files.survey(path, patterns=patterns, on_event=raw_loss.feed)
        if not survey.curve.loss and (patterns.loss or not survey.metrics):
            raise BadInputError(f"{path}: has no loss and no metric, so it cannot be a reference")
    except BadInputError:
        if patterns == NO_PATTERNS:
            raise
        return _read_reference(path, NO_PATTERNS)
    return survey, raw_loss
