"""Tables in a log. A row is given its header's names, and is then read like any other line."""

from __future__ import annotations

import re
from functools import lru_cache

from autotune.logs.fields import MARK, WORD_VALUE
from autotune.logs.names import EVALUATED, phase_of, role_of

_BAR = re.compile(r":?\s+\0%.*")  # Ultralytics ends its headers and rows with one
_BORDER = r"\s*[|│┃\t,;]\s*"
_CELL = re.compile(rf"(?:\0|{WORD_VALUE})(?:[/:]\0)*\S{{0,3}}|-+|No log|N/A|None")
_ALL_CLASSES = ("all", "mean", "average", "total", "overall")
_ONE_PAIR = re.compile(rf"\s*[|│]\s*([^|│\0]+?)\s*[|│]\s*(\0|{WORD_VALUE})\s*[|│]\s*")
_LONE_BRACKET = re.compile(r"^\(|(?<!\(.)\)$")  # of a group of columns, as in `Box(P  R  mAP50)`
_LONGEST_ROW = 1000


def header_in(template: str) -> tuple[str, ...]:
    """The names of the columns, if this is the header of a table with a loss or a score."""
    text = _BAR.sub("", template[:_LONGEST_ROW]).strip(" \t|│┃")
    is_sentence = not re.search(rf"{_BORDER}|  ", text) and not re.match(r"(?i)epoch|step|iter", text)
    if is_sentence or MARK in text or re.search(r"[=:] ", text):
        return ()
    names = re.split(_BORDER if re.search(_BORDER, text) else r"\s{2,}" if "  " in text else " ", text)
    roles = [role_of(word) for name in names for word in name.split()]
    measures = roles.count("loss") + roles.count("score")
    is_header = measures and measures + roles.count("step") + roles.count("epoch") > 1
    return tuple(name.strip(":") for name in names) if is_header else ()


@lru_cache(maxsize=1024)
def _with_names(header: tuple[str, ...], template: str) -> str:
    bar = _BAR.search(template)
    text = template[: bar.start() if bar else None].replace("No log", "-").strip(" \t|│┃")
    cells = re.split(_BORDER if re.search(_BORDER, text) else r"\s+", text)
    # Names may be set apart by one space among others by more, and a row may leave an evaluation's cells blank.
    readings = header, " ".join(header).split(), [name for name in header if phase_of(name) not in EVALUATED]
    names = next((names for names in readings if len(names) == len(cells)), None)
    numbers = cells[1:] if cells[0].lower() in _ALL_CLASSES else cells
    if not names or not all(_CELL.fullmatch(cell) for cell in numbers if cell):
        return template
    pairs = [f"{_LONE_BRACKET.sub('', name)}: {cell}" for name, cell in zip(names, cells, strict=True)]
    return " | ".join(pairs) + (f" | batch: {bar[0].lstrip(': ')}" if bar else "")


def with_names(header: tuple[str, ...], template: str) -> str:
    """A row as `name: value | name: value`, and any other line as it is."""
    return _with_names(header, template) if len(template) < _LONGEST_ROW else template


def as_pair(template: str) -> str:
    """A row of a table of two columns, `| name | value |`, as `name: value`."""
    pair = _ONE_PAIR.fullmatch(template) if len(template) < _LONGEST_ROW else None
    return f"{pair[1]}: {pair[2]}" if pair else template
