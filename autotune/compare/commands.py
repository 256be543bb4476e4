"""Starts the reference's command, and the port's."""

from __future__ import annotations

import errno
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from autotune_kit._step.schema import Replay, Side
from pydantic import TypeAdapter

from autotune import worker
from autotune.compare.judge import judge
from autotune.compare.recording import MEBIBYTE, read_recording
from autotune.core.comparison import DEFAULT_MEBIBYTES, PortComparison
from autotune.core.errors import BadInputError, BrokenSetupError
from autotune.core.files import writing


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
