"""`study.json`: which study a run folder belongs to, and what its driver last knew."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field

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
