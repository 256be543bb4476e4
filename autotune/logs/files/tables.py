"""Named series of numbers, from files that are written for programs: CSV, JSON, TensorBoard's events and the kit's."""

from __future__ import annotations

import csv
import itertools
import json
import math
import re
import struct
import unicodedata
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from autotune.core.errors import BadInputError
from autotune.core.events import Event, Length, Loss, LossScale, Metric, Origin, Restart, Reward, Standing, Unit
from autotune.logs import kit_record, names, read_kit_line
from autotune.logs.files.text import Log, read_file
from autotune.logs.names import phase_of, role_of

_STEP_NAMES = ("train/global_step", "trainer/global_step", "global_step", "step", "steps", "iteration", "iter", "epoch")
_MISSING = {"", "-", "na", "n/a", "#n/a", "null", "none"}
_HEAD = 50  # lines among which the header is looked for
_GROUPED = re.compile(r"\d{1,3}(?:[,. \xa0\u202f']\d{3})+")
_FRAME = struct.Struct("<QI")  # a TFRecord's length and that length's checksum; the data's checksum follows the data
_DT_FLOAT, _DT_DOUBLE = 1, 2
_KIT_NUMBERS = {"step", "steps", "time", "loss", "metric", "overflows", "loss_scale", "lr"}
_LONGEST_LINE = 1 << 20
_NAME_THEM = "To choose, name them in the target file: `reference.columns: {loss: NAME, metric: NAME}`"


class Row(NamedTuple):
    step: int
    values: dict[str, float]
    time: float | None = None


@dataclass(frozen=True)
class Scalars:
    format: str
    rows: list[Row]
    steps: int | None = None
    unit: Unit = "step"


def _plain(name: str) -> str:
    """A name without its case, its punctuation, or the run's name that W&B puts before it."""
    return re.sub(r"[\W_]", "", name.rpartition(" - ")[2].lower())


def _find_name(wanted: str, names: Sequence[str]) -> str | None:
    alike = [name for name in names if _plain(name) == _plain(wanted)]
    return wanted if wanted in names else alike[0] if len(alike) == 1 else None


def _require_name(path: Path, key: str, wanted: str, names: Sequence[str]) -> str:
    name = _find_name(wanted, names)
    if name is None:
        raise BadInputError(f"{path}: has no {wanted!r} for reference.columns.{key}. It has {_listed(names)}")
    return name


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:40])) or "no numbers"


def scalar_log(path: Path, scalars: Scalars, metric: str | None, columns: Mapping[str, str]) -> Log:
    """Chooses the loss and the metrics by their names, unless `columns` names them."""
    found = list(dict.fromkeys(name for row in scalars.rows for name in row.values))
    chosen = {key: _require_name(path, key, columns[key], found) for key in ("loss", "metric") if key in columns}
    # W&B exports each series with its range, and with the run's name before it.
    own = {name: name.rpartition(" - ")[2] for name in found if not name.endswith(("__MIN", "__MAX"))}
    own = {name: short for name, short in own.items() if not names.is_best_so_far(f"{short} ")}
    training = {name: role_of(short) for name, short in own.items() if phase_of(short) in (None, "train")}
    scored = chosen.get("metric") or (metric and _find_name(metric, found))
    losses = [name for name, role in training.items() if role == "loss" and (name != scored or "loss" in name)]
    likeliest = [losses[index] for index in names.choose_loss([own[name] for name in losses])[0]]
    parts = [chosen["loss"]] if "loss" in chosen else likeliest
    metrics = {name: name for name in _results_among(own, scalars.format) if name not in parts}
    if scored:
        metrics.pop(metric or "", None)
        metrics[scored] = metric or scored
    if not parts and not metrics:
        raise BadInputError(f"{path}: cannot tell which is the loss or the metric among {_listed(found)}. {_NAME_THEM}")

    def events() -> Generator[Event, None, None]:
        by_role: dict[str, str] = {role: name for name, role in reversed(training.items())}
        shows_progress, synonyms = not any(map(names.is_adversarial, parts)), names.names_of(metric)
        latest: dict[str, int] = {}
        if scalars.steps:
            yield Length(scalars.steps)
        for step, values, time in scalars.rows:
            followed = values.keys() & {*parts, *metrics}
            if any(step < latest.get(name, step) for name in followed):
                latest.clear()
                yield Restart(step)
            latest |= dict.fromkeys(followed, step)
            reward, scale, norm, lr = (values.get(by_role.get(role, "")) for role in ("reward", "scale", "norm", "lr"))
            if reward is not None:
                yield Reward(step, reward)
            if parts and all(name in values for name in parts):
                yield Loss(step, sum(values[name] for name in parts), time, norm, lr, shows_progress)
            if scale is not None:
                yield LossScale(step, scale)
            for name in filter(metrics.__contains__, values):
                raw = names.raw_name(metrics[name])
                measure = synonyms[0] if raw in synonyms else raw
                origin = Origin(measure, (name, 0), step + 1, name, len(name), Standing.NAMED, raw != metrics[name])
                yield Metric(step, metrics[name], values[name], time, origin)

    is_a_guess = len(losses) > 1 and "loss" not in chosen
    notes = (f"Took `{' + '.join(parts)}` as the loss. {_NAME_THEM}",) if is_a_guess else ()
    return Log(events(), scalars.format, scalars.unit, notes)


def _results_among(own: Mapping[str, str], format: str) -> Iterator[str]:
    """The names that hold an evaluation's results. Of `acc` and `val_acc`, only the second does."""
    evaluated = [short for short in own.values() if phase_of(short) in names.EVALUATED]
    for name, short in own.items():
        role = role_of(short)
        is_score = role == "score" or (role == "unknown" and "metric" in short.lower())
        # Hugging Face marks every evaluation's result by its name, so its other scores are a training batch's.
        is_unmarked = not phase_of(short) and format != "huggingface"
        is_lone_score = is_unmarked and is_score and not any(names.is_named(other, short) for other in evaluated)
        if is_lone_score or (short in evaluated and role in ("loss", "score", "reward", "unknown")):
            yield name


def read_csv(path: Path, columns: Mapping[str, str]) -> Scalars:
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        head = list(itertools.islice(file, _HEAD))
        try:
            delimiter = max(",;\t|", key=lambda mark: _width(head, mark))
            reader = csv.reader(itertools.chain(head, file), delimiter=delimiter, skipinitialspace=True)
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
        except csv.Error as error:
            raise BadInputError(f"{path}: is not a CSV file: {error}") from None
    return _read_table(path, rows, columns, decimal_comma=delimiter != ",")


def _width(lines: list[str], delimiter: str) -> int:
    """How many names the delimiter finds on one line: commas in the data may be decimal points."""
    rows = csv.reader(lines, delimiter=delimiter)
    return max((sum(bool(re.match(r"\s*[^\W\d]", cell)) for cell in row) for row in rows if len(row) > 1), default=0)


def _read_table(
    path: Path, lines: list[tuple[int, list[str]]], columns: Mapping[str, str], *, decimal_comma: bool = False
) -> Scalars:
    """Reads the cells of numbered lines, as trainers, trackers and spreadsheets write them."""

    number = partial(_number, decimal_comma=decimal_comma)

    def is_numeric(index: int) -> bool:
        cells = [row[index] for _, row in lines if index < len(row) and row[index].lower() not in _MISSING]
        return 2 * sum(number(cell) is not None for cell in cells) > len(cells)

    # Titles may come above the header, and units below it.
    above = [cells for _, cells in itertools.takewhile(lambda row: set(map(number, row[1])) <= {None}, lines)]
    if not above or len(above) == len(lines):
        raise BadInputError(f"{path}: needs a row of column names, such as `step,loss`, and then rows of numbers")
    header = max(reversed(above), key=_likeness_to_a_header)
    lines = [(line, cells) for line, cells in lines[len(above) :] if cells != header and not cells[0].startswith("#")]
    counter = next(filter(None, (_find_name(name, header) for name in _STEP_NAMES)), None)
    counter = _require_name(path, "step", columns["step"], header) if "step" in columns else counter
    numeric, rows = {name for index, name in enumerate(header) if name and is_numeric(index)}, []
    for count, (line, cells) in enumerate(lines, 1):
        if any(cells[len(header) :]):
            raise BadInputError(f"{path}, line {line}: has more cells than the header. Quote any with commas")
        named = dict(zip(header, cells, strict=False))
        text = named.pop(counter, "") if counter else str(count)
        is_grouped = _GROUPED.fullmatch(text) and (decimal_comma or "." not in text)
        step = number(re.sub(r"\D", "", text) if is_grouped else text)
        if step is None or not math.isfinite(step):
            continue  # It is a row of units or totals.
        rows.append(Row(round(step), {}))
        for name, cell in named.items():
            if name in numeric and cell.lower() not in _MISSING:
                if (value := number(cell)) is None:
                    raise BadInputError(f"{path}, line {line}: {cell!r} under {name!r} is not a number")
                rows[-1].values[name] = value
    by_epoch = counter is None or _plain(counter) == "epoch"
    if by_epoch and rows and rows[0].step == 0:
        rows = [Row(row.step + 1, row.values) for row in rows]
    if all(a.step > b.step for a, b in itertools.pairwise(rows)):
        rows.reverse()
    return Scalars("csv", rows, unit="record" if counter is None else "epoch" if by_epoch else "step")


def _number(cell: str, *, decimal_comma: bool) -> float | None:
    text = unicodedata.normalize("NFKC", cell).removesuffix("%").replace("\u2212", "-")
    try:
        return float(text.replace(",", ".") if decimal_comma else text)
    except ValueError:
        return None


def _likeness_to_a_header(cells: list[str]) -> tuple[bool, int]:
    return any(_find_name(name, cells) for name in (*_STEP_NAMES, "loss")), sum(bool(_plain(cell)) for cell in cells)


def read_json(path: Path, columns: Mapping[str, str]) -> Scalars | Iterable[bytes]:
    """Reads Hugging Face's state, or an object of lists as Keras keeps. Records are given as the lines of a log."""
    line = next(_lines_of(path), "")
    first, is_jsonl = kit_record(line), path.suffix.lower() == ".jsonl"
    is_record = "log_history" not in first and not all(isinstance(each, list) for each in first.values())
    if is_record or (is_jsonl and not line.lstrip().startswith("[")):  # mmcv also writes lines under the name `.json`.
        return read_file(path)
    try:
        data = json.loads(path.read_bytes())
        if data and isinstance(data, list):
            return [f"{json.dumps(record)}\n".encode() for record in data]
        lists = {name: cells for name, cells in data.items() if isinstance(cells, list)}
        if "log_history" in lists or len({len(cells) for cells in lists.values()}) != 1:
            rows = [Row(int(entry["step"]), _numbers(entry)) for entry in data["log_history"]]
            return Scalars("huggingface", rows, int(data.get("max_steps") or 0))
    except (ValueError, OverflowError, RecursionError) as error:
        if is_jsonl:
            return read_file(path)
        raise BadInputError(f"{path}: is not valid JSON: {error}") from None
    except (KeyError, TypeError, AttributeError):
        raise BadInputError(f"{path}: is not a trainer_state.json, with steps in a list `log_history`") from None
    lines = [list(lists), *([str(cell) for cell in row] for row in zip(*lists.values(), strict=True))]
    return replace(_read_table(path, list(enumerate(lines)), columns), format="json")


def _numbers(entry: dict[str, Any]) -> dict[str, float]:
    # `train_loss` is the whole run's mean, and is all there is if the run was shorter than `logging_steps`.
    return {key: float(value) for key, value in entry.items() if isinstance(value, int | float) and key != "train_loss"}


def read_tensorboard(path: Path) -> Scalars:
    """Reads an event file, or a folder of one run's, whose names sort them by time."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event as Message

    files = sorted(path.glob("*tfevents*")) or sorted(path.rglob("*tfevents*")) if path.is_dir() else [path]
    if not (runs := sorted({str(file.parent) for file in files})):
        raise BadInputError(f"{path}: is a folder with no TensorBoard file. Name the log in it")
    if len(runs) > 1:
        raise BadInputError(f"{path}: holds several TensorBoard runs. Name one: {', '.join(runs[:10])}")
    rows: list[Row] = []
    for file in files:
        try:
            for message in map(Message.FromString, _records(file)):
                values = {each.tag: number for each in message.summary.value if (number := _scalar(each)) is not None}
                if rows and rows[-1].step == message.step and rows[-1].values.keys().isdisjoint(values):
                    rows[-1].values.update(values)  # Most writers put one tag in each message.
                elif values:
                    rows.append(Row(message.step, values, message.wall_time))
        except (DecodeError, struct.error):
            raise BadInputError(f"{file}: is damaged, or is not a TensorBoard event file") from None
    if not rows:
        raise BadInputError(f"{files[0]}: holds no TensorBoard scalars")
    return Scalars("tensorboard", rows)


def _records(path: Path) -> Iterator[bytes]:
    """The file's whole records. A running or killed writer leaves part of one at the end."""
    size = path.stat().st_size
    with path.open("rb") as file:
        while len(frame := file.read(_FRAME.size)) == _FRAME.size:
            length = _FRAME.unpack(frame)[0]
            if file.tell() + length > size:
                return
            yield file.read(length + 4)[:length]


def _scalar(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return float(value.simple_value)
    tensor = value.tensor
    if tensor.dtype not in (_DT_FLOAT, _DT_DOUBLE) or tensor.tensor_shape.dim:
        return None
    layout = "<f" if tensor.dtype == _DT_FLOAT else "<d"
    return float((tensor.float_val or tensor.double_val or struct.unpack(layout, tensor.tensor_content))[0])


def _lines_of(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        yield from iter(lambda: file.readline(_LONGEST_LINE), "")


def has_kit_lines(path: Path) -> bool:
    """Another trainer's JSON lines have numbers under names of their own, or are one list."""
    items = (item for line in _lines_of(path) for item in kit_record(line).items())
    is_list = next(_lines_of(path), "").lstrip().startswith("[")
    return not is_list and all(key in _KIT_NUMBERS or isinstance(value, dict) for key, value in items)


def read_kit_events(path: Path, metric: str) -> Generator[Event, None, None]:
    step = None
    for line in _lines_of(path):
        events = read_kit_line(line, metric, step=step or 0)
        for event in events if isinstance(events, list) else ():
            step = step if isinstance(event, Length) else event.step
            yield event
    if step is None:
        raise BadInputError(f'{path}: has no line such as {{"step": 10, "loss": 0.5}}')
