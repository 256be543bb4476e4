"""Checks a recording before any trainer sees it. Nothing in the file is ever executed."""

from __future__ import annotations

import hashlib
import json
import math
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np
from autotune_kit._step.schema import FORMAT, HEADER, Side, StoredTensor, Weight
from pydantic import TypeAdapter, ValidationError

from autotune.core.comparison import MOST_MEBIBYTES
from autotune.core.errors import BadInputError

MEBIBYTE = 1 << 20
MOST_HEADER_BYTES = 64 * MEBIBYTE

_AGAIN = "Make one with `autotune record FILE -- CMD` on the reference."
_PICKLE = f"holds a pickle, which is never loaded, so it is not a recording. {_AGAIN}"
_NOT_OURS = f"is not a recording. {_AGAIN}"
_DAMAGED = "is cut short or damaged. Copy it again, or record it again."


class _RefusedError(Exception):
    pass


def read_recording(path: Path) -> Side:
    try:
        if path.exists() and not path.is_file():
            raise _RefusedError(_NOT_OURS)
        with path.open("rb") as file:
            return _read(file)
    except _RefusedError as refusal:
        raise BadInputError(f"{path} {refusal}") from None
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror or error}. {_AGAIN}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError):
        raise BadInputError(f"{path} {_DAMAGED}") from None


def digest_of(path: Path) -> str:
    return hashlib.sha256(read_recording(path).to_json().encode()).hexdigest()[:16]


def _read(file: IO[bytes]) -> Side:
    start = file.read(2)
    if start != b"PK":
        raise _RefusedError(_PICKLE if start[:1] == b"\x80" else _NOT_OURS if start[1:] else _DAMAGED)
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        if any(member.filename.endswith(".pkl") for member in members):
            raise _RefusedError(_PICKLE)
        if sum(member.file_size for member in members) > MOST_MEBIBYTES * MEBIBYTE:
            raise _RefusedError(f"holds more than {MOST_MEBIBYTES} MiB, which no recording does. {_AGAIN}")
        shapes = {member.filename.removesuffix(".npy"): _shape(archive, member) for member in members}
        if HEADER not in shapes or archive.getinfo(f"{HEADER}.npy").file_size > MOST_HEADER_BYTES:
            raise _RefusedError(_NOT_OURS)
        with archive.open(f"{HEADER}.npy") as header:
            side = _side(np.load(header, allow_pickle=False).tobytes())
        if not all(_is_consistent(each, shapes) for each in (side, *side.later)) or archive.testzip():
            raise _RefusedError(_DAMAGED)
    return side


def _shape(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> list[int]:
    if not member.filename.endswith(".npy"):
        raise _RefusedError(_NOT_OURS)
    with archive.open(member) as stream:
        if np.lib.format.read_magic(stream) != (1, 0):  # type: ignore[no-untyped-call]
            raise _RefusedError(_NOT_OURS)
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)  # type: ignore[no-untyped-call]
        if dtype.hasobject:
            raise _RefusedError(_PICKLE)
        if stream.tell() + math.prod(shape) * dtype.itemsize != member.file_size:
            raise _RefusedError(_DAMAGED)
    return list(shape)


def _side(text: bytes) -> Side:
    fields = json.loads(text)
    version = fields.get("format") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise _RefusedError(
            f"is of format {version}, and this autotune reads format {FORMAT}. "
            "Upgrade autotune here, or record again with this version."
        )
    try:
        return TypeAdapter(Side).validate_json(text, strict=True, extra="forbid")
    except ValidationError:
        raise _RefusedError(_DAMAGED if isinstance(version, int) else _NOT_OURS) from None


def _is_consistent(side: Side, shapes: dict[str, list[int]]) -> bool:
    values = [each for call in side.calls for each in (call.input, call.output, call.labels, *call.statistics) if each]
    arrays: list[StoredTensor | Weight] = [*values, *side.weights]
    names = [
        *(each.array for each in side.inputs),
        *(weight.gradient for weight in side.weights),
        *side.buffers.values(),
    ]
    return (
        all(shapes.get(value.array) == value.shape for value in arrays if value.array)
        and all(name in shapes for name in names if name)
        and all(0 <= number < len(side.weights) for call in side.calls for number in call.weights)
        and all(weight.group in (None, *range(len(side.groups))) for weight in side.weights)
        and all(0 <= number < len(side.numbers) for number in side.varying)
        and all(len(each) == 2 for each in side.moments.values())
        and min(side.processes, side.accumulation, *(n for each in side.inputs for n in each.own.shape)) > 0
        and all(0 < len(group.steps) == len(group.rates) for group in side.groups)
    )
