"""Which files outside its own folder a trial wrote, and which it took from another run."""

from __future__ import annotations

import os
import re
import shutil
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from inotify_simple import INotify, flags

from autotune.core.files import RESULT, WEIGHTS, is_checkpoint, is_resumable, without_numbers
from autotune.core.layout import TrialFolder
from autotune.core.spec import TrialSpec
from autotune.core.trial import FileUse
from autotune.worker.supervisor.backups import APPEND, INPUT, LINK, Backups, FileChange
from autotune.worker.tails import start_of

# A data set often lies in the working directory, so the search is bounded, and shallow folders come first.
_MOST_ENTRIES = 20_000
_MOST_IN_A_FOLDER = 1000
_MOST_FOLDERS = 500
_MOST_LISTED = 100
_CODE = (".py", ".pyc", ".sh", ".yaml", ".yml")
_WRITES = flags.MODIFY | flags.MOVED_TO

_SETTING = re.compile(r"""(?<![\w./-])(?=([\w.-]{1,100})["']?[ \t=:]+["']?([\w./~+-]{1,4096}))""")
_OUTPUT = re.compile(r"out|save|work|exp|result|log|run_?dir", re.IGNORECASE)
_INPUT = re.compile(r"pretrain|teacher|init|load|resume|data|base|name_or_path", re.IGNORECASE)
_SKIPS_TRAINING = re.compile(
    r"(?:skip|already).{0,30}(?:train|stage|phase|tun[ei])(?!\w* (?:data|set|split))"
    r"|resum(?:ing|ed)|跳过.{0,9}训练|恢复训练",
    re.IGNORECASE,
)
_PATH = re.compile(r"[\w./~+-]*[./][\w./+-]*\w")


class FileWatcher:
    """Make it before the trainer starts. Writes come from the backups' journal, and reads from inotify."""

    def __init__(self, spec: TrialSpec, log: Path) -> None:
        launch = spec.launch
        self._spec, self._launch, self._log = spec, launch, log
        self._journal = Backups(str(launch.backups))
        self._owners: dict[str, str] = {}  # for each path, the command that changed it last
        self._replaced_by_others: set[str] = set()
        self._new_changes()
        self._inotify: INotify | None = None
        self._folders: dict[int, Path] = {}
        self._watched: set[Path] = set()
        text = "\n".join([" ".join(launch.argv), *map("=".join, launch.env.items()), *launch.files.values()])
        self._settings = [(name, os.path.realpath(launch.workdir / value)) for name, value in _SETTING.findall(text)]
        self._older = set(self._weights_and_results()).difference(spec.written_before)
        self._written: dict[str, bool] = {}  # whether it was replaced after training began
        self._modified: set[str] = set()
        self._reads: Counter[str] = Counter()
        self._first_reads: Counter[str] = Counter()  # those before any write
        self._read_at: dict[str, int] = {}  # the step before the latest read
        self._step = 0
        self._watch([*spec.written_before, *self._older])

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()

    def poll(self, step: int) -> None:
        for change in self._new_changes():
            if change.copy and not self._is_linked(change.copy, change.before[0]):  # making that copy read the file
                self._reads[change.path] -= 1
                self._first_reads[change.path] -= 1
            if self._is_ours(change.owner):
                self._written[change.path] = self._written.get(change.path) or (change.how != APPEND and self._step > 0)
            if change.how != INPUT:
                self._watch([change.path])
        while self._inotify and (events := self._inotify.read(timeout=0)):
            for event in events:
                path = str(self._folders.get(event.wd, Path()) / event.name)
                if event.mask & _WRITES:
                    self._modified.add(path)
                elif event.mask == flags.CLOSE_NOWRITE:
                    self._reads[path] += 1
                    self._first_reads[path] += path not in self._modified
                    self._read_at[path] = self._step
        self._step = step

    def file_use(self) -> FileUse:
        self.poll(self._step)
        written = sorted(filter(os.path.isfile, self._written), key=lambda path: not is_checkpoint(path))
        others, read, first = self._replaced_by_others, +self._reads, +self._first_reads
        shared = [path for path in read if path in others and (is_checkpoint(path) or self._written.get(path))]
        older = [path for path in first if path in self._older and path not in others and not self._is_given(path)]
        leftovers = (path for path in filter(WEIGHTS.search, older) if self._is_taken_for_its_own(path, written))
        return FileUse(
            written=tuple(written[:_MOST_LISTED]),
            read=tuple(path for path in self._spec.written_before if path in read),
            # The kernel does not say who read a file, so only a trial that ran alone is known to have done it.
            read_first=tuple(path for path in self._spec.written_before if path in first and self._spec.runs_alone),
            shared=tuple(shared[:_MOST_LISTED]),
            older=tuple(older[:_MOST_LISTED]),
            leftover=next(leftovers, None),
            skipped=self._skipped_training(),
        )

    def save_checkpoints(self, written: Iterable[str]) -> tuple[str, ...]:
        """The trial's checkpoints, newest first. Those outside `{out}` are copied there, before another trial runs."""
        self._new_changes()
        out, workdir = TrialFolder(self._launch.folder).out, self._launch.workdir.resolve()
        for path in (Path(path) for path in written if is_checkpoint(path) and self._is_ours(self._owners[path])):
            copy = out / path.relative_to(workdir if path.is_relative_to(workdir) else path.anchor)
            with suppress(OSError):
                copy.parent.mkdir(parents=True, exist_ok=True)
                if not copy.exists() and shutil.disk_usage(out).free > 2 * path.stat().st_size:
                    shutil.copy2(path, copy)
        found = [path for path in out.rglob("*") if path.is_file() and WEIGHTS.search(path.name)]
        return tuple(map(str, sorted(found, key=lambda path: -path.stat().st_mtime_ns)[:_MOST_LISTED]))

    def _new_changes(self) -> list[FileChange]:
        changes = [change for change in self._journal.new_changes() if change.how != LINK]
        self._owners.update((change.path, change.owner) for change in changes)
        self._replaced_by_others.update(c.path for c in changes if c.how != APPEND and not self._is_ours(c.owner))
        return changes

    def _is_ours(self, owner: str) -> bool:
        return owner.startswith(f"{self._launch.folder}/")

    def _is_linked(self, copy: str, inode: int) -> bool:
        with suppress(OSError):
            return (self._launch.backups / copy).lstat().st_ino == inode
        return False

    def _watch(self, paths: Iterable[str]) -> None:
        for folder in islice({Path(path).parent for path in paths} - self._watched, _MOST_FOLDERS - len(self._watched)):
            with suppress(OSError):  # it has gone, or the user has no watches left: the curves still show a resumed run
                self._inotify = self._inotify or INotify()
                # The kernel merges equal events that follow each other, and OPEN keeps two reads apart.
                self._folders[self._inotify.add_watch(folder, flags.OPEN | flags.CLOSE_NOWRITE | _WRITES)] = folder
                self._watched.add(folder)

    def _names_of_folders_above(self, path: str) -> list[str]:
        workdir = self._launch.workdir.resolve()
        above = ((name, value) for name, value in self._settings if Path(path).is_relative_to(value))
        return [name for name, value in above if not workdir.is_relative_to(value)]

    def _is_given(self, path: str) -> bool:
        """Whether the command or the config names the file as an input."""
        names = self._names_of_folders_above(path)
        is_named = any(value == path for _, value in self._settings)
        return any(map(_INPUT.search, names)) or (is_named and not any(map(_OUTPUT.search, names)))

    def _is_taken_for_its_own(self, path: str, written: list[str]) -> bool:
        """Whether older weights were read as a job reads its own checkpoint, and not as pretrained ones."""
        is_one_of_a_series = without_numbers(path) in map(without_numbers, written)  # as epoch-3.pt is of epoch-9.pt
        if is_one_of_a_series or path in self._written or any(map(_OUTPUT.search, self._names_of_folders_above(path))):
            return True
        if _INPUT.search(os.path.relpath(path, self._launch.workdir)):
            return False
        saved_nothing = not any(map(is_checkpoint, written)) and not any(TrialFolder(self._launch.folder).out.glob("*"))
        is_read_last = self._read_at[path] >= self._step > 0
        return is_resumable(path) or (is_read_last and saved_nothing)

    def _skipped_training(self) -> str | None:
        """The line in which the job says that it resumes or skips some training, because of a file that it found."""
        for line in filter(_SKIPS_TRAINING.search, start_of(self._log).splitlines()):
            paths = (Path(os.path.realpath(self._launch.workdir / word)) for word in _PATH.findall(line[:1000]))
            found = [str(p) for p in paths if os.access(p, os.F_OK) and not p.is_relative_to(self._launch.folder)]
            if _SKIPS_TRAINING.search(_PATH.sub("", line[:1000])) and any(not self._is_given(path) for path in found):
                return line[:1000].strip()
        return None

    def _weights_and_results(self) -> Iterator[str]:
        """The weights and results below the working directory, and below each folder that the job's settings name."""
        pending, seen = (
            deque([os.path.realpath(self._launch.workdir), *(value for _, value in self._settings)]),
            set(),
        )
        ours, entries_left = (
            (str(self._launch.folder.parent.resolve()), str(self._launch.backups)),
            _MOST_ENTRIES,
        )
        while pending and entries_left > 0:
            folder = pending.popleft()
            if folder in seen or folder in ("/", *ours) or os.access(f"{folder}/pyvenv.cfg", os.F_OK):
                continue
            seen.add(folder)
            with suppress(OSError), os.scandir(folder) as listing:
                entries = [entry for entry in islice(listing, _MOST_IN_A_FOLDER) if not entry.name.startswith(".")]
                entries_left -= len(entries)
                pending += [os.path.realpath(entry) for entry in entries if entry.is_dir()]
                files = (entry.path for entry in entries if not entry.name.endswith(_CODE))
                found = [path for path in files if WEIGHTS.search(path) or RESULT.search(path)]
                yield from found if len(found) <= _MOST_LISTED else ()
