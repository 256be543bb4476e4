"""A stored curve, judged as it would be if it were a live run."""

from __future__ import annotations

from autotune.core.curve import Curve
from autotune.core.events import Epoch, Length
from autotune.core.reference import Reference
from autotune.divergence.judge import RunJudge
from autotune.divergence.reference_curves import events_of


def replay(curve: Curve, reference: Reference, *, steps: int | None, stop_if_behind: bool = True) -> RunJudge:
    """A stored curve, judged up to its stop as it would be if it were a live run."""
    judge = RunJudge(reference, steps=steps, stop_if_behind=stop_if_behind)
    judge.feed(Length(curve.steps or 0))
    if curve.epochs and len(curve.loss) <= curve.epochs[0]:
        judge.feed(Epoch(0, *curve.epochs))
    if not any(judge.feed(event) for event in events_of(curve, reference.metric)):
        judge.end()
    return judge
