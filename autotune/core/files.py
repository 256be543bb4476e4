"""Writes files so that nobody ever sees one half written, and tells a checkpoint by its name."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from autotune.core.errors import BadInputError

WEIGHTS = re.compile(
    r"\.(?:pth?|ckpt|pth\.tar|safetensors|pdparams|caffemodel|h5)$|(?:model|weights|best|last)[^/]*\.(?:bin|pkl|np[yz])$"
)
RESULT = re.compile(
    r"(?:best|result|summary|pred|score|metric|output)[^/]*(?:/[^/]*)?\.(?:json|jsonl|txt|csv|tsv|pkl|np[yz])$"
)
_OWN_CHECKPOINT = re.compile(r"(?<![a-z])(?:best|last|latest)(?![a-z])[^/]*$", re.IGNORECASE)
_CHECKPOINT_WORD = re.compile(r"(?:ckpt|checkpoint|weights|last|latest|best)[^/]*(?<!config)$")


def is_checkpoint(path: str) -> bool:
    return bool(WEIGHTS.search(path) or _CHECKPOINT_WORD.search(path))


def is_resumable(path: str) -> bool:
    """Whether it is named as a trainer names the checkpoint that it goes back to. A downloaded model is not."""
    return bool(_OWN_CHECKPOINT.search(path))


def without_numbers(path: str) -> str:
    return re.sub(r"\d+", "", path)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replaces the file in one step. One that exists keeps its mode, its owner and the symbolic links to it."""
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            with suppress(FileNotFoundError, PermissionError):  # only root can give a file away
                before = path.stat()
                os.fchmod(file.fileno(), before.st_mode)
                os.fchown(file.fileno(), before.st_uid, before.st_gid)
            file.write(_encoded(content))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_user_file(path: Path, content: str | bytes) -> None:
    """Writes to a path that the user named. If this fails, the file is as it was."""
    with writing(path):
        if path.exists() and not os.access(path, os.W_OK):  # a rename would replace it all the same
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        if path.exists() and not path.is_file():  # such as /dev/stdout
            path.write_bytes(_encoded(content))
        else:
            write_atomically(path, content)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInputError(f"cannot write {path}: {error.strerror or error}") from None


def _encoded(content: str | bytes) -> bytes:
    return content.encode(errors="surrogateescape") if isinstance(content, str) else content
