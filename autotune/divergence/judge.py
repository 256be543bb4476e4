"""Events in; a run's curve, its findings and its stop out. Trials, saved logs and stored curves all come this way."""

from __future__ import annotations

from functools import cached_property

from autotune.core.curve import Curve, CurveRecorder
from autotune.core.events import Epoch, Event, Length
from autotune.core.findings import Finding
from autotune.core.reference import Reference
from autotune.divergence.detector import Detector
from autotune.divergence.reference_curves import events_of


class RunJudge(Detector):
    """A detector that also records the run."""

    @cached_property
    def _recorder(self) -> CurveRecorder:
        return CurveRecorder(self._reference.metric)

    @property
    def curve(self) -> Curve:
        return self._recorder.curve()

    @property
    def stopped(self) -> bool:
        return self.stop is not None

    def feed(self, event: Event) -> Finding | None:
        self._recorder.feed(event)
        return super().feed(event)


def replay(curve: Curve, reference: Reference, *, steps: int | None, stop_if_behind: bool = True) -> RunJudge:
    """A stored curve, judged up to its stop as it would be if it were a live run."""
    judge = RunJudge(reference, steps=steps, stop_if_behind=stop_if_behind)
    judge.feed(Length(curve.steps or 0))
    if curve.epochs and len(curve.loss) <= curve.epochs[0]:
        judge.feed(Epoch(0, *curve.epochs))
    if not any(judge.feed(event) for event in events_of(curve, reference.metric)):
        judge.end()
    return judge
