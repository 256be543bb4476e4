"""The logs of one command line, each read to its end or followed while it grows."""

from __future__ import annotations

import functools
import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import cast

from autotune.diagnosis.examine import Examination
from autotune.diagnosis.record import Case
from autotune.diagnosis.standard import Standard
from autotune.sources import Source, TextSource
from autotune.sources.text import chunks_of, follow_file
from autotune.values.errors import BadInputError
from autotune.values.events import Length, Restart

STANDARD_INPUT = "-"
_QUIET_AT_THE_END = 2.0  # seconds for the lines that follow a run's last step


def read_case(log: str, standard: Standard, *, keep_values: bool) -> Case:
    examination = Examination(standard, keep_values=keep_values)
    source: Source = _standard_input(standard) if log == STANDARD_INPUT else standard.open(Path(log))
    for event in source:
        examination.feed(event)
    return examination.case(log, source)


def _standard_input(standard: Standard) -> TextSource:
    return TextSource("standard input", chunks_of(cast(io.BufferedIOBase, sys.stdin.buffer)), standard.reader())


class Follower:
    """Reads until the run should be stopped, has taken its last step, or closes its pipe.

    A file is first read to its present end, so that an earlier attempt's failure is not held against this one.
    """

    def __init__(self, log: str, standard: Standard, warn: Callable[[str], None], *, keep_values: bool) -> None:
        self.was_interrupted = False
        self._log, self._warn = log, warn
        self._begin = functools.partial(Examination, standard, keep_values=keep_values)
        self._examination = self._begin()
        self._has_warned = False
        self._is_file = log != STANDARD_INPUT and Path(log).is_file()
        if log == STANDARD_INPUT:
            self._source = _standard_input(standard)
        elif isinstance(standard.open(Path(log)), TextSource):
            self._source = TextSource(log, follow_file(Path(log), self._is_over), standard.reader())
        else:
            raise BadInputError(f"{log}: --follow reads a text log. Name the file that the job prints to.")

    def case(self) -> Case:
        length = None
        try:
            for event in self._source:
                length = event if isinstance(event, Length) else length
                if isinstance(event, Restart) and self._examination.stop:
                    self._examination = self._begin()
                    if length:
                        self._examination.feed(length)
                self._examination.feed(event)
                if self._examination.stop and not self._is_file:
                    break
        except KeyboardInterrupt:
            self.was_interrupted = True
        return self._examination.case(self._log, self._source)

    def _is_over(self, quiet: float) -> bool:
        if self._examination.stop:
            return True
        # A watch that can read nothing would otherwise look like a watch on a healthy job.
        if not quiet and not self._has_warned and (hint := self._source.unread_loss()):
            self._has_warned = True
            self._warn(hint)
        return self._examination.has_reached_the_end and quiet >= _QUIET_AT_THE_END
