"""Chunks of raw text in, blocks of clean whole lines out. How the text was chunked changes no line."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

LONGEST_LINE = 65536  # a longer one, such as a log pasted without its line breaks, is read in pieces
_REMEMBERED = 8192

_ESCAPE = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_STRAY = ("\0", "\b", "\ufeff", "\ufffd")
_NUMBER = r"[-+]?[\d.]{1,100}(?:[eE][-+]?\d{0,3})?"
_LAST_NUMBER = re.compile(rf"(?P<label>[^\d\n]{{0,12}}?)(?P<number>{_NUMBER})\Z")


def clean(text: str) -> str:
    for stray in _STRAY:
        text = text.replace(stray, "")
    return _ESCAPE.sub("", text).replace("\xa0", " ")


class LineBuffer:
    def __init__(self, cut: Callable[[str], int]) -> None:
        """`cut` says where to divide an overlong line, so that no record is halved."""
        self._cut = cut
        self._unfinished = ""
        self._recent = ""

    def feed(self, text: str) -> Iterator[str]:
        for start in range(0, len(text), LONGEST_LINE):
            self._unfinished += text[start : start + LONGEST_LINE].replace("\r", "\n")
            while (block := self._take()) is not None:
                self._recent = (self._recent + block[-_REMEMBERED:])[-_REMEMBERED:]
                yield block

    def close(self) -> str:
        """The last line, if it has no line break, less a final number that may have lost digits."""
        line, self._unfinished = clean(self._unfinished), ""
        last = _LAST_NUMBER.search(line, max(0, len(line) - 120))
        if last is None:
            return line
        earlier = re.findall(f"{re.escape(last['label'])}({_NUMBER})", self._recent + line[: last.start()])
        return line[: last.start("number")] if _looks_cut(last["number"], earlier[-1:]) else line

    def _take(self) -> str | None:
        window, beyond = self._unfinished[:LONGEST_LINE], self._unfinished[LONGEST_LINE:]
        if end := window.rfind("\n") + 1:
            self._unfinished = window[end:] + beyond
            return clean(window[:end])
        if len(window) < LONGEST_LINE:
            return None
        window = clean(window)
        end = self._cut(window)
        self._unfinished = window[end:] + beyond
        return window[:end]


def _looks_cut(number: str, earlier: list[str]) -> bool:
    """Whether it is unfinished, or has less after its point than the previous number under the same label."""
    decimals = len(number.partition(".")[2])
    return not number[-1].isdigit() or any(decimals < len(other.partition(".")[2]) for other in earlier)
