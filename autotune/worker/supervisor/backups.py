"""Copies of the user's files, made just before a command changes them, and the putting back of those copies.

The commands of one study share a backup folder. Its journal says what each has changed, so that the first change to a
file is the one that copies it, and a file that an earlier trial made is not taken for the user's.
"""

from __future__ import annotations

import contextlib
import fcntl
import marshal
import os
import stat
import time
from collections import namedtuple
from collections.abc import Callable, Iterator

# How a command changes a path. INPUT is no change: it marks a file that is put back after any kind of change.
APPEND, UPDATE, TRUNCATE, REMOVE, INPUT = "append", "update", "truncate", "remove", "input"
LINK = "link"  # This is no change either. The file got another name, through which a write would reach it.
# `copy` is a name in the backup folder, or empty. `before` is the file's signature, or None if there was no file.
FileChange = namedtuple("FileChange", "path how owner host time copy before")
Restored = namedtuple("Restored", "put_back changed")  # paths; and pairs of a path that stays changed and its copy

SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/")
_CACHES = ("/__pycache__/", "/.cache/", "/torchinductor_", "/.triton/", "/.nv/")
_LARGEST_UPDATED = 1 << 30  # data sets are often opened for writing, and never written


class Backups:
    def __init__(self, folder: str, owner: str = "", ignored: tuple[str, ...] = ()) -> None:
        """`owner` names the command in the journal. Files below the `ignored` folders are ours."""
        self.folder, self._owner, self._host = os.path.realpath(folder), owner, os.uname().nodename
        self._ignored = (*SYSTEM_FOLDERS, *(os.path.realpath(path) + "/" for path in ignored))
        self._journal = f"{folder}/journal"
        self._read_up_to = 0
        self._first: dict[str, FileChange] = {}  # for each path, the change that settled whether it needs a copy
        self._links: dict[int, str] = {}  # the copies that may be hard links, by their file's inode
        self._first_names: dict[int, str] = {}  # of the files that a command has linked to, by their inode
        self._noted: set[tuple[str, str]] = set()

    def hold(self) -> int:
        """Returns a descriptor. Nothing is put back while any process has it open."""
        os.makedirs(self.folder, 0o700, exist_ok=True)
        descriptor = os.open(f"{self.folder}/lock", os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        return descriptor

    def new_changes(self) -> list[FileChange]:
        """The changes that any command has made since the last call."""
        changes = []
        with contextlib.suppress(FileNotFoundError, EOFError, ValueError), open(self._journal, "rb") as journal:
            journal.seek(self._read_up_to)
            while True:  # it ends at the last whole record
                changes.append(FileChange(*marshal.load(journal)))
                self._read_up_to = journal.tell()
        return changes

    def before_rename(self, source: str, destination: str) -> None:
        for folder, folders, names in () if os.path.islink(source) else os.walk(source):
            for name in (*names, *folders):
                self.before_change(f"{folder}/{name}", REMOVE)
                self.before_change(f"{destination}{folder[len(source) :]}/{name}", REMOVE)
        self.before_change(source, REMOVE)
        self._noted.difference_update((destination, how) for how in (APPEND, UPDATE))
        self.before_change(destination, REMOVE)

    def before_link(self, source: str, name: str) -> None:
        self.before_change(source, LINK)
        self.before_change(name, APPEND)

    def before_change(self, path: str, how: str) -> None:
        """Raises OSError if the file needs a copy and none can be made."""
        if path.startswith(f"{self.folder}/"):
            raise PermissionError(0, "the copies of your files are kept there. Choose another --out")
        if (path, how) in self._noted or path.startswith(self._ignored) or any(name in path for name in _CACHES):
            return
        with open(self._journal, "ab") as journal:
            fcntl.flock(journal, fcntl.LOCK_EX)
            for change in self.new_changes():
                self._remember(change)
            journal.truncate(self._read_up_to)  # a full disk may have cut the last record short
            before, copy = _signature(path), ""
            is_write = how not in (REMOVE, LINK)
            first_name = self._first_names.get(before[0]) if before and is_write else None
            if first_name and _signature(first_name) == before:  # The command may remove its own name afterwards.
                path = first_name
            link = self._links.pop(before[0], None) if before and is_write else None
            if link and os.path.samestat(os.lstat(link), os.lstat(path)):  # else the inode's number has been reused
                _copy(path, f"{link}.partial")  # a write to a file that was moved would reach its copy
                os.replace(f"{link}.partial", link)
            if before and self._needs_copy(path, how, before):
                copy = f"{time.time_ns()}-{os.path.basename(path)[-100:]}"
                (_link_or_copy if how == REMOVE else _copy)(path, f"{self.folder}/{copy}")
            journal.write(marshal.dumps((path, how, self._owner, self._host, time.time(), copy, before)))
        if how in (APPEND, UPDATE):  # The other kinds are recorded each time, as they tell whose version is the latest.
            self._noted.add((path, how))

    def _remember(self, change: FileChange) -> None:
        if change.copy or (not change.before and change.path not in self._first and change.how not in (INPUT, LINK)):
            self._first[change.path] = change
        if change.how == LINK and change.before:
            self._first_names.setdefault(change.before[0], change.path)
        if change.copy and change.how == REMOVE:
            self._links[change.before[0]] = f"{self.folder}/{change.copy}"

    def _needs_copy(self, path: str, how: str, signature: tuple[int, int, int, int]) -> bool:
        _, mode, size, modified = signature
        first = self._first.get(path)
        # Another node may have a file of its own at the same path. A shared file would have changed since.
        if how in (INPUT, LINK) or (first and (first.host == self._host or modified >= first.time * 1e9)):
            return False
        if how == REMOVE:
            return stat.S_ISREG(mode) or stat.S_ISLNK(mode) or stat.S_ISDIR(mode)
        return stat.S_ISREG(mode) and (how == TRUNCATE or size <= _LARGEST_UPDATED)

    def restore(self, *, everything: bool, is_discarded: Callable[[str], bool] | None = None) -> Restored | None:
        """Puts this node's files back, unless a command still runs. What stood in their place goes to `replaced/`.

        Without `everything`, a file that was only added to or updated stays as it is, as a tracker's database must.
        `is_discarded` chooses among the files that the commands made those that are deleted.
        """
        with contextlib.suppress(FileNotFoundError, BlockingIOError), open(f"{self.folder}/lock", "r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._read_up_to, restored = 0, Restored([], [])
            changes = self.new_changes()
            existed = {change.path: change.before for change in reversed(changes)}
            for path in filter(is_discarded, existed) if is_discarded else ():
                with contextlib.suppress(OSError):
                    if not existed[path]:
                        os.unlink(path)
            for change, is_due in self._copied(changes, everything):
                copy = f"{self.folder}/{change.copy}"
                if is_due and self._put_back(change):
                    restored.put_back.append(change.path)
                elif os.path.lexists(copy):
                    restored.changed.append((change.path, copy))
            with open(self._journal, "wb") as journal:
                journal.write(b"".join(marshal.dumps(tuple(each)) for each in changes if each.host != self._host))
            return restored
        return None

    def _copied(self, changes: list[FileChange], everything: bool) -> Iterator[tuple[FileChange, bool]]:
        """Each change that left a copy worth keeping, folders before their files, and whether it is to be undone."""
        kinds: dict[str, set[str]] = {}
        for change in changes:
            kinds.setdefault(change.path, set()).add(change.how)
        for change in sorted(change for change in changes if change.copy and change.host == self._host):
            copy = f"{self.folder}/{change.copy}"
            is_due = everything or bool(kinds[change.path] & {TRUNCATE, REMOVE, INPUT})
            if not os.path.lexists(copy):  # an interrupted call has put it back
                continue
            if _signature(change.path) == change.before or not (is_due or UPDATE in kinds[change.path]):
                _delete(copy)
            else:
                yield change, is_due

    def _put_back(self, change: FileChange) -> bool:
        import shutil

        path, copy, replaced = change.path, f"{self.folder}/{change.copy}", f"{self.folder}/replaced/{change.copy}"
        now = _signature(path)
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.makedirs(os.path.dirname(replaced), exist_ok=True)
            if stat.S_ISDIR(change.before[1]) and os.path.isdir(path):
                _delete(copy)
                return False
            if now and now[0] == change.before[0] and stat.S_ISREG(now[1]) and change.how != REMOVE:
                # It is written in place, so that its other names get it back too.
                with contextlib.suppress(OSError):  # the user's file matters more than a command's output
                    shutil.copy2(path, replaced)
                shutil.copyfile(copy, path)
                with contextlib.suppress(PermissionError):  # it is another user's file
                    shutil.copystat(copy, path)
                _delete(copy)
            else:
                if now:
                    shutil.move(path, replaced)
                shutil.move(copy, path)
        except OSError:
            return False
        return True


def _signature(path: str) -> tuple[int, int, int, int] | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns


def _delete(copy: str) -> None:
    (os.rmdir if stat.S_ISDIR(os.lstat(copy).st_mode) else os.unlink)(copy)


def _copy(path: str, copy: str) -> None:
    import shutil  # it is slow to import, and most commands change nothing of the user's

    status = os.lstat(path)
    if stat.S_ISDIR(status.st_mode):
        os.makedirs(copy, stat.S_IMODE(status.st_mode), exist_ok=True)
    else:
        try:
            shutil.copy2(path, copy, follow_symlinks=False)
        except OSError:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(copy)
            raise
    with contextlib.suppress(OSError):  # only root can give a file away
        os.lchown(copy, status.st_uid, status.st_gid)


def _link_or_copy(path: str, copy: str) -> None:
    try:
        os.link(path, copy, follow_symlinks=False)
    except OSError:  # it is a folder, or on another file system
        _copy(path, copy)
