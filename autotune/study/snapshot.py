"""How trials are stored, and how a study is read without disturbing its driver."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial

from autotune.core.curve import Curve
from autotune.core.errors import BadInputError
from autotune.core.layout import FORMAT, RunFolder, require_known_format
from autotune.core.serialize import from_json, from_json_file, to_json
from autotune.core.snapshot import Snapshot
from autotune.core.spec import Progress
from autotune.core.trial import Ending, Fault, Outcome, Plan, Trial
from autotune.study.manifest import Manifest, has_driver, load_manifest
from autotune.study.storage import original_names, storage_faults, storage_for

ATTR = "autotune"  # A trial's facts are this one versioned system attr, and its curve is a file.


@dataclass(frozen=True)
class _Stored:
    format: int
    plan: Plan
    outcome: Outcome | None


def attr_of(plan: Plan, outcome: Outcome | None = None) -> Any:
    return json.loads(to_json(_Stored(FORMAT, plan, outcome), exclude={"outcome": {"curve"}}))


def cancelled_by_user(outcome: Outcome | None) -> Outcome:
    seen = outcome or Outcome(Ending.CANCELLED)
    return replace(seen, ending=Ending.CANCELLED, fault=Fault.USER, metric=None, detail="you ended it in Optuna")


def trial_of(frozen: FrozenTrial, folder: RunFolder, manifest: Manifest) -> Trial | None:
    """None for a trial that someone else added to the study."""
    attr = frozen.system_attrs.get(ATTR, frozen.user_attrs.get(ATTR))  # the first release used a user attr
    if attr is None:
        return None
    require_known_format(attr["format"], f"{folder.path}: trial {frozen.number}")
    facts, files = from_json(_Stored, json.dumps(attr)), folder.trial(frozen.number)
    outcome = manifest.corrections.get(frozen.number, facts.outcome)
    if outcome is not None:
        # Trial folders are large, and people delete them. The study then goes on without their curves.
        outcome = replace(outcome, curve=from_json_file(Curve, files.curve) or Curve())
    elif frozen.state.is_finished():
        outcome = cancelled_by_user(from_json_file(Outcome, files.outcome))
    return manifest.problem.normalized(Trial(frozen.number, facts.plan, outcome))


def study_id(storage: BaseStorage, folder: RunFolder, manifest: Manifest) -> int:
    """Finds the study even if it has been renamed."""
    names = original_names(storage)
    if manifest.study_name in names:
        return storage.get_study_id_from_name(names[manifest.study_name])
    for study in storage.get_all_studies() if manifest.storage is None else ():
        if "verdict" in study.user_attrs:  # the first release's only mark, and enough in a folder's own database
            return storage.get_study_id_from_name(study.study_name)
    raise BadInputError(
        f"{manifest.storage or folder.database} has no study named {manifest.study_name!r}, which {folder.path} "
        "belongs to. If it was renamed, give it that name again in optuna-dashboard. If it was deleted, restore it, "
        "or start again with another --out."
    )


def read_snapshot(path: Path, storage: str | None = None) -> Snapshot:
    folder = RunFolder(path)
    manifest = load_manifest(folder)
    with storage_faults(folder):
        return snapshot_of(storage_for(folder, manifest, storage), folder, manifest)


def snapshot_of(storage: BaseStorage, folder: RunFolder, manifest: Manifest) -> Snapshot:
    stored = storage.get_all_trials(study_id(storage, folder, manifest), deepcopy=False)
    trials = tuple(filter(None, (trial_of(frozen, folder, manifest) for frozen in stored)))
    numbers = {trial.number for trial in trials if trial.outcome is None}
    unended = [frozen for frozen in stored if frozen.number in numbers]
    progress = tuple(
        Progress(
            t.number,
            t.last_step or 0,
            manifest.problem.steps or t.user_attrs.get("steps"),
            tuple(sorted(t.intermediate_values.items())),
        )
        for t in unended
    )
    elapsed = {t.number: (datetime.now() - t.datetime_start).total_seconds() for t in unended if t.datetime_start}
    return replace(manifest.snapshot(folder, trials, live=has_driver(folder), progress=progress), elapsed=elapsed)
