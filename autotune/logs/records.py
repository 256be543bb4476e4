"""Lines in, records out. A line has one record as a rule, but a log pasted without its line breaks has them all."""

from __future__ import annotations

import re
from bisect import bisect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from autotune.logs.fields import CLOCK, MARK, WORD_VALUE, Field, fields_in, number_in, split_at_numbers
from autotune.logs.formats import FORMATS, GENERIC, NOTICES, Format, compiled
from autotune.logs.layout import Layout, Values, layout_by_names, layout_by_rule
from autotune.logs.lines import LONGEST_RECORD, time_of
from autotune.logs.names import EVALUATED, Phase, is_named, phase_of, role_of

_WORTH_COMPILING = 30  # lines of one shape
_MOST_SHAPES = 2000
_LONGEST_ROW = 1000
_DATE_PARTS = 11  # the parts of a line that come before its time's seconds
_SWITCH = re.compile(r"\b(\w{1,40})['\"]?[=:] ?(?:True|False)\b")
_PATTERNS = [
    *((rule.pattern, format, rule) for format in FORMATS for rule in format.rules),
    *((start, format, None) for format in FORMATS for start in format.starts),
]
_BAR = re.compile(r":?\s+\0%.*")  # Ultralytics ends its headers and rows with a progress bar.
_BORDER = r"\s*[|│┃\t,;]\s*"
_CELL = re.compile(rf"(?:\0|{WORD_VALUE})(?:[/:]\0)*\S{{0,3}}|-+|No log|N/A|None")
_ALL_CLASSES = ("all", "mean", "average", "total", "overall")
_ONE_PAIR = re.compile(rf"\s*[|│]\s*([^|│\0]+?)\s*[|│]\s*(\0|{WORD_VALUE})\s*[|│]\s*")
_LONE_BRACKET = re.compile(r"^\(|(?<!\(.)\)$")  # around a group of columns, as in `Box(P  R  mAP50)`

_Placed = tuple[Layout, int, int]  # with the indices, among a line's parts, of its start and of its time's seconds or 0


@dataclass(slots=True)
class Record:
    layout: Layout
    values: Values
    time: float | None
    line: str

    @property
    def place(self) -> tuple[float, float]:
        """Its epoch and step as printed, with -1 for one that it lacks."""
        return number_in(self.values.get("epoch", "-1")), number_in(self.values.get("step", "-1"))


class RecordFinder:
    """For speed, a line whose shape (its text less every digit) keeps coming is read by an expression of its own."""

    def __init__(self, metric: str | None) -> None:
        self._metric = metric
        self._columns: tuple[str, ...] = ()  # of the latest table
        self._seen: Counter[bytes] = Counter()
        self._compiled: dict[bytes, tuple[re.Pattern[str], Layout] | None] = {}  # None if such a line has no record
        self._latest: tuple[re.Pattern[str], Layout] | None = None  # It is tried first, which spares finding the shape.

    def read(self, line: str) -> list[Record]:
        known = self._latest
        if not (known and (match := known[0].fullmatch(line))):
            shape = line.encode(errors="replace").translate(None, b"0123456789")
            if not ((known := self._compiled.get(shape)) and (match := known[0].fullmatch(line))):
                return list(self._parse(line, shape)) if known or shape not in self._compiled else []
            self._latest = known
        layout, values = known[1], match.groupdict()
        time = time_of(values.pop("minute"), values.pop("second")) if "second" in values else None
        return [Record(layout, layout.complete(values), time, line)]

    def boundaries(self, line: str) -> list[int]:
        """Where each record of a line starts, which is just after the number before it."""
        parts = split_at_numbers(line)
        offsets = [0, *accumulate(map(len, parts))]
        placed = _layouts_in.__wrapped__(MARK.join(parts[::2]), self._metric, ())
        return [offsets[start + 2 * layout.first] for layout, start, _ in placed]

    def _parse(self, line: str, shape: bytes) -> Iterator[Record]:
        parts = split_at_numbers(line)
        template = MARK.join(parts[::2])
        if columns := _header_in(template[:_LONGEST_ROW]):
            if columns != self._columns:
                self._columns, self._seen, self._compiled, self._latest = columns, Counter(), {}, None
            # The first row may be printed straight after the header's progress bar.
            yield from self.read(line.partition("it/s]")[2] or line.partition("s/it]")[2])
            return
        find = _layouts_in if len(template) < LONGEST_RECORD else _layouts_in.__wrapped__
        placed = find(template, self._metric, self._columns)
        for layout, start, clock in placed:
            time = time_of("".join(parts[max(0, clock - _DATE_PARTS) : clock - 1]), parts[clock]) if clock else None
            yield Record(layout, layout.complete({key: parts[start + at] for key, at in layout.places}), time, line)
        if len(shape) < LONGEST_RECORD and len(placed) < 2:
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


@lru_cache(maxsize=2048)
def _header_in(template: str) -> tuple[str, ...]:
    """The names of the columns, if this is the header of a table with a loss or a score."""
    text = _BAR.sub("", template).strip(" \t|│┃")
    is_sentence = not re.search(rf"{_BORDER}|  ", text) and not re.match(r"(?i)epoch|step|iter", text)
    if is_sentence or MARK in text or re.search(r"[=:] ", text):
        return ()
    names = re.split(_BORDER if re.search(_BORDER, text) else r"\s{2,}" if "  " in text else " ", text)
    roles = [role_of(word) for name in names for word in name.split()]
    measures = roles.count("loss") + roles.count("score")
    is_header = measures and measures + roles.count("step") + roles.count("epoch") > 1
    return tuple(name.strip(":") for name in names) if is_header else ()


def _as_pairs(template: str, header: tuple[str, ...]) -> str:
    """A table's row as `name: value | name: value`, which is read like any other line. Other lines stay as they are."""
    bar = _BAR.search(template)
    text = template[: bar.start() if bar else None].replace("No log", "-").strip(" \t|│┃")
    cells = re.split(_BORDER if re.search(_BORDER, text) else r"\s+", text)
    # Names may be set apart by one space among others by more, and a row may leave an evaluation's cells blank.
    readings = header, " ".join(header).split(), [name for name in header if phase_of(name) not in EVALUATED]
    names = next((names for names in readings if len(names) == len(cells)), None)
    numbers = cells[1:] if cells[0].lower() in _ALL_CLASSES else cells
    if names and all(_CELL.fullmatch(cell) for cell in numbers if cell):
        pairs = [f"{_LONE_BRACKET.sub('', name)}: {cell}" for name, cell in zip(names, cells, strict=True)]
        return " | ".join(pairs) + (f" | batch: {bar[0].lstrip(': ')}" if bar else "")
    pair = _ONE_PAIR.fullmatch(template)  # `| name | value |` needs no header.
    return f"{pair[1]}: {pair[2]}" if pair else template


@lru_cache(maxsize=2048)
def _layouts_in(template: str, metric: str | None, header: tuple[str, ...]) -> tuple[_Placed, ...]:
    template = _as_pairs(template, header) if len(template) < _LONGEST_ROW else template
    marks = [mark.start() for mark in re.finditer(MARK, template)]
    clocks = [bisect(marks, clock.end() - 1) for clock in CLOCK.finditer(template)]
    placed = []
    for at, layout in sorted(_find_layouts(template, metric), key=lambda each: each[0]):
        before = bisect(marks, at - 1)
        clock = clocks[max(0, bisect(clocks, before + layout.first) - 1)] if clocks else 0
        placed.append((layout, 2 * before, max(0, 2 * clock - 1)))
    return tuple(placed)


def _find_layouts(template: str, metric: str | None) -> Iterator[tuple[int, Layout]]:
    """Divides a line around what a rule reads, and where a known format's record starts."""
    for notice in NOTICES if len(template) < LONGEST_RECORD else ():
        if found := compiled(notice.pattern).search(template):
            yield found.start(), Layout(rule=notice)
    matches = [(match, format, rule) for text, format, rule in _PATTERNS for match in compiled(text).finditer(template)]
    start, end, current = 0, 0, GENERIC
    for match, format, rule in sorted(matches, key=lambda each: each[0].start()):
        if match.start() < end:
            continue
        if rule:
            yield match.start(), layout_by_rule(match, format, rule)
        if not (rule and (rule.is_header or rule.is_inline)):
            yield from _layouts_from(start, template[start : match.start()], current, metric)
            end = match.end()
            start, current = (end, GENERIC) if rule else (match.start(), format)
    yield from _layouts_from(start, template[start:], current, metric)


def _layouts_from(start: int, text: str, format: Format, metric: str | None) -> Iterator[tuple[int, Layout]]:
    """A long text is divided before each repeat of the way that its records begin, so that they are parsed once."""
    pieces = [text]
    if len(text) >= LONGEST_RECORD:
        labels = "".join(f"{label[-LONGEST_RECORD:]}{MARK}" for label in dict.fromkeys(text.split(MARK)))
        if not any(each.role in ("loss", "score") or is_named(each.name, metric) for each in fields_in(labels)):
            return
        if len(records := list(_fields_by_record(text[:LONGEST_RECORD]))) > 2:
            pieces = re.split(f"(?={re.escape(records[1][0].text)})", text)
    for piece in pieces:
        read = _read_piece if len(piece) < LONGEST_RECORD else _read_piece.__wrapped__
        yield from ((start, layout) for layout in read(piece, format, metric))
        start += len(piece)


@lru_cache(maxsize=2048)
def _read_piece(text: str, format: Format, metric: str | None) -> tuple[Layout, ...]:
    if len(set(_SWITCH.findall(text))) > 2:
        return ()  # The line lists the job's settings.
    layouts = (layout_by_names(record, format, metric) for record in _fields_by_record(text))
    return tuple(layout for layout in layouts if layout.slots) or ((Layout(format=format),) if format.is_known else ())


def _fields_by_record(text: str) -> Iterator[list[Field]]:
    """A record ends where, after a loss or a score, one of its names comes again.

    But in a short line, a name that comes again among scores alone is another score, as a mask's mAP after a box's.
    """
    record: list[Field] = []
    seen: set[tuple[str, Phase | None]] = set()
    in_a_row: Counter[tuple[str, Phase | None]] = Counter()
    has_measure = False
    for each in fields_in(text):
        if each.is_best:
            continue
        if each.role == "score" and len(text) < LONGEST_RECORD:
            in_a_row[key := (each.name, each.phase)] += 1
            each = each._replace(name=f"{each.name} ({in_a_row[key]})") if in_a_row[key] > 1 else each
        elif each.role in ("step", "epoch", "loss") or each.total:
            in_a_row.clear()
        if each.role in ("step", "epoch", "loss", "score") or (each.total and not each.name):
            if has_measure and (each.name, each.phase) in seen:
                yield record
                record, seen, has_measure = [], set(), False
            seen.add((each.name, each.phase))
        has_measure |= each.role in ("loss", "score")
        record.append(each)
    if record:
        yield record
