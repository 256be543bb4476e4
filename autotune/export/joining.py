"""Joins files of `autotune_kit._apply` into one plain Python file, and leaves out the definitions that nothing uses."""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from autotune.core.layout import KIT

_PACKAGE = "autotune_kit._apply"
_DOCSTRING = re.compile(r'(?ms)^\s*""".*?"""$')
_SHARED_CLASSES = ("Knobs", "Patcher")  # Only our own code calls their methods, so the unused ones can be left out.


@dataclass(frozen=True)
class _Part:
    """A statement's text, with the comments and blank lines above it."""

    text: str
    needed_by: frozenset[str]  # It is kept if all of these names are used.
    uses: frozenset[str]


def load(*files: str) -> dict[str, Any]:
    """Returns the names of files that need no framework, for use in this process."""
    names: dict[str, Any] = {"__name__": __name__}
    exec(joined(files, ""), names)
    return names


def joined(files: Sequence[str], docstring: str, first: str = "", last: str = "", used: str | None = None) -> str:
    """Each file comes after those that it imports. With `used`, only the code that those names need is kept."""
    sections: dict[str, list[_Part]] = {}
    imports: set[tuple[str, str]] = set()  # the module after `from`, if any, and what is imported
    for name in files:
        _add(name, sections, imports)
    parts = [part for section in sections.values() for part in section]
    names = set(re.findall(r"\w+", used or ""))
    if used is None:
        names = names.union(*(part.needed_by for part in parts))
    while more := set[str]().union(*(part.uses for part in parts if part.needed_by <= names)) - names:
        names |= more
    bodies = {name: "".join(part.text for part in own if part.needed_by <= names) for name, own in sections.items()}
    titled = [_titled(name, body.strip()) for name, body in bodies.items() if body]
    head = "\n".join(filter(None, [f'"""{docstring}"""\n', *_import_blocks(imports, names), first]))
    return "\n\n".join(filter(None, [head, *titled, last]))


def _text_of(name: str) -> str:
    return KIT.joinpath(*f"{_PACKAGE}.{name}".split(".")).with_suffix(".py").read_text(encoding="utf-8")


def _titled(name: str, body: str) -> str:
    """A file's docstring becomes the comment above its part."""
    title = textwrap.indent(str(ast.get_docstring(ast.parse(_text_of(name)))), "# ").replace("\n\n", "\n#\n")
    gap = "\n" if body.startswith(("def ", "class ", "@")) else ""
    return f"# {'-' * 118}\n{title}\n\n{gap}{body}\n"


def _add(name: str, sections: dict[str, list[_Part]], imports: set[tuple[str, str]]) -> None:
    if name in sections:
        return
    text = _text_of(name)
    above, *body = ast.parse(text).body
    while body and isinstance(body[0], ast.Import | ast.ImportFrom):
        node = above = body.pop(0)
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith(f"{_PACKAGE}."):
            _add(str(node.module).removeprefix(f"{_PACKAGE}."), sections, imports)
        else:
            imports.update((getattr(node, "module", ""), ast.unparse(each)) for each in getattr(node, "names", ()))
    sections[name] = list(_parts(body, text.splitlines(keepends=True), above.end_lineno, frozenset()))


def _parts(body: list[Any], lines: list[str], start: int | None, within: frozenset[str]) -> Iterator[_Part]:
    for node in body:
        name = _defined_by(node)
        needed_by, methods = within | ({name} - {"", "__init__"}), []
        if name in _SHARED_CLASSES:
            methods = [each for each in node.body if isinstance(each, ast.FunctionDef)]
            node.body = node.body[: -len(methods)]
        end = node.body[-1].end_lineno if methods else node.end_lineno
        code = _DOCSTRING.sub("", ast.unparse(node))  # A name counts as used in any string but a docstring.
        yield _Part("".join(lines[start:end]), needed_by, frozenset(re.findall(r"\w+", code)))
        yield from _parts(methods, lines, end, needed_by)
        start = node.end_lineno


def _defined_by(node: ast.stmt) -> str:
    """Returns "" for a statement that may do more than define a name, such as a function that registers itself."""
    match node:
        case ast.FunctionDef() | ast.ClassDef() if not any(isinstance(each, ast.Call) for each in node.decorator_list):
            return node.name
        case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
            return name
    return ""


def _import_blocks(imports: set[tuple[str, str]], names: set[str]) -> list[str]:
    """Returns the imports that are used, in three blocks: `__future__`, the standard library and the framework."""
    lines: dict[tuple[int, str, str], list[str]] = {}
    for module, name in sorted(imports):
        root = (module or name).split()[0].split(".")[0]
        if root == "__future__" or name.split()[-1].split(".")[0] in names:
            block = 0 if root == "__future__" else 2 if root in ("torch", "mindspore", "numpy") else 1
            lines.setdefault((block, f"from {module} " if module else "", "" if module else name), []).append(name)
    blocks = ["", "", ""]
    for (block, start, _), imported in sorted(lines.items()):
        blocks[block] += f"{start}import {', '.join(imported)}\n"
    return blocks
