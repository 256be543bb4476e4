"""What a run folder does for the user's own files: it keeps the reference's logs, and is as private as the config."""

from __future__ import annotations

import filecmp
import hashlib
import shutil
import stat
from pathlib import Path

from autotune.core.errors import BadInputError
from autotune.core.layout import RunFolder
from autotune.core.trial import History
from autotune.target import Target


def keep_reference_logs(target: Target, folder: RunFolder, trials: History) -> None:
    """A log that the trainer also writes may have been replaced by a run of the port, outside any study."""
    written = {path for trial in trials if trial.outcome for path in trial.outcome.files.written}
    for log in filter(Path.is_file, target.reference_logs):
        copy = folder.reference_logs / f"{hashlib.sha256(bytes(log)).hexdigest()[:8]}-{log.name}"
        if copy.exists() and filecmp.cmp(log, copy):
            continue
        if copy.exists() and str(log.resolve()) in written:
            raise BadInputError(
                f"{target.path}: reference.log: {log} has changed since the study began, and the trainer itself "
                f"writes that file. The study's copy is {copy}. Put that back, or name it as reference.log."
            )
        copy.parent.mkdir(exist_ok=True)
        shutil.copy2(log, copy)


def closed_to(target: Target, folder: RunFolder) -> int:
    """The permission bits of those who cannot read the config or the target file."""
    bits, group = 0, folder.path.stat().st_gid
    for file in (target.path.resolve(), *([target.config.path.resolve()] if target.config else [])):
        for path in (file, *(parent for parent in file.parents if not folder.path.is_relative_to(parent))):
            status, needed = path.stat(), stat.S_IROTH if path == file else stat.S_IXOTH
            if not status.st_mode & needed:
                is_open_to_group = status.st_mode & needed << 3 and status.st_gid == group
                bits |= stat.S_IRWXO if is_open_to_group else stat.S_IRWXO | stat.S_IRWXG
    return bits


def make_private(target: Target, folder: RunFolder) -> None:
    mode, bits = stat.S_IMODE(folder.path.stat().st_mode), closed_to(target, folder)
    if not mode & bits:
        return
    if not (folder.manifest.exists() or list(folder.path.iterdir()) == [folder.lock]):
        raise BadInputError(
            f"--out {folder.path} holds other files, and more people can read it than can read your config or target "
            "file. Choose a new folder."
        )
    folder.path.chmod(mode & ~bits)
