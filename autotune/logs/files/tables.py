"""CSV files, as trainers, trackers and spreadsheets write them."""

from __future__ import annotations

import csv
import itertools
import json
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from autotune.core.errors import BadInputError
from autotune.logs.files.scalars import Row, Scalars, find_name, plain, require_name

_STEP_NAMES = ("train/global_step", "trainer/global_step", "global_step", "step", "steps", "iteration", "iter", "epoch")
_MISSING = {"", "-", "na", "n/a", "#n/a", "null", "none"}
_HEAD = 50  # lines among which the header is looked for
_GROUPED = re.compile(r"\d{1,3}(?:[,. \xa0\u202f']\d{3})+")


def read_table(path: Path, columns: Mapping[str, str]) -> Scalars:
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        head = list(itertools.islice(file, _HEAD))
        try:
            delimiter = max(",;\t|", key=lambda mark: _width(head, mark))
            reader = csv.reader(itertools.chain(head, file), delimiter=delimiter, skipinitialspace=True)
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
        except csv.Error as error:
            raise BadInputError(f"{path}: is not a CSV file: {error}") from None
    return _Table(path, rows, decimal_comma=delimiter != ",").scalars(columns)


def read_json_table(path: Path, columns: Mapping[str, str]) -> Scalars | None:
    """An object of lists of one length, as Keras keeps its history. None if the file is anything else."""
    try:
        lists = {name: cells for name, cells in json.loads(path.read_bytes()).items() if isinstance(cells, list)}
        rows = [list(lists), *([str(cell) for cell in row] for row in zip(*lists.values(), strict=True))]
    except (ValueError, AttributeError, RecursionError):
        return None
    if not lists or "log_history" in lists:
        return None
    return replace(_Table(path, list(enumerate(rows)), decimal_comma=False).scalars(columns), format="json")


def _width(lines: list[str], delimiter: str) -> int:
    """How many names the delimiter finds on one line: commas in the data may be decimal points."""
    rows = csv.reader(lines, delimiter=delimiter)
    return max((sum(bool(re.match(r"\s*[^\W\d]", cell)) for cell in row) for row in rows if len(row) > 1), default=0)


def _likeness_to_a_header(cells: list[str]) -> tuple[bool, int]:
    return any(find_name(name, cells) for name in (*_STEP_NAMES, "loss")), sum(bool(plain(cell)) for cell in cells)


class _Table:
    def __init__(self, path: Path, rows: list[tuple[int, list[str]]], *, decimal_comma: bool) -> None:
        self._path, self._decimal_comma = path, decimal_comma
        # Titles may come above the header, and units below it.
        above = list(itertools.takewhile(lambda row: all(self._number(cell) is None for cell in row[1]), rows))
        if not above or len(above) == len(rows):
            raise BadInputError(f"{path}: needs a row of column names, such as `step,loss`, and then rows of numbers")
        self._header = max(reversed(above), key=lambda row: _likeness_to_a_header(row[1]))[1]
        self._rows = [row for row in rows[len(above) :] if row[1] != self._header and not row[1][0].startswith("#")]

    def scalars(self, columns: Mapping[str, str]) -> Scalars:
        if "step" in columns:
            step: str | None = require_name(self._path, "step", columns["step"], self._header)
        else:
            step = next(filter(None, (find_name(name, self._header) for name in _STEP_NAMES)), None)
        rows = list(self._read(step))
        by_epoch = step is None or plain(step) == "epoch"
        if by_epoch and rows and rows[0].step == 0:
            rows = [Row(row.step + 1, row.values) for row in rows]
        if len(rows) > 1 and all(a.step > b.step for a, b in itertools.pairwise(rows)):
            rows.reverse()
        return Scalars("csv", rows, unit="record" if step is None else "epoch" if by_epoch else "step")

    def _read(self, step_name: str | None) -> Iterator[Row]:
        numeric = self._numeric_columns()
        for count, (line, cells) in enumerate(self._rows, 1):
            if any(cells[len(self._header) :]):
                raise BadInputError(f"{self._path}, line {line}: has more cells than the header. Quote any with commas")
            named = dict(zip(self._header, cells, strict=False))
            step = self._step(named.pop(step_name, "")) if step_name else count
            if step is None:
                continue  # a row of units or totals
            values = {}
            for name, cell in named.items():
                if name in numeric and cell.lower() not in _MISSING:
                    if (value := self._number(cell)) is None:
                        raise BadInputError(f"{self._path}, line {line}: {cell!r} under {name!r} is not a number")
                    values[name] = value
            yield Row(step, values)

    def _numeric_columns(self) -> Sequence[str]:
        def is_numeric(index: int) -> bool:
            cells = [row[index] for _, row in self._rows if index < len(row) and row[index].lower() not in _MISSING]
            return 2 * sum(self._number(cell) is not None for cell in cells) > len(cells)

        return [name for index, name in enumerate(self._header) if name and is_numeric(index)]

    def _step(self, cell: str) -> int | None:
        is_grouped = _GROUPED.fullmatch(cell) and (self._decimal_comma or "." not in cell)
        step = self._number(re.sub(r"\D", "", cell) if is_grouped else cell)
        return round(step) if step is not None and math.isfinite(step) else None

    def _number(self, cell: str) -> float | None:
        text = unicodedata.normalize("NFKC", cell).removesuffix("%").replace("\u2212", "-")
        try:
            return float(text.replace(",", ".") if self._decimal_comma else text)
        except ValueError:
            return None
