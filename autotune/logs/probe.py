"""The line in which the probe reports from inside a trainer."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from autotune.core.probe import Probe
from autotune.core.serialize import from_json


def probe_of(fields: Mapping[str, Any]) -> Probe:
    """Raises ValueError, TypeError or KeyError if the line is malformed."""
    if "faulty" not in fields:  # the earlier form, which names modules only
        notes = {each["module"]: each["evidence"] for each in fields.get("suspects", ())}
        classes = fields.get("modules") or {}
        ranking = {op["name"]: {"evidence": "", **op} for op in fields.get("ranking", ())}
        ranking |= {
            name: {"score": 1, **ranking.get(name, {}), "name": name, "evidence": notes[name]} for name in notes
        }
        entries = [{**op, "module": name, "module_class": classes.get(name, "")} for name, op in ranking.items()]
        fields = {**fields, "ranking": entries, "faulty": list(notes), "updates": fields.get("step", 0)}
    return from_json(Probe, json.dumps(fields))
