"""One driver to a run folder. The kernel frees the lock however its holder ends."""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from autotune.core.errors import BadInputError
from autotune.core.layout import RunFolder

_READER_WAIT = 0.3  # `status` holds the lock for an instant to see whether it is free


def _took(file: IO[str], mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def sole_driver(folder: RunFolder) -> Iterator[None]:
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
