"""Runs a user's command once for what attach reports of it, as `autotune probe`, `record` and `compare` do."""

from __future__ import annotations

import math
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from autotune import logs
from autotune.core.attach import AttachReport
from autotune.core.errors import BadInputError, BrokenSetupError
from autotune.core.layout import TrialFolder
from autotune.core.spec import StopSpec
from autotune.core.trial import Ending, Outcome
from autotune.worker import attach, emulation
from autotune.worker.environment import GRAPH_CACHE, NodeLaunch, kit_variables
from autotune.worker.failures import classify_exit
from autotune.worker.outcomes import failed
from autotune.worker.protection import undoing_changes
from autotune.worker.supervised import Exit, Invocation, Supervised, follow
from autotune.worker.tails import Tail, ends_of_logs
from autotune.worker.watchdog import Watchdog

_NO_TIME_LIMIT = StopSpec(wait_for_all=True, hang_minutes=math.inf)
_PRINTED_LOSS = re.compile(r"loss(?: is)?\W{1,4}(?:\d|nan|inf)", re.IGNORECASE)  # in a log of any format


@dataclass
class AttachedRun:
    records: list[dict[str, Any]] = field(default_factory=list)  # the lines that its processes wrote, in order
    report: AttachReport = field(default_factory=AttachReport)
    failure: str | None = None  # why the command did not get as far as it was meant to

    @property
    def has_results(self) -> bool:
        return any(record and "attached" not in record for record in self.records)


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
    with tempfile.TemporaryDirectory(prefix="autotune-") as path, undoing_changes(quiet=quiet) as (backups, lock):
        folder = TrialFolder(Path(path))
        folder.cache.mkdir()
        like = like or Invocation(argv, Path.cwd(), os.environ, folder.log, backups)
        env = {**like.env, "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1", GRAPH_CACHE: str(folder.cache)}
        env |= kit_variables(env, request, folder.events)
        leases = [*like.leases, lock]
        command = Invocation(
            argv, like.workdir, env, folder.log, backups, leases, like.known_secrets, is_in_study=False
        )
        reader = _AttachReader(argv, folder, is_done, quiet=quiet)
        how, run = follow(command, _NO_TIME_LIMIT, cancelled, reader.read, reader.should_end), reader.run
        if run.report.error:
            raise BadInputError(run.report.error)
        if how.cause:
            run.failure = how.cause.line
        elif run.report.detached:
            run.failure = f"attach failed inside the trainer, so the command was ended: {run.report.detached}"
        elif not is_done(run):
            run.failure = _why_not_done(run, how.code or how.rank_code, folder)
        if run.failure and not (may_fail_later and run.has_results):
            raise BrokenSetupError(run.failure)
        if why := emulation.why_not_emulated(env, folder.events):
            raise BrokenSetupError(why)
        return run


def _why_not_done(run: AttachedRun, code: int, folder: TrialFolder) -> str | None:
    if code:
        line = classify_exit(code, ends_of_logs(folder), trained=run.has_results).line
        return line if run.has_results else f"no training step was seen: {line}"
    return None if run.has_results else run.report.why_no_training


def replay(node: NodeLaunch, stop: StopSpec, cancelled: Callable[[], bool]) -> Outcome:
    """Runs a study's comparison on one node. Whether a step was replayed shows in the file that attach writes."""
    command = node.training_command()
    reader = _AttachReader(command.argv, node.folder, lambda run: any("replay" in r for r in run.records), quiet=True)
    watchdog = Watchdog(time.monotonic(), hang_minutes=stop.hang_minutes, alone=node.launch.request.nodes == 1)
    how = follow(command, stop, cancelled, reader.read, reader.should_end, watchdog)
    code = how.code or how.rank_code
    cause = how.cause or (code and classify_exit(code, ends_of_logs(node.folder), trained=False))
    return failed(cause) if cause else Outcome(Ending.CANCELLED if how.cancelled else Ending.FINISHED)


class _AttachReader:
    """Gathers what attach writes, and tells when the command has nothing more to give."""

    def __init__(
        self, argv: Sequence[str], folder: TrialFolder, is_done: Callable[[AttachedRun], bool], *, quiet: bool
    ) -> None:
        self._argv, self._is_done, self._quiet = argv, is_done, quiet
        self.run = AttachedRun()
        self._events, self._console = Tail(folder.events), Tail(folder.log)
        self._logged_losses = 0
        self._unfinished_line = ""

    def should_end(self, _: Supervised) -> Exit | None:
        return Exit() if self._is_done(self.run) or self._is_in_vain() else None

    def _is_in_vain(self) -> bool:
        """Whether no hook is left to end the command, which would then train for as long as it usually does."""
        report = self.run.report
        is_missed = not self.run.has_results and attach.misses_training(self._argv, report, self._logged_losses)
        return bool(report.error or report.detached) or is_missed

    def read(self) -> bool:
        """Reads all that there is, so that nothing waits afterwards."""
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
            if self._is_in_vain():
                break
        return False
