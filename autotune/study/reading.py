"""Look at a study without disturbing its driver."""

from __future__ import annotations

from pathlib import Path

from optuna.storages import BaseStorage

from autotune.study.facts import trial_of
from autotune.study.lock import has_driver
from autotune.study.manifest import Manifest, load_manifest
from autotune.study.storage import storage_faults, storage_for
from autotune.values.errors import BadInputError
from autotune.values.layout import RunFolder
from autotune.values.snapshot import Snapshot
from autotune.values.spec import Progress


def study_id(storage: BaseStorage, folder: RunFolder, manifest: Manifest) -> int:
    try:
        return storage.get_study_id_from_name(manifest.study_name)
    except KeyError:
        raise BadInputError(
            f"{manifest.storage or folder.database} has no study named {manifest.study_name!r}, which {folder.path} "
            "belongs to. Restore it, or start again with another --out."
        ) from None


def read_snapshot(path: Path, storage: str | None = None) -> Snapshot:
    folder = RunFolder(path)
    manifest = load_manifest(folder)
    with storage_faults(folder):
        opened = storage_for(folder, manifest, storage)
        stored = opened.get_all_trials(study_id(opened, folder, manifest), deepcopy=False)
        trials = tuple(filter(None, (trial_of(frozen, folder, manifest) for frozen in stored)))
    unended = {trial.number for trial in trials if trial.outcome is None}
    progress = tuple(
        Progress(t.number, t.last_step or 0, manifest.problem.steps, tuple(sorted(t.intermediate_values.items())))
        for t in stored
        if t.number in unended
    )
    return manifest.snapshot(folder, trials, live=has_driver(folder), progress=progress)
