"""Copy out one of the targets that ship with the package."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
from pathlib import Path

from autotune import configs
from autotune.scaffold.handover import LEFT_BEHIND, writing
from autotune.target.source import suggest
from autotune.values.errors import BadInputError
from autotune.values.layout import bundled

_TARGET = "target.yaml"


def copy_demo(name: str, folder: Path) -> Path:
    """Returns the copy's target file."""
    demos = {path.parent.name: path.parent for path in sorted(bundled("targets").glob(f"*/{_TARGET}"))}
    if name not in demos:
        raise BadInputError(f"--demo: there is no demo '{name}'. {suggest(name, demos)}")
    with writing(folder):
        if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
            raise BadInputError(f"{folder} exists already, and init overwrites nothing. Name another with --output.")
        # Plain copies: an installed package's files may be read-only.
        shutil.copytree(demos[name], folder, ignore=LEFT_BEHIND, copy_function=shutil.copyfile, dirs_exist_ok=True)
        _use_our_python(folder / _TARGET)
    return folder / _TARGET


def _use_our_python(path: Path) -> None:
    """A demo's framework is an extra of this package, and `python` on the PATH may be another installation."""
    target = configs.load(path)
    program, _, rest = str(target.get("trial.command")).partition(" ")
    if program == "python":
        path.write_bytes(target.rewrite({"trial.command": f"{shlex.quote(sys.executable)} {rest}"}).encode())
