"""The JSON lines that the kit and attach write from inside a trainer."""

from __future__ import annotations

import json
import math
from dataclasses import replace
from typing import Any

from autotune.core.attach import AttachReport, InForce, Observed, PinSite
from autotune.core.events import Event, Length, Loss, LossScale, Metric, Overflows
from autotune.core.probe import Probe, probe_of
from autotune.core.recipe import Recipe
from autotune.core.serialize import from_json

_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError)


def kit_record(line: str) -> dict[str, Any]:
    """Returns the line's JSON object, which is empty if the line was cut off."""
    try:
        record = json.loads(line)
    except _MALFORMED:
        return {}
    return record if isinstance(record, dict) else {}


def read_kit_line(line: str, metric: str, *, step: int = 0) -> list[Event] | Probe:
    """Returns one line's events, or none if it was cut off. `step` is for a line that has no step of its own."""
    record = kit_record(line)
    try:
        return probe_of(record["probe"]) if "probe" in record else _events(record, metric, step)
    except _MALFORMED:
        return []


def read_attach_line(line: str, report: AttachReport) -> AttachReport:
    """Returns the report with what this line adds to it."""
    try:
        match kit_record(line):
            case {"attached": process}:
                return replace(report, started=True, imported=report.imported or process["framework"])
            case {"observed": facts}:
                return replace(report, observed=report.observed or from_json(Observed, json.dumps(facts)))
            case {"site": {"pin": pin, "path": str(path), "anchor": str(anchor)}}:
                return replace(report, sites={**report.sites, pin: PinSite(path, anchor)})
            case {"idle": pins}:
                return replace(report, idle_pins=tuple(map(str, pins)))
            case {"pitfall": {"message": message, "recipe": cure}}:
                return replace(report, pitfalls={**report.pitfalls, str(message): Recipe(cure)})
            case {"in_force": facts}:
                return replace(report, in_force=from_json(InForce, json.dumps(facts)))
            case {"unsupported": {"knobs": knobs, "reason": reason}}:
                return replace(report, unsupported={**dict.fromkeys(knobs, str(reason)), **report.unsupported})
            case {"error": {"message": message}}:
                return replace(report, error=report.error or str(message))
            case {"detached": {"reason": reason}}:
                return replace(report, detached=report.detached or str(reason))
    except _MALFORMED:
        pass
    return report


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
