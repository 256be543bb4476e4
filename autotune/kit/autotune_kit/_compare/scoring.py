"""Follows an evaluation to its end. On the same weights and outputs, both sides must print the same score."""

from __future__ import annotations

import sys
import time
from contextlib import suppress
from functools import partial
from typing import Any

from autotune_kit._apply.patcher import Patcher
from autotune_kit._step.arrays import jitter
from autotune_kit._step.framework import Function
from autotune_kit._step.schema import Side

MOST_CHARACTERS = 20_000  # that are kept of each stream, from its end
EXTREMES = 8  # of the samples' outputs at each end, which tell two sets of samples apart in any order


class Scoring:
    def __init__(self, side: Side, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        self._side, self._patcher = side, Patcher()
        self._scored: list[float] = []  # a random projection of each sample's output
        self._texts = dict.fromkeys((sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__), "")
        for stream in self._texts:
            with suppress(AttributeError, TypeError):  # The script may have put any object in a stream's place.
                self._patcher.patch(stream, "write", partial(self._write, stream), guarded=False)

    def add(self, output: Any) -> None:
        rows = output.reshape(len(output) if output.ndim else 1, -1)
        self._scored += (rows @ jitter(rows.shape[1:], 1.0)).tolist()

    def finish(self, *, is_whole: bool) -> None:
        self._patcher.undo.close()
        if is_whole:
            ordered = sorted(self._scored)
            self._side.scored = [len(ordered), *ordered[:EXTREMES], *ordered[-EXTREMES:]]
            self._side.printed = "\n".join(self._texts.values()).encode(errors="replace").decode()

    def _write(self, stream: Any, write: Function, text: Any) -> Any:
        self._texts[stream] = f"{self._texts[stream]}{text}"[-MOST_CHARACTERS:]
        return write(text)
