"""Joins the files of `autotune_kit._apply` that a recipe needs into one plain Python file."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

from autotune.core.layout import KIT

_PACKAGE = "autotune_kit._apply"
_FOLDER = KIT.joinpath(*_PACKAGE.split("."))


def load(*files: str) -> dict[str, Any]:
    """The names of files that need no framework, for use in this process."""
    names: dict[str, Any] = {"__name__": __name__}
    exec(joined(files, ""), names)
    return names


def joined(files: Sequence[str], docstring: str, first: str = "", last: str = "") -> str:
    """Each file comes after those that it imports, and their other imports are gathered at the top."""
    sections: dict[str, str] = {}
    imports: dict[str, set[str]] = {"from __future__": {"annotations"}}
    for name in files:
        _add(name, sections, imports)
    groups: dict[int, str] = {}
    for start in sorted(imports, key=lambda start: (start.startswith("from"), start)):
        root = start.split()[1].split(".")[0]
        group = 0 if root == "__future__" else 2 if root in ("torch", "mindspore", "numpy") else 1
        line = f"{start} import {', '.join(sorted(imports[start]))}" if imports[start] else start
        groups[group] = f"{groups.get(group, '')}{line}\n"
    head = "\n".join([f'"""{docstring}"""\n', *(groups[group] for group in sorted(groups)), *filter(None, [first])])
    return "\n\n".join(filter(None, [head, *sections.values(), last]))


def _add(name: str, sections: dict[str, str], imports: dict[str, set[str]]) -> None:
    if name in sections:
        return
    text = _FOLDER.joinpath(*name.split(".")).with_suffix(".py").read_text(encoding="utf-8")
    tree = ast.parse(text)
    end = tree.body[0].end_lineno
    for node in tree.body[1:]:
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith(f"{_PACKAGE}."):
            _add(str(node.module).removeprefix(f"{_PACKAGE}."), sections, imports)
        elif isinstance(node, ast.ImportFrom):
            imports.setdefault(f"from {node.module}", set()).update(map(ast.unparse, node.names))
        elif isinstance(node, ast.Import):
            imports[ast.unparse(node)] = set()
        else:
            break
        end = node.end_lineno
    title = "".join(f"# {line}".rstrip() + "\n" for line in str(ast.get_docstring(tree)).splitlines())
    sections[name] = f"# {'-' * 118}\n{title}" + "".join(text.splitlines(keepends=True)[end:])
