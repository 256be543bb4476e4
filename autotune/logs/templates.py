"""Divides a line's template into its records, and remembers the answer."""

from __future__ import annotations

import re
from bisect import bisect
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from autotune.logs.columns import as_pair, header_in
from autotune.logs.fields import CLOCK, MARK, Field, fields_in
from autotune.logs.formats import COMMON_RULES, EPOCH_TIME, FORMATS, NOTICES, Format, Rule, compiled
from autotune.logs.layout import Layout, layout_by_names, layout_by_rule
from autotune.logs.names import Phase, is_named

_LONGEST_CACHED = 2000
_SWITCH = re.compile(r"\b(\w{1,40})['\"]?[=:] ?(?:True|False)\b")
_PATTERNS: list[tuple[str, Format | None, Rule | None]] = [
    *((rule.pattern, known, rule) for known in FORMATS for rule in known.rules),
    *((start, known, None) for known in FORMATS for start in known.starts),
    *((rule.pattern, None, rule) for rule in (*COMMON_RULES, EPOCH_TIME)),
    (r"result: \{", None, None),
]

Placed = tuple[Layout, int, int]  # with the indices, among a line's parts, of its start and of its time's seconds or 0


def layouts_of(template: str, metric: str | None) -> tuple[Placed, ...]:
    """A line has one record as a rule, but a log that was pasted without its line breaks has them all."""
    return (_cached if len(template) < _LONGEST_CACHED else _layouts_of)(template, metric)


def _layouts_of(template: str, metric: str | None) -> tuple[Placed, ...]:
    if columns := header_in(template):
        return ((Layout(columns=columns), 0, 0),)
    template = as_pair(template)
    clocks = list(_counts_before(template, [clock.end() for clock in CLOCK.finditer(template)]))
    found = sorted(_find_layouts(template, metric), key=lambda each: each[0])
    placed = []
    for (_, layout), before in zip(found, _counts_before(template, [at for at, _ in found]), strict=True):
        clock = clocks[max(0, bisect(clocks, before + layout.first) - 1)] if clocks else 0
        placed.append((layout, 2 * before, max(0, 2 * clock - 1)))
    return tuple(placed)


_cached = lru_cache(maxsize=2048)(_layouts_of)


def _counts_before(template: str, positions: list[int]) -> Iterator[int]:
    count = start = 0
    for position in positions:
        count += template.count(MARK, start, position)
        start = position
        yield count


def _find_layouts(template: str, metric: str | None) -> Iterator[tuple[int, Layout]]:
    """Divides a line around what a rule reads, and where a known format's record starts."""
    start, end, current = 0, 0, None
    for notice in NOTICES if len(template) < _LONGEST_CACHED else ():
        if found := compiled(notice.pattern).search(template):
            yield found.start(), Layout(rule=notice)
    for match, known, rule in sorted(_matches(template), key=lambda each: each[0].start()):
        if match.start() < end:
            continue
        if rule:
            yield match.start(), layout_by_rule(match, known, rule)
        if not (rule and (rule.is_header or rule is EPOCH_TIME)):  # which may stand in the middle of a record
            yield from _layouts_between(template, start, match.start(), current, metric)
            end = match.end()
            start, current = (end, None) if rule else (match.start(), known)
    yield from _layouts_between(template, start, len(template), current, metric)


def _matches(template: str) -> Iterator[tuple[re.Match[str], Format | None, Rule | None]]:
    for pattern, known, rule in _PATTERNS:
        yield from ((match, known, rule) for match in compiled(pattern).finditer(template))


def _layouts_between(
    template: str, start: int, end: int, known: Format | None, metric: str | None
) -> Iterator[tuple[int, Layout]]:
    for text in _divided(template[start:end], metric):
        read = _cached_piece if len(text) < _LONGEST_CACHED else _read_piece
        yield from ((start, layout) for layout in read(text, known, metric))
        start += len(text)


def _divided(text: str, metric: str | None) -> list[str]:
    """A long text, before each repeat of the way that its records begin, so that the pieces are parsed once."""
    if len(text) < _LONGEST_CACHED:
        return [text]
    labels = (f"{label[-_LONGEST_CACHED:]}{MARK}" for label in dict.fromkeys(text.split(MARK)))
    if not any(each.role in ("loss", "score") or is_named(each.name, metric) for each in fields_in("".join(labels))):
        return []
    records = list(_records(text[:_LONGEST_CACHED]))
    return re.split(f"(?={re.escape(records[1][0].text)})", text) if len(records) > 2 else [text]


def _read_piece(text: str, known: Format | None, metric: str | None) -> tuple[Layout, ...]:
    if not known and len(set(_SWITCH.findall(text))) > 2:
        return ()  # the job's settings
    layouts = (layout_by_names(record, known, metric) for record in _records(text))
    return tuple(layout for layout in layouts if layout.slots) or ((Layout(format=known),) if known else ())


_cached_piece = lru_cache(maxsize=2048)(_read_piece)


def _records(text: str) -> Iterator[list[Field]]:
    """A record ends where, after a loss or a score, one of its names comes again.

    But in a short line, a name that comes again among scores alone is another's, as a mask's mAP after a box's.
    """
    record: list[Field] = []
    seen: set[tuple[str, Phase | None]] = set()
    in_a_row: Counter[tuple[str, Phase | None]] = Counter()
    has_measure = False
    for each in fields_in(text):
        if each.is_best:
            continue
        if each.role == "score" and len(text) < _LONGEST_CACHED:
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
