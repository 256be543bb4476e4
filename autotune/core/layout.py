"""The name of every file in a run folder, and of the data that ships with the package."""

from __future__ import annotations

from pathlib import Path

from autotune.core.errors import BadInputError

FORMAT = 1  # of result.json, and of what the study stores
KIT = Path(__file__).resolve().parents[1] / "kit"  # the folder that makes `autotune_kit` importable


def require_known_format(version: int, where: str) -> None:
    if version > FORMAT:
        raise BadInputError(
            f"{where} was written by a newer autotune (format {version}; this one reads up to {FORMAT}). "
            "Upgrade autotune to open it."
        )


class TrialFolder:
    """The nodes of a trial may share its folder, so each but the first puts its rank in the names of its own files."""

    def __init__(self, path: Path, node_rank: int = 0) -> None:
        node = f".node{node_rank}" if node_rank else ""
        self.path, self.node_rank = path, node_rank
        self.out = path / "out"
        self.log = path / f"train{node}.log"
        self.command = path / f"command{node}.sh"  # repeats the trial by hand
        self.evaluation_log = path / f"evaluate{node}.log"
        self.evaluation_command = path / f"evaluate{node}.sh"
        self.events = path / f"events{node}.jsonl"  # written by the kit
        self.cache = path / f"compile-cache{node}"
        self.earlier_curve = path / f"earlier-curve{node}.json"  # of the interrupted attempts that it goes on from
        self.outcome = path / "outcome.json"  # written by the worker, so that it survives the driver's death
        self.curve = path / "curve.json"
        self.replay = path / "replay.json"  # what a comparison with the reference's recording saw


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.database = path / "study.db"
        self.lock = path / "driver.lock"
        self.manifest = path / "study.json"  # which study this folder belongs to, and how it stands
        self.gitignore = path / ".gitignore"
        self.result = path / "result.json"
        self.best = path / "best.yaml"
        self.report = path / "report.html"
        self.comparison = TrialFolder(path / "comparison")
        self.backups = path / "file-backups"  # copies of the user's files that trials changed
        self.reference_logs = path / "reference-logs"
        self.trials = path / "trials"

    def trial(self, number: int) -> TrialFolder:
        return TrialFolder(self.trials / str(number))


def bundled(name: str) -> Path:
    """`search_spaces` or `targets`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / name
