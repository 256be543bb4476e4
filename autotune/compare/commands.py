"""Starts each side's command, and checks a recording before any trainer sees it. Nothing in one is executed."""

from __future__ import annotations

import errno
import hashlib
import io
import json
import math
import os
import tempfile
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from autotune_kit._step.schema import FORMAT, HEADER, Replay, Side, StoredTensor, Weight
from pydantic import TypeAdapter, ValidationError

from autotune import worker
from autotune.compare.judge import judge
from autotune.core.comparison import DEFAULT_MEBIBYTES, MOST_MEBIBYTES, PortComparison
from autotune.core.errors import BadInputError, BrokenSetupError
from autotune.core.files import writing

MEBIBYTE = 1 << 20
MOST_HEADER_BYTES = 64 * MEBIBYTE

_AGAIN = "Make one with `autotune record FILE -- CMD` on the reference."
_PICKLE = f"holds a pickle, which is never loaded, so it is not a recording. {_AGAIN}"
_NOT_OURS = f"is not a recording. {_AGAIN}"
_DAMAGED = "is cut short or damaged. Copy it again, or record it again."


def record(path: Path, argv: Sequence[str], mebibytes: int = DEFAULT_MEBIBYTES) -> Side:
    """If this fails, a file at `path` is as it was."""
    if path.exists() and (path.suffix != ".npz" or not path.is_file()):
        raise BadInputError(f"{path} exists and is not an .npz file. Name the recording, as in `ref.npz -- CMD`.")
    target = path.resolve()
    with writing(path):
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        scratch = tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent)
    with scratch, writing(path):
        draft = Path(scratch.name, target.name)
        _run(argv, {"mode": "record", "result": str(draft), "limit": mebibytes * MEBIBYTE})
        side = read_recording(draft)
        draft.replace(target)
    return side


def compare(path: Path, argv: Sequence[str]) -> PortComparison:
    reference = read_recording(path)
    with tempfile.TemporaryDirectory(prefix="autotune-") as scratch, writing(Path(scratch)):
        result = Path(scratch, "replay.json")
        _run(argv, replay_request(path, result))
        return findings_of(reference, result)


def replay_request(recording: Path, result: Path) -> dict[str, object]:
    return {"mode": "replay", "recording": str(recording.resolve()), "result": str(result)}


def findings_of(reference: Side, result: Path) -> PortComparison:
    return judge(reference, TypeAdapter(list[Replay]).validate_json(result.read_bytes()))


def _run(argv: Sequence[str], request: Mapping[str, object]) -> None:
    run = worker.run_attached(argv, request, lambda run: any("replay" in record for record in run.records))
    ending = next((record["replay"] for record in run.records if "replay" in record), None)
    if ending is None:
        raise BrokenSetupError("the command ended abruptly during its first training steps")
    if "unwritable" in ending:
        raise OSError(ending["unwritable"])
    if "failure" in ending:
        raise BrokenSetupError(f"the first training step could not be repeated eagerly in fp32: {ending['failure']}")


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
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, MemoryError):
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
        if not all(member.filename.endswith(".npy") for member in members):
            raise _RefusedError(_NOT_OURS)
        shapes = {member.filename.removesuffix(".npy"): list(_array(archive, member).shape) for member in members}
        if HEADER not in shapes or math.prod(shapes[HEADER]) > MOST_HEADER_BYTES:
            raise _RefusedError(_NOT_OURS)
        side = _side(_array(archive, archive.getinfo(f"{HEADER}.npy")).tobytes())
    if not all(_is_consistent(each, shapes) for each in (side, *side.later)):
        raise _RefusedError(_DAMAGED)
    return side


def _array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    """The member is read whole, which checks its checksum."""
    try:
        return np.lib.format.read_array(io.BytesIO(archive.read(member)), allow_pickle=False)  # type: ignore[no-untyped-call]
    except ValueError as error:
        raise _RefusedError(_PICKLE if "Object arrays" in str(error) else _DAMAGED) from None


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
    names = [*(each.array for each in side.inputs), *(each.gradient for each in side.weights), *side.buffers.values()]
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
