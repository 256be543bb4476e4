"""The name of every file in a run folder, and of the data that ships with the package."""

from __future__ import annotations

from dataclasses import dataclass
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


@dataclass(frozen=True)
class TrialFolder:
    path: Path

    @property
    def out(self) -> Path:
        return self.path / "out"

    @property
    def log(self) -> Path:
        return self.path / "train.log"

    @property
    def command(self) -> Path:
        """A shell script with the directory, the variables that we set and the command."""
        return self.path / "command.sh"

    @property
    def events(self) -> Path:
        """Where the kit writes."""
        return self.path / "events.jsonl"

    @property
    def outcome(self) -> Path:
        """Written by the worker, so that a trial which ends as its driver dies is not lost."""
        return self.path / "outcome.json"

    @property
    def curve(self) -> Path:
        return self.path / "curve.json"

    @property
    def replay(self) -> Path:
        """What a comparison with the reference's recording saw."""
        return self.path / "replay.json"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def database(self) -> Path:
        return self.path / "study.db"

    @property
    def lock(self) -> Path:
        return self.path / "driver.lock"

    @property
    def manifest(self) -> Path:
        """Which study this folder belongs to, and how it stands."""
        return self.path / "study.json"

    @property
    def gitignore(self) -> Path:
        return self.path / ".gitignore"

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def best(self) -> Path:
        return self.path / "best.yaml"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def comparison(self) -> TrialFolder:
        return TrialFolder(self.path / "comparison")

    @property
    def backups(self) -> Path:
        """Copies of the user's files that trials changed."""
        return self.path / "file-backups"

    @property
    def reference_logs(self) -> Path:
        return self.path / "reference-logs"

    def trial(self, number: int) -> TrialFolder:
        return TrialFolder(self.path / "trials" / str(number))


def bundled(name: str) -> Path:
    """`search_spaces` or `targets`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / name
