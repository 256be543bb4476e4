"""A run folder's own state: `study.json`, which holds what its driver last knew, and that driver's lock."""

from __future__ import annotations

import fcntl
import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO

from autotune.core.comparison import PortComparison
from autotune.core.decisions import Verdict
from autotune.core.errors import BadInputError
from autotune.core.files import write_atomically
from autotune.core.layout import RunFolder, require_known_format
from autotune.core.problem import Problem
from autotune.core.serialize import from_json, to_json
from autotune.core.snapshot import Export, Snapshot
from autotune.core.spec import NodeFacts, Progress
from autotune.core.trial import History, Outcome

_READER_WAIT = 0.3  # `status` holds the lock for an instant to see whether it is free


@dataclass(frozen=True)
class Manifest:
    format: int
    name: str
    study_name: str
    storage: str | None  # without its password; None is the folder's study.db
    identity: Mapping[str, str]  # the target's fingerprint
    problem: Problem
    tried: History = ()
    corrections: Mapping[int, Outcome] = field(default_factory=dict)  # Optuna cannot change a finished trial
    verdict: Verdict | None = None
    export: Export | None = None
    warnings: tuple[str, ...] = ()
    nodes: tuple[NodeFacts, ...] = ()
    code: Mapping[str, str] = field(default_factory=dict)  # a digest of each file that the first trial ran
    comparison: PortComparison | None = None
    recording: str | None = None  # the digest of reference.record
    broken_premise: str | None = None  # why the latest driver stopped the study

    @property
    def is_comparison_due(self) -> bool:
        return self.recording is not None and self.comparison is None

    def save(self, folder: RunFolder) -> None:
        write_atomically(
            folder.manifest, to_json(self, exclude={"problem": {"forbids"}, "corrections": {"__all__": {"curve"}}})
        )

    def snapshot(self, folder: RunFolder, trials: History, *, live: bool, progress: tuple[Progress, ...]) -> Snapshot:
        return Snapshot(
            name=self.name,
            folder=folder.path,
            problem=self.problem,
            history=self.tried + trials,
            verdict=self.verdict,
            export=self.export,
            warnings=self.warnings,
            nodes=self.nodes,
            progress=progress,
            live=live,
            comparison=self.comparison,
            emulated=self.identity.get("trial.emulate") or None,
            broken_premise=self.broken_premise,
        )


def load_manifest(folder: RunFolder) -> Manifest:
    if not folder.path.is_dir():
        raise BadInputError(f"{folder.path}: no such folder. Give the folder that `autotune run` wrote: runs/NAME.")
    if not os.access(folder.path, os.X_OK):
        raise BadInputError(f"cannot read {folder.path}: permission denied. Ask its owner for access.")
    if not folder.manifest.exists():
        raise BadInputError(
            f"{folder.path} holds no study: {folder.manifest.name} is missing. "
            "Give the folder that `autotune run` wrote, or start the study with `autotune run TARGET`."
        )
    try:
        text = folder.manifest.read_text(encoding="utf-8")
        require_known_format(json.loads(text)["format"], str(folder.manifest))
        return from_json(Manifest, text)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadInputError(
            f"{folder.manifest} is damaged or only half copied. Restore it, or start again with another --out."
        ) from error


def _took(file: IO[str], mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def sole_driver(folder: RunFolder) -> Iterator[None]:
    """Keeps other drivers out of the folder. The kernel frees the lock however its holder ends."""
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        file = folder.lock.open("a+")
    except OSError as error:
        raise BadInputError(f"--out {folder.path}: {error.strerror}. Choose a folder that you can write to.") from error
    with file:
        if not _took(file, fcntl.LOCK_EX):
            time.sleep(_READER_WAIT)
            if not _took(file, fcntl.LOCK_EX):
                raise BadInputError(
                    f"{folder.path} is in use: another `autotune run` (process {folder.lock.read_text()}) is already "
                    "running this study. Watch it with `autotune status`, or choose another --out."
                )
        file.truncate(0)
        file.write(str(os.getpid()))
        file.flush()
        yield


def has_driver(folder: RunFolder) -> bool:
    if not folder.lock.exists():
        return False
    with folder.lock.open() as file:
        return not _took(file, fcntl.LOCK_SH)
