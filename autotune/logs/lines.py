"""Chunks of raw text in, clean whole lines out, with the time and the rank that a logger puts before them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from datetime import date
from functools import lru_cache

LONGEST_RECORD = 2000  # characters: a longer line is taken for a log that was pasted without its line breaks
LONGEST_LINE = 65536  # A longer line is read in pieces.
_REMEMBERED = 8192

_ESCAPE = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_STRAY = ("\0", "\b", "\ufeff", "\ufffd")
_NUMBER = r"[-+]?[\d.]{1,100}(?:[eE][-+]?\d{0,3})?"
_LAST_NUMBER = re.compile(rf"(?P<label>[^\d\n]{{0,12}}?)(?P<number>{_NUMBER})\Z")
_BEFORE_A_TIME = re.compile(r" (?=\[?\d{4}[-/]\d\d[-/]\d\d[ T]\d\d:)")
_MINUTE = re.compile(r"\d(?:\d\d\d[-/]\d)?\d[-/]?[0-3]\d[ T]\d\d:\d\d$", re.ASCII)
# The prefixes of torchrun, mpirun, Ray, srun and pdsh.
LAUNCHER = re.compile(
    r"\[(?:default|rank ?)\d+\]:? ?|\[\d+,\d+\]<std(?:out|err)>: ?|\([\w.]* ?pid=\d+[^)]{0,40}\) | *\d+: |[\w.-]+-\d+: "
)


def clean(text: str) -> str:
    for stray in _STRAY:
        text = text.replace(stray, "")
    return _ESCAPE.sub("", text).replace("\xa0", " ")


class LineBuffer:
    """Gives the same lines however the text was chunked. `boundaries` finds the places between a text's records."""

    def __init__(self, boundaries: Callable[[str], list[int]]) -> None:
        self._boundaries = boundaries
        self._unfinished = self._recent = ""

    def feed(self, text: str) -> Iterator[str]:
        for start in range(0, len(text), LONGEST_LINE):
            self._unfinished += text[start : start + LONGEST_LINE].replace("\r", "\n")
            while (block := self._take()) is not None:
                self._recent = (self._recent + block[-_REMEMBERED:])[-_REMEMBERED:]
                yield from _lines_in(block)

    def close(self) -> list[str]:
        """The last line, if it has no line break, less a final number that may have lost digits."""
        line, self._unfinished = clean(self._unfinished), ""
        if last := _LAST_NUMBER.search(line, max(0, len(line) - 120)):
            earlier = re.findall(f"{re.escape(last['label'])}({_NUMBER})", self._recent + line[: last.start()])
            decimals = [len(number.partition(".")[2]) for number in (*earlier[-1:], last["number"])]
            if decimals[-1] < decimals[0] or not last["number"][-1].isdigit():
                line = line[: last.start("number")]
        return _lines_in(line)

    def _take(self) -> str | None:
        window, beyond = self._unfinished[:LONGEST_LINE], self._unfinished[LONGEST_LINE:]
        if not (end := window.rfind("\n") + 1):
            if len(window) < LONGEST_LINE:
                return None
            # An overlong line is divided between two records, well before the end of what has arrived.
            window = clean(window)
            start = max(0, len(window) - 3 * LONGEST_RECORD)
            places = [start + at for at in self._boundaries(window[start:]) if at // LONGEST_RECORD == 1]
            middle = start + LONGEST_RECORD
            end = max(places, default=window.rfind(" ", start, middle) + 1 or middle)
        self._unfinished = window[end:] + beyond
        return clean(window[:end])


def _lines_in(block: str) -> list[str]:
    """A pasted log gets its line breaks back before each time stamp."""
    lines = block.split("\n")
    if max(map(len, lines)) <= LONGEST_RECORD:
        return lines
    return [each for line in lines for each in (_BEFORE_A_TIME.split(line) if line[LONGEST_RECORD:] else [line])]


def rank_in(line: str) -> str | None:
    tag = LAUNCHER.match(line)
    return tag[0] if tag else None


def time_of(up_to_the_minute: str, seconds: str) -> float | None:
    minute = _minute(up_to_the_minute)
    return None if minute is None else minute + float(seconds.replace(",", ""))


@lru_cache(maxsize=64)
def _minute(text: str) -> int | None:
    if not (stamp := _MINUTE.search(text[-len("2024-01-31 23:59") :])):
        return None
    digits = re.sub(r"\D", "", stamp[0])
    month, day, hour, minute = (int(digits[-8:][i : i + 2]) for i in (0, 2, 4, 6))
    try:
        days = date(int(digits[:-8] or 2001), month, 1).toordinal() + day  # glog prints no year.
    except ValueError:
        return None
    return ((days * 24 + hour) * 60 + minute) * 60
