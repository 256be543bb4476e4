"""Puts the user's files back after a command or a study has changed them, and says what was done."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from autotune.core.files import WEIGHTS, is_checkpoint, is_resumable
from autotune.worker.supervisor.backups import INPUT, Backups, Restored

_MOST_NAMED = 5


@contextmanager
def holding(folder: Path, inputs: Sequence[Path] = ()) -> Iterator[int]:
    """Nothing is put back while this descriptor is open. The `inputs` are put back even after a mere addition."""
    backups = Backups(str(folder))
    descriptor = backups.hold()
    try:
        for path in inputs:
            backups.before_change(os.path.realpath(path), INPUT)
        yield descriptor
    finally:
        os.close(descriptor)


def restore(folder: Path) -> list[str]:
    """Puts back what a study's trials replaced or removed on this node, unless one still runs. Returns what to say."""
    restored = Backups(str(folder)).restore(everything=False)
    return _sentences(restored, "Trials", f" What they left in their place is in {folder / 'replaced'}.")


@contextmanager
def undoing_changes(*, quiet: bool = False) -> Iterator[tuple[Path, int]]:
    """Gives the backup folder and its descriptor for a command of a few steps, which must leave no trace."""
    folder = Path(tempfile.mkdtemp(prefix="autotune-backup-"))
    try:
        with holding(folder) as descriptor:
            yield folder, descriptor
    finally:
        restored = Backups(str(folder)).restore(everything=True, is_discarded=_is_own_checkpoint)
        for sentence in () if quiet and restored and not restored.changed else _sentences(restored, "The command"):
            print(f"autotune: {sentence}", file=sys.stderr)
        if restored and not restored.changed:
            with suppress(OSError):
                shutil.rmtree(folder)


def _is_own_checkpoint(path: str) -> bool:
    """Whether the next real run could resume from it. A downloaded model or a prepared data set has no such name."""
    own_words = re.search(r"ckpt|checkpoint|epoch|step", "/".join(Path(path).parts[-2:]))
    return bool(WEIGHTS.search(path) and own_words) or (is_checkpoint(path) and is_resumable(path))


def _sentences(restored: Restored | None, who: str, more: str = "") -> list[str]:
    put_back, changed = restored or ([], [])
    names = ", ".join(map(_shown, put_back[:_MOST_NAMED]))
    names += f" and {len(put_back) - _MOST_NAMED} more" * (len(put_back) > _MOST_NAMED)
    sentences = [f"{who} changed or removed {names}. Your own files are back as they were.{more}"] * bool(put_back)
    return sentences + [f"{who} changed {_shown(path)}. A copy of it as it was is {copy}." for path, copy in changed]


def _shown(path: str) -> str:
    return str(Path(path).relative_to(Path.cwd())) if Path(path).is_relative_to(Path.cwd()) else path
