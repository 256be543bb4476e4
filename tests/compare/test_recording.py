import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
from autotune_kit._step import schema
from hypothesis import given
from hypothesis import strategies as st

from autotune.compare import read_recording
from autotune.core.errors import BadInputError
from tests.support.attached import invoke, python


def recording(arrays=(), **changes):
    weight = schema.Weight("fc", "weight", [2, 3], True, 0, 0.0, 1.0, array="0")
    side = schema.Side("torch", True, 1, calls=[schema.Call("fc", "Linear", "linear", True, {}, [0])], weights=[weight])
    header = np.frombuffer(json.dumps(json.loads(side.to_json()) | changes).encode(), np.uint8)
    return archive(**{schema.HEADER: header, "0": np.ones((2, 3), np.float32), **dict(arrays)})


def archive(**arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def checkpoint():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as saved:
        saved.writestr("model/data.pkl", pickle.dumps(Marker()))
    return file.getvalue()


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is cut short"),
        (recording()[:-40], "is cut short"),
        (recording({"0": np.ones(5)}), "is cut short or damaged"),
        (recording(calls="many"), "is cut short or damaged"),
        (recording(format=3, calls="another layout"), "is of format 3, and this autotune reads format 2"),
        (b"step 1 loss 2.3\n", "is not a recording"),
        (archive(weights=np.ones(3)), "is not a recording"),
        (recording({"0": np.array([Marker()])}), "holds a pickle"),
        (pickle.dumps(Marker()), "holds a pickle"),
        (checkpoint(), "holds a pickle"),
        (None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_before_the_command_starts(tmp_path, monkeypatch, content, message):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        Path("ref.npz").write_bytes(content)
    status, out, err = invoke("compare", "--json", "ref.npz", "--", *python("open('started', 'w')"))
    assert (status, out, "ref.npz" in err, message in err) == (2, "", True, True), err
    assert {path.name for path in tmp_path.iterdir()} <= {"ref.npz"}


@given(st.integers(0, len(recording()) - 1), st.integers(1, 255))
def test_a_changed_byte_is_refused_or_changes_nothing(tmp_path, position, flip):
    path, content = tmp_path / "ref.npz", bytearray(recording())
    path.write_bytes(content)
    whole = read_recording(path)
    content[position] ^= flip
    path.write_bytes(content)
    try:
        assert read_recording(path) == whole
    except BadInputError as error:
        assert str(path) in str(error)
