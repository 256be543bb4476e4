"""The files that trainers write for programs to read: Hugging Face's state, TensorBoard's and the kit's events."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autotune.core.errors import BadInputError
from autotune.core.events import Event, Length, Unit
from autotune.logs import kit_record, read_kit_line
from autotune.logs.files.scalars import Row, Scalars

_FRAME = struct.Struct("<QI")  # a TFRecord's length and that length's checksum; the data's checksum follows the data
_DT_FLOAT, _DT_DOUBLE = 1, 2
_KIT_NUMBERS = {"step", "steps", "time", "loss", "metric", "overflows", "loss_scale", "lr"}
_LONGEST_LINE = 1 << 20


def read_trainer_state(path: Path) -> Scalars:
    try:
        state = json.loads(path.read_bytes())
        rows = [Row(int(entry["step"]), _numbers(entry)) for entry in state["log_history"]]
        return Scalars("huggingface", rows, int(state.get("max_steps") or 0), marks_evaluations=True)
    except (ValueError, OverflowError, RecursionError) as error:
        raise BadInputError(f"{path}: is not valid JSON: {error}") from None
    except (KeyError, TypeError, AttributeError):
        raise BadInputError(f"{path}: is not a trainer_state.json, with steps in a list `log_history`") from None


def _numbers(entry: dict[str, Any]) -> dict[str, float]:
    # `train_loss` is the whole run's mean, and is all there is if the run was shorter than `logging_steps`.
    return {key: float(value) for key, value in entry.items() if isinstance(value, int | float) and key != "train_loss"}


def event_files(folder: Path) -> list[Path]:
    """One run's files, oldest first: their names hold the time."""
    files = sorted(folder.glob("*tfevents*")) or sorted(folder.rglob("*tfevents*"))
    runs = sorted({str(file.parent) for file in files})
    if not files:
        raise BadInputError(f"{folder}: is a folder with no TensorBoard file. Name the log in it")
    if len(runs) > 1:
        raise BadInputError(f"{folder}: holds several TensorBoard runs. Name one: {', '.join(runs[:10])}")
    return files


def read_tensorboard(files: list[Path]) -> Scalars:
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event as Message

    scalars = Scalars("tensorboard")
    for path in files:
        try:
            for data in _records(path):
                message = Message.FromString(data)
                values = {
                    value.tag: number for value in message.summary.value if (number := _scalar(value)) is not None
                }
                last = scalars.rows[-1] if scalars.rows else None
                if last and last.step == message.step and last.values.keys().isdisjoint(values):
                    scalars.rows[-1] = Row(last.step, {**last.values, **values}, last.time)  # one tag to a message
                elif values:
                    scalars.rows.append(Row(message.step, values, message.wall_time))
        except (DecodeError, struct.error):
            raise BadInputError(f"{path}: is damaged, or is not a TensorBoard event file") from None
    if not scalars.rows:
        raise BadInputError(f"{files[0]}: holds no TensorBoard scalars")
    return scalars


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


def has_json_lines(path: Path) -> bool:
    """One object to a line, as mmcv writes under the name `.json`, and not one in all."""
    first = kit_record(next(_lines_of(path), ""))
    return bool(first) and "log_history" not in first and not all(isinstance(each, list) for each in first.values())


def listed_objects(path: Path) -> list[bytes]:
    """A JSON list of records as one to a line. Empty if the file is anything else."""
    if not next(_lines_of(path), "").lstrip().startswith("["):
        return []
    try:
        return [f"{json.dumps(record)}\n".encode() for record in json.loads(path.read_bytes())]
    except (ValueError, RecursionError):
        return []


def has_kit_lines(path: Path) -> bool:
    """Another trainer's JSON lines have numbers under names of their own."""
    numbers = (
        key for line in _lines_of(path) for key, value in kit_record(line).items() if not isinstance(value, dict)
    )
    return all(key in _KIT_NUMBERS for key in numbers)


class KitLog:
    format = "kit"
    unit: Unit = "step"
    prints_overflows = False
    notes: tuple[str, ...] = ()

    def __init__(self, path: Path, metric: str | None) -> None:
        self._path, self._metric = path, metric or "metric"

    def __iter__(self) -> Iterator[Event]:
        step = None
        for line in _lines_of(self._path):
            events = read_kit_line(line, self._metric, step=step or 0)
            for event in events if isinstance(events, list) else ():
                step = step if isinstance(event, Length) else event.step
                yield event
        if step is None:
            raise BadInputError(f'{self._path}: has no line such as {{"step": 10, "loss": 0.5}}')
