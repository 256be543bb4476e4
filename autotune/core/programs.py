"""Find a program on this machine, and ask it something."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

PYTHON = re.compile(r"python[\d.]*")

_PATIENCE_SECONDS = 20
# Run by the trainer's interpreter, which may be too old for importlib.metadata.
_LIST_PACKAGES = r"""
import json, os, re, sys
found = {"python": "%d.%d.%d" % sys.version_info[:3]}
names = "mindspore|mindspore_ascend|mindspore_gpu|mindformers|torch|torch_npu|transformers|deepspeed"
wanted = r"(%s)-([^-]+?)(-py.*)?\.(dist|egg)-info$" % names
for folder in filter(os.path.isdir, sys.path):
    for match in filter(None, map(re.compile(wanted).match, sorted(os.listdir(folder)))):
        found.setdefault(match.group(1), match.group(2))
print(json.dumps(found))
"""


def output_of(argv: Sequence[str], env: Mapping[str, str], cwd: Path | None = None) -> str:
    """What the program prints, or nothing if it is missing or fails."""
    try:
        return subprocess.run(
            argv,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_PATIENCE_SECONDS,
            check=True,
        ).stdout.strip()
    except (OSError, ValueError, subprocess.SubprocessError):
        return ""


def find_program(word: str, workdir: Path, env: Mapping[str, str]) -> str | None:
    folders = (str(workdir / folder) for folder in os.get_exec_path(env))
    return shutil.which(str(workdir / word) if "/" in word else word, path=os.pathsep.join(folders))


def trainer_versions(argv: Sequence[str], workdir: Path, env: Mapping[str, str]) -> dict[str, str]:
    """The versions of Python and the frameworks in the trainer's interpreter, which need not be ours."""
    named = [word for word in argv if PYTHON.fullmatch(Path(word).name)]
    beside_launcher = [str(Path(word).with_name("python")) for word in argv[:1] if "/" in word and Path(word).name]
    python = next(
        filter(None, (find_program(word, workdir, env) for word in (*named, *beside_launcher, "python", "python3"))),
        None,
    )
    listed = output_of([python, "-c", _LIST_PACKAGES], env).rpartition("\n")[2] if python else ""
    return dict(json.loads(listed)) if listed.startswith('{"python"') else {}
