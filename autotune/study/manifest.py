"""`study.json`: which study a run folder belongs to, and what its driver last knew."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from autotune.values.errors import BadInputError
from autotune.values.layout import RunFolder, require_known_format
from autotune.values.moves import Verdict
from autotune.values.problem import Problem
from autotune.values.snapshot import Export, Snapshot
from autotune.values.spec import NodeFacts, Progress
from autotune.values.stored import from_json, to_json, write_atomically
from autotune.values.trial import History, Outcome


@dataclass(frozen=True)
class Manifest:
    format: int
    name: str
    study_name: str
    storage: str | None  # without its password; None is the folder's study.db
    identity: Mapping[str, str]  # what may not change between resumes
    problem: Problem
    tried: History = ()
    corrections: Mapping[int, Outcome] = field(default_factory=dict)  # Optuna cannot change a finished trial
    verdict: Verdict | None = None
    export: Export | None = None
    warnings: tuple[str, ...] = ()
    nodes: tuple[NodeFacts, ...] = ()

    def save(self, folder: RunFolder) -> None:
        write_atomically(folder.manifest, to_json(self, exclude={"problem": {"forbids"}}))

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
        )


def load_manifest(folder: RunFolder) -> Manifest:
    if not folder.path.is_dir():
        raise BadInputError(f"{folder.path}: no such folder. Give the folder that `autotune run` wrote: runs/NAME.")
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
