"""A stored curve, judged as it would be if it were a live run."""

from __future__ import annotations

from dataclasses import dataclass

from autotune.core.curve import Curve
from autotune.core.events import Length
from autotune.core.findings import Finding
from autotune.core.reference import Reference
from autotune.divergence.detector import Detector
from autotune.divergence.reference_curves import events_of


@dataclass(frozen=True)
class Replay:
    stopped: bool
    findings: tuple[Finding, ...]


def replay(curve: Curve, reference: Reference, *, steps: int | None, stop_if_behind: bool = True) -> Replay:
    detector = Detector(reference, steps=steps, stop_if_behind=stop_if_behind)
    if curve.steps:
        detector.feed(Length(curve.steps))
    stopped = any(detector.feed(event) for event in events_of(curve, reference.metric))
    return Replay(stopped, detector.findings)
