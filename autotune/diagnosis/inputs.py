"""The logs of one command line, each read to its end or followed while it grows."""

from __future__ import annotations

import functools
import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import cast

from autotune.core.errors import BadInputError
from autotune.core.events import Length, Restart
from autotune.diagnosis.analyze import Analysis, analyze
from autotune.diagnosis.context import Context
from autotune.diagnosis.result import DiagnosedLog
from autotune.logs.files import TextLog
from autotune.logs.files.text import chunks_of, follow_file

STANDARD_INPUT = "-"
_QUIET_AT_THE_END = 2.0  # seconds for the lines that follow a run's last step


def read_log(log: str, context: Context, *, keep_values: bool) -> DiagnosedLog:
    source = _standard_input(context) if log == STANDARD_INPUT else context.open(Path(log))
    return analyze(log, source, context, keep_values=keep_values)


def _standard_input(context: Context) -> TextLog:
    return TextLog("standard input", chunks_of(cast(io.BufferedIOBase, sys.stdin.buffer)), context.reader())


class Follower:
    """Reads until the run should be stopped, has taken its last step, or closes its pipe.

    A file is first read to its present end, so that an earlier attempt's failure is not held against this one.
    """

    def __init__(self, log: str, context: Context, warn: Callable[[str], None], *, keep_values: bool) -> None:
        self.was_interrupted = False
        self._log, self._warn = log, warn
        self._begin = functools.partial(Analysis, context, keep_values=keep_values)
        self._analysis = self._begin()
        self._has_warned = False
        self._is_file = log != STANDARD_INPUT and Path(log).is_file()
        if log == STANDARD_INPUT:
            self._source = _standard_input(context)
        elif isinstance(context.open(Path(log)), TextLog):
            self._source = TextLog(log, follow_file(Path(log), self._is_over), context.reader())
        else:
            raise BadInputError(f"{log}: --follow reads a text log. Name the file that the job prints to.")

    def result(self) -> DiagnosedLog:
        length = None
        try:
            for event in self._source:
                length = event if isinstance(event, Length) else length
                if isinstance(event, Restart) and self._analysis.judge.stop:
                    self._analysis = self._begin()
                    if length:
                        self._analysis.feed(length)
                self._analysis.feed(event)
                if self._analysis.judge.stop and not self._is_file:
                    break
        except KeyboardInterrupt:
            self.was_interrupted = True
        return self._analysis.result(self._log, self._source)

    def _is_over(self, quiet: float) -> bool:
        if self._analysis.judge.stop:
            return True
        # A watch that can read nothing would otherwise look like a watch on a healthy job.
        if not quiet and not self._has_warned and (hint := self._source.unread_loss()):
            self._has_warned = True
            self._warn(hint)
        judge = self._analysis.judge
        return judge.steps is not None and judge.step >= judge.steps and quiet >= _QUIET_AT_THE_END
