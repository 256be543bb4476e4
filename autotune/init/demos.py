"""Copy out one of the targets that ship with the package."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from autotune import configs
from autotune.core.errors import BadInputError
from autotune.core.files import writing
from autotune.core.layout import bundled
from autotune.target.located_yaml import suggest

_TARGET = "target.yaml"
_LEFT_BEHIND = shutil.ignore_patterns("__pycache__", "runs", ".*")


def copy_demo(name: str, place: Path | None) -> Path:
    """Returns the copy's target file. A demo is a folder, and an example for one of the stacks is a single file."""
    targets = bundled("targets")
    demos = {path.parent.name: path.parent for path in sorted(targets.glob(f"*/{_TARGET}"))}
    demos |= {path.stem: path for path in sorted(targets.glob("*.yaml"))}
    if name not in demos:
        raise BadInputError(f"--demo: there is no demo '{name}'. {suggest(name, demos)}")
    demo = demos[name]
    place = place or Path(demo.name)
    with writing(place):
        if os.path.lexists(place) and (not place.is_dir() or any(place.iterdir())):
            raise BadInputError(f"{place} exists already, and init overwrites nothing. Name another with --output.")
        if demo.is_file():
            return shutil.copyfile(demo, place)
        # Permissions are not copied, since an installed package's files may be read-only.
        shutil.copytree(demo, place, ignore=_LEFT_BEHIND, copy_function=shutil.copyfile, dirs_exist_ok=True)
        target = configs.load(path := place / _TARGET)
        program, _, rest = str(target.get("trial.command")).partition(" ")
        if program == "python":  # A demo's framework is an extra of this package, which another Python may lack.
            path.write_bytes(target.rewrite({"trial.command": f"{shlex.quote(sys.executable)} {rest}"}).encode())
    return path
