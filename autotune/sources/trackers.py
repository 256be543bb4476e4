"""The files that trainers write for programs to read: Hugging Face's state, TensorBoard's and the kit's events."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autotune.logs import read_kit_line
from autotune.sources.scalars import Row, Scalars
from autotune.values.errors import BadInputError
from autotune.values.events import Event, Length

_FRAME = struct.Struct("<QI")  # a TFRecord's length and that length's checksum; the data's checksum follows the data
_DT_FLOAT, _DT_DOUBLE = 1, 2


def read_trainer_state(path: Path) -> Scalars:
    try:
        state = json.loads(path.read_bytes())
        rows = [Row(int(entry["step"]), _numbers(entry)) for entry in state["log_history"]]
        return Scalars("huggingface", rows, int(state.get("max_steps") or 0))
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
                if values:
                    scalars.rows.append(Row(message.step, values, message.wall_time))
        except (DecodeError, struct.error):
            raise BadInputError(f"{path}: is damaged, or is not a TensorBoard event file") from None
    if not scalars.rows:
        raise BadInputError(f"{files[0]}: holds no TensorBoard scalars")
    return scalars


def _records(path: Path) -> Iterator[bytes]:
    """Up to the last whole one: a running or killed writer leaves part of a record."""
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


class KitSource:
    format = "kit"
    has_steps = True
    prints_overflows = False
    notes: tuple[str, ...] = ()

    def __init__(self, path: Path, metric: str | None) -> None:
        self._path, self._metric = path, metric or "metric"

    def __iter__(self) -> Iterator[Event]:
        step = None
        with self._path.open(encoding="utf-8-sig", errors="replace") as file:
            while line := file.readline(1 << 20):
                events = read_kit_line(line, self._metric, step=step or 0)
                for event in events if isinstance(events, list) else ():
                    step = step if isinstance(event, Length) else event.step
                    yield event
        if step is None:
            raise BadInputError(f'{self._path}: has no line such as {{"step": 10, "loss": 0.5}}')
