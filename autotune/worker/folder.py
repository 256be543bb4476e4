"""What a worker writes in a trial's folder, and what it deletes there."""

from __future__ import annotations

import glob
import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.core.layout import TrialFolder
from autotune.core.placeholders import fill
from autotune.core.secrets import shell_word
from autotune.core.spec import LaunchSpec, TrialSpec
from autotune.core.trial import Ending, Fault, Outcome
from autotune.worker.orphans import TRIAL_MARKER


@dataclass(frozen=True)
class NodeFolder:
    """One node's files in the folder, which the nodes of a trial may or may not share."""

    path: Path
    node_rank: int = 0

    @property
    def out(self) -> Path:
        return TrialFolder(self.path).out

    @property
    def log(self) -> Path:
        return self._own(TrialFolder(self.path).log)

    @property
    def command(self) -> Path:
        return self._own(TrialFolder(self.path).command)

    @property
    def events(self) -> Path:
        return self._own(TrialFolder(self.path).events)

    @property
    def earlier_curve(self) -> Path:
        """Of the interrupted attempts that this trial goes on from."""
        return self._own(self.path / "earlier-curve.json")

    @property
    def cache(self) -> Path:
        return self._own(self.path / "compile-cache")

    @property
    def evaluation_log(self) -> Path:
        return self.path / "evaluate.log"

    @property
    def evaluation_command(self) -> Path:
        return self.path / "evaluate.sh"

    def _own(self, path: Path) -> Path:
        return path.with_stem(f"{path.stem}.node{self.node_rank}") if self.node_rank else path


def prepare(launch: LaunchSpec, folder: NodeFolder) -> None:
    """Nothing of an earlier trial with this number may be read as this one's."""
    if launch.request.nodes == 1:  # else another node may be writing there already
        shutil.rmtree(folder.out, ignore_errors=True)
    for made in (folder.out, folder.cache):
        made.mkdir(parents=True, exist_ok=True)
    if launch.closed_to:  # this node's run folder may not be the driver's, which is private already
        folder.path.chmod(folder.path.stat().st_mode & ~launch.closed_to)
    for stale in (
        folder.log,
        folder.events,
        folder.evaluation_log,
        folder.earlier_curve,
        TrialFolder(folder.path).outcome,
    ):
        stale.unlink(missing_ok=True)
    write_files(launch, folder)


def write_files(launch: LaunchSpec, folder: NodeFolder) -> None:
    for name, text in launch.files.items():
        path = folder.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.node{folder.node_rank}")  # another node's trainer may be reading it
        draft.write_bytes(text.encode(errors="surrogateescape"))
        draft.replace(path)


def write_script(
    path: Path, argv: Sequence[str], workdir: Path, env: Mapping[str, str], secrets: Mapping[str, str], cache: Path
) -> None:
    """A script that reruns the command by hand. It takes each secret from the variable that `secrets` names."""
    lines = [
        "#!/bin/sh",
        "set -eu",
        f"mkdir -p {shell_word(str(cache), secrets)}",
        f"cd {shell_word(str(workdir), secrets)}",
        "exec env \\",
        f"  {TRIAL_MARKER}=by-hand \\",  # so that the kit ignores an exported recipe, as it did in the trial
        *(f"  {shlex.quote(name)}={shell_word(value, secrets)} \\" for name, value in env.items()),
        # `env` would take a program with "=" in its path for one more variable.
        "  " + " ".join(shell_word(word, secrets) for word in (*(["nice", "-n0"] if "=" in argv[0] else []), *argv)),
    ]
    path.write_bytes(os.fsencode("\n".join(lines) + "\n"))
    path.chmod(0o755)


def matches(pattern: str, values: Mapping[str, object], root: Path) -> list[Path]:
    """A glob's matches, from `root` if it is relative. A bracket in a folder's name is no wildcard."""
    filled = fill(pattern, {name: glob.escape(str(value)) for name, value in values.items()})
    return sorted(root / name for name in glob.glob(filled, root_dir=root, recursive=True))  # noqa: PTH207


def dated_matches(pattern: str, values: Mapping[str, object], root: Path) -> set[tuple[int, Path]]:
    """Each match, with when it was last written. A checkpoint may be a folder."""
    found = (path for path in matches(pattern, values, root) if path.exists())
    return {(max(part.stat().st_mtime_ns for part in (path, *path.glob("*")) if part.exists()), path) for path in found}


def newest(found: set[tuple[int, Path]]) -> Path | None:
    # Of files written within one tick of the clock, epoch 10 comes after epoch 9.
    return max((written, len(path.name), path) for written, path in found)[-1] if found else None


def clean_up(spec: TrialSpec, outcome: Outcome) -> None:
    """Deletes what `trial.cleanup` names from a losing trial's `{out}`, and nothing outside it."""
    unscored = outcome.ending is Ending.FINISHED and outcome.metric is None
    if unscored or outcome.saved or outcome.fault is Fault.EVALUATION or spec.reference.is_met_by(outcome.metric):
        return  # after a broken evaluation or pattern, the checkpoint is all that is left of the run
    if spec.keeps_checkpoints and outcome.ending in (Ending.CANCELLED, Ending.INFRASTRUCTURE):
        return
    out = TrialFolder(spec.launch.folder.resolve()).out  # itself unresolved: a trainer may have made it a link
    for pattern in spec.cleanup:
        for path in matches(pattern, {"dir": out.parent, "out": out}, out):
            if path.name == ".." or not path.parent.resolve().is_relative_to(out):
                continue
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)


def free_gb(path: Path) -> float:
    """On the disk that holds `path`, or would."""
    return shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free / 1e9
