"""Look at a study without disturbing its driver."""

from __future__ import annotations

from dataclasses import replace
from datetime import datetime
from pathlib import Path

from optuna.storages import BaseStorage

from autotune.core.errors import BadInputError
from autotune.core.layout import RunFolder
from autotune.core.snapshot import Snapshot
from autotune.core.spec import Progress
from autotune.study.lock import has_driver
from autotune.study.manifest import Manifest, load_manifest
from autotune.study.storage import original_names, storage_faults, storage_for
from autotune.study.trial_attrs import trial_of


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
