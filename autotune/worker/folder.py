"""What a worker writes in a trial's folder, and what it deletes there."""

from __future__ import annotations

import glob
import shutil
from collections.abc import Mapping
from pathlib import Path

from autotune.core.layout import TrialFolder
from autotune.core.placeholders import fill
from autotune.core.spec import JobSpec, LaunchSpec, TrialSpec
from autotune.core.trial import Ending, Fault, Outcome


def prepare(launch: LaunchSpec, folder: TrialFolder) -> None:
    """Makes the folder, and clears what an earlier trial with this number left, so that it is not read as ours."""
    if launch.request.nodes == 1:  # else another node may be writing there already
        shutil.rmtree(folder.out, ignore_errors=True)
    for made in (folder.out, folder.cache):
        made.mkdir(parents=True, exist_ok=True)
    if launch.closed_to:  # this node's run folder may not be the driver's, which is private already
        folder.path.chmod(folder.path.stat().st_mode & ~launch.closed_to)
    for stale in (folder.log, folder.events, folder.evaluation_log, folder.earlier_curve, folder.outcome):
        stale.unlink(missing_ok=True)
    write_files(launch, folder)


def write_files(launch: LaunchSpec, folder: TrialFolder) -> None:
    for name, text in launch.files.items():
        path = folder.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.node{folder.node_rank}")  # another node's trainer may be reading it
        draft.write_bytes(text.encode(errors="surrogateescape"))
        draft.replace(path)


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


def clean_up(spec: JobSpec, outcome: Outcome) -> None:
    """Deletes what `trial.cleanup` names from a losing trial's `{out}`, and nothing outside it."""
    if not isinstance(spec, TrialSpec):
        return
    unscored = outcome.ending is Ending.FINISHED and outcome.metric is None
    if unscored or outcome.saved or outcome.fault is Fault.EVALUATION or spec.reference.is_met_by(outcome.metric):
        return  # after a broken evaluation or pattern, the checkpoint is all that is left of the run
    if spec.keeps_checkpoints and outcome.ending in (Ending.CANCELLED, Ending.INFRASTRUCTURE):
        return
    out = TrialFolder(
        spec.launch.folder.resolve()
    ).out  # `out` is not resolved, since a trainer may have made it a link
    for pattern in spec.cleanup:
        for path in matches(pattern, {"dir": out.parent, "out": out}, out):
            if path.name == ".." or not path.parent.resolve().is_relative_to(out):
                continue
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)


def free_gb(path: Path) -> float:
    """The free space on the disk that holds `path`, or would hold it."""
    return shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free / 1e9
