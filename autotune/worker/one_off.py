"""Runs a user's command once, attached and outside any study, as `autotune probe`, `record` and `compare` do."""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autotune import logs
from autotune.core.attach import AttachReport
from autotune.core.errors import BadInputError, BrokenSetupError
from autotune.worker import attach, emulation, environment, failures, protection
from autotune.worker.folder import NodeFolder
from autotune.worker.supervised import Invocation, Supervised
from autotune.worker.tails import Tail, end_of
from autotune.worker.training import cause_of_abort

_POLL_SECONDS = 0.05
_LOG_END_BYTES = 1 << 17
_PRINTED_LOSS = re.compile(r"loss(?: is)?\W{1,4}(?:\d|nan|inf)", re.IGNORECASE)  # in a log of any format

Record = dict[str, Any]


@dataclass
class AttachedRun:
    records: list[Record] = field(default_factory=list)  # the lines that its processes wrote, in order
    report: AttachReport = field(default_factory=AttachReport)
    failure: str | None = None  # why the command did not get as far as it was meant to


def has_ended(run: AttachedRun) -> bool:
    return any("ended" in record for record in run.records)


def run_attached(
    argv: Sequence[str],
    request: Mapping[str, object],
    is_done: Callable[[AttachedRun], bool] = has_ended,
    *,
    may_fail_later: bool = False,
    like: Invocation | None = None,
    cancelled: Callable[[], bool] = lambda: False,
    quiet: bool = False,
) -> AttachedRun:
    """Returns when the command is done, or has ended well after a training step, and none of its processes is left.

    `request` is what AUTOTUNE_ATTACH holds. The command runs in the current folder and prints to standard error, or
    runs `like` a trial's command and prints nothing. Every file that it changes is put back. Its failure is raised,
    unless it `may_fail_later` than its first results.
    """
    quiet = quiet or like is not None
    with ExitStack() as stack:
        folder = NodeFolder(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="autotune-"))))
        backups, lock = stack.enter_context(protection.undoing_changes(quiet=quiet))
        like = like or Invocation(argv, Path.cwd(), os.environ, folder.log, backups)
        folder.cache.mkdir()
        env = {**like.env, "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        env |= environment.cache_variables(folder) | environment.kit_variables(env, request, folder.events)
        follower = _Follower(argv, folder, quiet)
        command = Invocation(
            argv, like.workdir, env, folder.log, backups, [*like.leases, lock], like.known_secrets, is_in_study=False
        )
        with Supervised(command) as supervised:
            while True:
                is_over = supervised.gone or bool(supervised.exit_code or supervised.unprotected)
                follower.read()
                if is_over or is_done(follower.run) or follower.is_in_vain or cancelled():
                    break
                supervised.wait(_POLL_SECONDS)
        run = follower.run
        if run.report.error:
            raise BadInputError(run.report.error)
        if run.report.detached or supervised.unprotected or not is_done(run):
            run.failure = _failure(supervised, run, folder.log)
        if run.failure and not (may_fail_later and _has_results(run)):
            raise BrokenSetupError(run.failure)
        if why := emulation.why_not_emulated(env, folder.events):
            raise BrokenSetupError(why)
        return run


class _Follower:
    def __init__(self, argv: Sequence[str], folder: NodeFolder, quiet: bool) -> None:
        self._argv, self._quiet = argv, quiet
        self.run = AttachedRun()
        self._events, self._console = Tail(folder.events), Tail(folder.log)
        self._logged_losses = 0
        self._unfinished_line = ""

    @property
    def is_in_vain(self) -> bool:
        """No hook is left to end the command, which would train for as long as it usually does."""
        report = self.run.report
        is_missed = not _has_results(self.run) and attach.misses_training(self._argv, report, self._logged_losses)
        return bool(report.error or report.detached) or is_missed

    def read(self) -> None:
        while data := self._events.read():
            *lines, self._unfinished_line = (self._unfinished_line + self._events.decode(data)).split("\n")
            for line in lines:
                self.run.records.append(logs.kit_record(line))
                self.run.report = logs.read_attach_line(line, self.run.report)
        while data := self._console.read():
            text = self._console.decode(data)
            if not self._quiet:
                print(text, end="", file=sys.stderr, flush=True)
            self._logged_losses += len(_PRINTED_LOSS.findall(text))
            if self.is_in_vain:
                break


def _has_results(run: AttachedRun) -> bool:
    return any(record and "attached" not in record for record in run.records)


def _failure(supervised: Supervised, run: AttachedRun, log: Path) -> str | None:
    if cause := cause_of_abort(supervised):
        return cause.line
    if run.report.detached:
        return f"attach failed inside the trainer, so the command was ended: {run.report.detached}"
    if code := supervised.exit_code or next(iter(supervised.failed_ranks), 0):
        lines = failures.lines_of(end_of(log, _LOG_END_BYTES))
        when = "" if _has_results(run) else "no training step was seen: "
        return when + failures.classify_exit(code, lines, trained=_has_results(run)).line
    return None if _has_results(run) else run.report.why_no_training
