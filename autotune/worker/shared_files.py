"""Which files outside its own folder a trial wrote, and which of earlier trials' it read."""

from __future__ import annotations

import os
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from inotify_simple import INotify, flags

from autotune.core.spec import TrialSpec
from autotune.core.trial import FileUse

# A data set often lies in the working directory, so the look is bounded, and shallow folders come first.
_MOST_ENTRIES = 20_000
_MOST_IN_A_FOLDER = 1000
_MOST_WRITTEN = 100
_ABSOLUTE_PATH = re.compile(r"(?<![\w./:-])/[\w.+-]+(?:/[\w.+-]+)+")
_WRITES = flags.MODIFY | flags.MOVED_TO


class FileWatcher:
    """Open it before the trainer starts. The kernel queues what happens, so nothing is polled."""

    def __init__(self, spec: TrialSpec) -> None:
        self._spec = spec
        self._folders: dict[int, Path] = {}
        self._inotify: INotify | None = None
        for folder in {Path(path).parent for path in spec.written_before}:
            with suppress(OSError):  # it has gone, or the user has no watches left: the curves still show a resumed run
                self._inotify = self._inotify or INotify()
                self._folders[self._inotify.add_watch(folder, flags.CLOSE_NOWRITE | _WRITES)] = folder

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()

    def file_use(self, since: float) -> FileUse:
        watched, written = set(self._spec.written_before), set()
        read: dict[str, bool] = {}  # whether before any write
        while self._inotify and (events := self._inotify.read(timeout=0)):
            for event in events:
                path = str(self._folders.get(event.wd, Path()) / event.name)
                if event.mask & _WRITES:
                    written.add(path)
                elif path in watched:
                    read.setdefault(path, path not in written)
        # The kernel does not say who read a file, so only a trial that ran alone is known to have done it.
        first = tuple(path for path, is_first in read.items() if is_first and self._spec.runs_alone)
        return FileUse(tuple(islice(self._written(since), _MOST_WRITTEN)), tuple(read), first)

    def _written(self, since: float) -> Iterator[str]:
        for entry in islice(self._entries(), _MOST_ENTRIES):
            with suppress(OSError):
                if entry.is_file() and entry.stat().st_mtime >= since:
                    yield entry.path

    def _entries(self) -> Iterator[os.DirEntry[str]]:
        """Below the working directory, and below each folder that the command or the config names."""
        spec = self._spec
        named = _ABSOLUTE_PATH.findall("\n".join([*spec.argv[1:], *spec.env.values(), *spec.files.values()]))
        pending, seen = deque([str(spec.workdir), *named]), set()
        run_folder = spec.folder.parent.parent.resolve()
        while pending:
            folder = Path(pending.popleft())
            with suppress(OSError, RuntimeError), os.scandir(folder) as entries:
                real = folder.resolve()
                if real in seen or real.is_relative_to(run_folder) or (real / "pyvenv.cfg").exists():
                    continue
                seen.add(real)
                for entry in islice(entries, _MOST_IN_A_FOLDER):
                    if not entry.name.startswith((".", "__pycache__")):
                        pending += [entry.path] if entry.is_dir() else []
                        yield entry
