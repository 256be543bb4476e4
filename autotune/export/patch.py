"""A file's change as a patch for `git apply`, and such a patch with its secrets masked."""

from __future__ import annotations

import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

PLACEHOLDER = re.compile(r"<secret (\d+)>")
_HUNK = re.compile(r"(?m)^@@ -(\d+)\S* \+(\d+)\S* @@\n((?:[-+ \\].*\n)*)")


def patch_of(before: str, after: str, path: Path, workdir: Path) -> str:
    if before == after:
        return ""
    name = _name_in_repo(path, workdir)
    old, new = (_quoted(f"{side}/{name}") for side in "ab")
    tab = "\t" if " " in name else ""  # It ends a name that has spaces.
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
    return re.findall(r"[^\n]*\n|[^\n]+", text)  # Git ends a line at no other character.


def masked(text: str, secrets: Iterable[str]) -> str:
    """Returns the text with `<secret N>` for each secret."""
    return replaced(text, {secret: f"<secret {number}>" for number, secret in enumerate(secrets, 1)})


def replaced(text: str, replacements: Mapping[str, str]) -> str:
    """Replaces in one pass and the longest first, since one secret may hold another."""
    pattern = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    return re.sub(pattern, lambda match: replacements[match[0]], text) if replacements else text


def match_masked(masked_text: str, text: str) -> re.Match[str] | None:
    """Matches if the texts differ only in their secrets. The group `sN` then holds what `<secret N>` stands for."""
    pattern, *rest = PLACEHOLDER.split(masked_text)
    pattern = re.escape(pattern)
    for number, part in zip(rest[::2], rest[1::2], strict=True):
        group = f"(?P<s{number}>[^\r\n]+?)"
        pattern += (f"(?P=s{number})" if group in pattern else group) + re.escape(part)
    return re.fullmatch(pattern, text)


def patched(text: str, patch: str, *, reverse: bool = False) -> str | None:
    """Applies a masked patch, whose secrets come from the lines that it replaces. Returns None if it does not fit."""
    lines = _lines(text)
    for hunk in reversed(list(_HUNK.finditer(patch))):
        signs = "+-" if reverse else "-+"
        old, new = ("".join(re.findall(rf"(?m)^[ {sign}](.*(?:\n(?!\\))?)", hunk[3])) for sign in signs)
        first = max(int(hunk[1 + reverse]) - 1, 0)
        place = slice(first, first + len(_lines(old)))
        if not (match := match_masked(old, "".join(lines[place]))):
            return None
        lines[place] = [replaced(new, {f"<secret {name[1:]}>": value for name, value in match.groupdict().items()})]
    return "".join(lines)
