"""Lines in, records out. A line that comes again and again is read by an expression compiled for it alone."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from autotune.logs.columns import with_names
from autotune.logs.fields import MARK, split_at_numbers
from autotune.logs.layout import Layout, Values
from autotune.logs.prefix import time_of
from autotune.logs.templates import Placed, layouts_of

_WORTH_COMPILING = 30  # lines of one shape
_MOST_SHAPES = 2000
_LONGEST_SHAPE = 2000
_DATE_PARTS = 11  # of a line, before its time's seconds
_BEFORE_A_TIME = re.compile(r" (?=\[?\d{4}[-/]\d\d[-/]\d\d[ T]\d\d:)")


class Record(NamedTuple):
    layout: Layout
    values: Values
    time: float | None
    line: str


class RecordFinder:
    """A line's shape is its text less every digit, which a whole block gives up in one call."""

    def __init__(self, metric: str | None) -> None:
        self._metric = metric
        self._columns: tuple[str, ...] = ()
        self._seen: Counter[bytes] = Counter()
        self._compiled: dict[bytes, tuple[re.Pattern[str], Layout] | None] = {}  # None if such a line has no record

    def in_block(self, block: str) -> Iterator[Record]:
        shapes = block.encode(errors="replace").translate(None, b"0123456789").split(b"\n")
        for line, shape in zip(block.split("\n"), shapes, strict=True):
            known = self._compiled.get(shape, ())
            if known and (match := known[0].fullmatch(line)):
                values = match.groupdict()
                time = time_of(values.pop("minute"), values.pop("second")) if "second" in values else None
                yield Record(known[1], known[1].complete(values) if known[1].is_partial else values, time, line)
            elif len(line) > _LONGEST_SHAPE and _BEFORE_A_TIME.search(line):  # pasted without its line breaks
                yield from self.in_block(_BEFORE_A_TIME.sub("\n", line))
            elif known is not None:
                yield from self._parse(line, shape)

    def starts_in(self, line: str) -> list[int]:
        """Where each record of a line starts, which is just after the number before it."""
        parts = split_at_numbers(line)
        offsets = [0, *accumulate(map(len, parts))]
        placed = layouts_of(MARK.join(parts[::2]), self._metric)
        return [offsets[start + 2 * layout.first] for layout, start, _ in placed]

    def _parse(self, line: str, shape: bytes) -> Iterator[Record]:
        parts = split_at_numbers(line)
        template = MARK.join(parts[::2])
        placed = layouts_of(with_names(self._columns, template) if self._columns else template, self._metric)
        for layout, start, clock in placed:
            if layout.columns and layout.columns != self._columns:
                self._columns, self._compiled = layout.columns, {}
                self._seen.clear()
            time = time_of("".join(parts[max(0, clock - _DATE_PARTS) : clock - 1]), parts[clock]) if clock else None
            yield Record(layout, layout.read(parts, start), time, line)
            if layout.columns and (row := line.partition("it/s]")[2] or line.partition("s/it]")[2]):
                yield from self.in_block(row)  # printed straight after the header's progress bar
        if len(shape) < _LONGEST_SHAPE and len(placed) < 2 and not (placed and placed[0][0].columns):
            self._count(shape, parts, placed)

    def _count(self, shape: bytes, parts: list[str], placed: tuple[Placed, ...]) -> None:
        if len(self._seen) == _MOST_SHAPES:
            self._seen, self._compiled = Counter(), {}
        self._seen[shape] += 1
        if self._seen[shape] == _WORTH_COMPILING:
            self._compiled[shape] = (_expression(parts, *placed[0]), placed[0][0]) if placed else None


def _expression(parts: list[str], layout: Layout, start: int, clock: int) -> re.Pattern[str]:
    """Matches this line with any other digits, but for those in a score's name, and has a group for each slot."""
    pieces = [
        re.escape(part) if layout.scores and index % 2 == 0 else re.sub(r"[0-9]+", "[0-9]+", re.escape(part))
        for index, part in enumerate(parts)
    ]
    for key, place in layout.places:
        pieces[start + place] = f"(?P<{key}>{pieces[start + place]})"
    if clock:
        first = max(0, clock - _DATE_PARTS)
        pieces[first], pieces[clock] = f"(?P<minute>{pieces[first]}", f"(?P<second>{pieces[clock]})"
        pieces[clock - 2] += ")"
    return re.compile("".join(pieces))
