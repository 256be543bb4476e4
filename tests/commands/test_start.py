import os
import sys

import pytest

from autotune.commands import start


@pytest.mark.parametrize(
    ("argv", "problem"),
    [
        ("no-such-launcher train.py", "runs no-such-launcher, which is not an executable file here, on PATH"),
        ("PYTHON trian.py", "Did you mean train.py?"),
        ("PYTHON -m json.trainer", "the module json.trainer"),
        ("PYTHON -u train.py --then gone.py", None),
        ("PYTHON -m json.tool new.py", None),
        ("PYTHON -c gone.py", None),
        ("env --chdir=elsewhere python3 gone.py", None),
        ("bash copy.sh", None),
    ],
)
def test_only_what_is_certainly_missing_is_named(tmp_path, argv, problem):
    (tmp_path / "train.py").touch()
    words = [sys.executable if word == "PYTHON" else word for word in argv.split()]
    found = list(start.missing(words, os.environ, tmp_path, [tmp_path / "copy.sh"]))
    assert [problem in text for text in found] == [True] * bool(problem)
