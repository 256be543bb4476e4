"""A file's change as a patch for `git apply`."""

from __future__ import annotations

import difflib
import json
import os
import re
from pathlib import Path


def patch_of(before: str, after: str, path: Path, workdir: Path) -> str:
    if before == after:
        return ""
    name = _name_in_repo(path, workdir)
    old, new = (_quoted(f"{side}/{name}") for side in "ab")
    tab = "\t" if " " in name else ""  # ends a name that has spaces
    lines = difflib.unified_diff(_lines(before), _lines(after), old + tab if before else "/dev/null", new + tab)
    hunks = "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
    mode = "" if before else "new file mode 100644\n"
    return f"diff --git {old} {new}\n{mode}{hunks}"


def repo_top(path: Path, workdir: Path) -> Path:
    """`git apply` takes paths from the top of the repo. Outside one, they are from where the command runs."""
    return next((folder for folder in (path, *path.parents) if os.path.lexists(folder / ".git")), workdir.resolve())


def _name_in_repo(path: Path, workdir: Path) -> str:
    path = path.resolve()
    top = repo_top(path, workdir)
    return path.relative_to(top).as_posix() if path.is_relative_to(top) else path.name


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False) if re.search(r'["\\]', name) else name


def _lines(text: str) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", text)  # as git splits them, unlike str.splitlines
