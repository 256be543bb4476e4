"""The JSON lines that the kit writes from inside a trainer."""

from __future__ import annotations

import json
import math
from typing import Any

from autotune.values.events import Event, Length, Loss, LossScale, Metric, Overflows
from autotune.values.trial import Probe, Suspect


def read_kit_line(line: str, metric: str, *, step: int = 0) -> list[Event] | Probe:
    """One line's events, or none if it is torn. `step` is for a line that has no step of its own."""
    try:
        record = json.loads(line)
        return _probe(record["probe"]) if "probe" in record else _events(record, metric, step)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        return []


def _probe(probe: dict[str, Any]) -> Probe:
    ranking = (Suspect(str(op["name"]), float(op["score"]), str(op.get("evidence", ""))) for op in probe["ranking"])
    scale = probe.get("loss_scale")
    return Probe(tuple(ranking), None if scale is None else float(scale))


def _events(record: dict[str, Any], metric: str, step: int) -> list[Event]:
    known = ("step", "steps", "time", "loss", "metric", "overflows", "loss_scale")
    numbers = {key: float(value) for key, value in record.items() if key in known and value is not None}
    step, time = int(numbers.get("step", step)), numbers.get("time")
    events: list[Event] = []
    if 0 < numbers.get("steps", 0) < math.inf:
        events.append(Length(int(numbers["steps"])))
    if "loss" in numbers:
        events.append(Loss(step, numbers["loss"], time))
    if math.isfinite(numbers.get("overflows", math.nan)):
        events.append(Overflows(step, int(numbers["overflows"])))
    if "loss_scale" in numbers:
        events.append(LossScale(step, numbers["loss_scale"]))
    if "metric" in numbers:
        events.append(Metric(step, metric, numbers["metric"], time))
    return events
