"""A trial's facts as one versioned system attr, with its curve in a file."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from typing import Any

from optuna.trial import FrozenTrial

from autotune.core.curve import Curve
from autotune.core.layout import FORMAT, RunFolder, TrialFolder, require_known_format
from autotune.core.serialize import from_json, to_json
from autotune.core.trial import Ending, Fault, Outcome, Plan, Trial
from autotune.study.manifest import Manifest

ATTR = "autotune"


@dataclass(frozen=True)
class _Stored:
    format: int
    plan: Plan
    outcome: Outcome | None


def attr_of(plan: Plan, outcome: Outcome | None = None) -> Any:
    return json.loads(to_json(_Stored(FORMAT, plan, outcome), exclude={"outcome": {"curve"}}))


def written_outcome(folder: TrialFolder) -> Outcome | None:
    """What the worker left, if it lived to write it."""
    try:
        return from_json(Outcome, folder.outcome.read_text(encoding="utf-8"))
    except (FileNotFoundError, ValueError):
        return None


def cancelled_by_user(outcome: Outcome | None) -> Outcome:
    seen = outcome or Outcome(Ending.CANCELLED)
    return replace(seen, ending=Ending.CANCELLED, fault=Fault.USER, metric=None, detail="you ended it in Optuna")


def _curve(folder: TrialFolder) -> Curve:
    """Trial folders are large, and people delete them: the study goes on without their curves."""
    try:
        return from_json(Curve, folder.curve.read_text(encoding="utf-8"))
    except (FileNotFoundError, ValueError):
        return Curve()


def trial_of(frozen: FrozenTrial, folder: RunFolder, manifest: Manifest) -> Trial | None:
    """None for a trial that someone else added to the study."""
    attr = frozen.system_attrs.get(ATTR, frozen.user_attrs.get(ATTR))  # the first release used a user attr
    if attr is None:
        return None
    require_known_format(attr["format"], f"{folder.path}: trial {frozen.number}")
    facts, files = from_json(_Stored, json.dumps(attr)), folder.trial(frozen.number)
    outcome = manifest.corrections.get(frozen.number, facts.outcome)
    if outcome is not None:
        outcome = replace(outcome, curve=_curve(files))
    elif frozen.state.is_finished():
        outcome = cancelled_by_user(written_outcome(files))
    return manifest.problem.normalized(Trial(frozen.number, facts.plan, outcome))
