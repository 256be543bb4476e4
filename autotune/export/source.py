"""Pins of lines and functions, as edits of the project's own source. They are the edits that the trials compiled."""

from __future__ import annotations

import ast
import io
import re
import tokenize
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from autotune.core.errors import BadInputError
from autotune.core.recipe import CPU_OPS, FP32_OPS
from autotune.core.snapshot import Export
from autotune.export.joining import joined, load
from autotune.export.patch import patch_of, repo_top

HELPER_MODULE = "fp32_pins"
_HELPER_DOCSTRING = "Keeps the lines and functions that use it in fp32, where half precision cost this model accuracy."


@dataclass(frozen=True)
class FileEdit:
    path: Path
    before: bytes  # empty for a new file
    after: bytes


def own_pins(export: Export) -> dict[str, Path]:
    """Returns the pins that `--apply` writes, each with its file. The others lie in a library, or name no line."""
    pins, sites = export.attached.get(FP32_OPS), export.observed.sites if export.observed else {}
    workdir = Path(export.workdir).resolve()
    roots = [repo_top(workdir, workdir), *([Path(export.script).resolve().parent] if export.script else [])]
    found = [pin for pin in sites if isinstance(pins, tuple) and pin in pins]
    files = {pin: (workdir / sites[pin].path).resolve() for pin in found}
    return {
        pin: file
        for pin, file in files.items()
        if any(map(file.is_relative_to, roots)) and {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    }


def holds_all(export: Export) -> bool:
    """Whether the edited source needs no hook file beside it."""
    pins = export.attached.get(FP32_OPS)
    return set(export.attached) == {FP32_OPS} and isinstance(pins, tuple) and set(pins) <= set(own_pins(export))


def source_edits(export: Export) -> list[FileEdit]:
    """Returns what is still to be written, the helper file first. Raises if pinned code has changed since."""
    pins = own_pins(export)
    if not (pins and export.observed):
        return []
    framework = export.observed.framework
    editor = load(f"{framework}.edit")
    helper, module = _helper_place(export, list(pins.values()))
    text = joined([f"{framework}.{editor['HELPER']}"], _HELPER_DOCSTRING, used=editor["HELPER_NAME"]).encode()
    edits = [FileEdit(helper, helper.read_bytes() if helper.is_file() else b"", text)]
    if edits[0].before and _HELPER_DOCSTRING.encode() not in edits[0].before:
        raise BadInputError(f"--apply: {helper} exists already, and is not autotune's. Rename it, or use --hook.")
    for file in dict.fromkeys(pins.values()):
        anchors = {pin: export.observed.sites[pin].anchor for pin in pins if pins[pin] == file}
        try:
            before = file.read_bytes()
            edits.append(FileEdit(file, before, _edited(before, anchors, editor, module)))
        except (OSError, SyntaxError, ValueError) as error:
            raise BadInputError(f"{file} cannot take the pins, so nothing was changed. {error}") from None
    return [edit for edit in edits if edit.before != edit.after]


def source_patch(export: Export) -> str:
    """Returns the edits that are still to be written, as a patch for `git apply`."""
    decode = partial(bytes.decode, errors="surrogateescape")
    edits = source_edits(export)
    return "".join(patch_of(decode(edit.before), decode(edit.after), edit.path, Path(export.workdir)) for edit in edits)


def trainer_knobs(export: Export) -> dict[str, object]:
    """Returns what a hook file or `exec` applies: the knobs and their anchors, less the pins that the source holds."""
    knobs: dict[str, Any] = export.attached.to_json()
    with suppress(BadInputError):  # The anchors then make the trainer say what has changed.
        if (written := own_pins(export)) and not source_edits(export):
            knobs[FP32_OPS] = [pin for pin in knobs[FP32_OPS] if pin not in written]
    pins = [*(knobs.get(FP32_OPS) or ()), *(knobs.get(CPU_OPS) or ())]
    sites = export.observed.sites if export.observed else {}
    knobs["anchors"] = [f"{pin} = {sites[pin].anchor}" for pin in pins if pin in sites]
    return {knob: value for knob, value in knobs.items() if value != []}


def _helper_place(export: Export, files: list[Path]) -> tuple[Path, str]:
    """Returns the helper's path and module name. A package gets its own, so that it can be imported anywhere."""
    folder = (Path(export.script).parent if export.script else Path(export.workdir)).resolve()
    for file in files:
        package = None
        for parent in file.parents:
            if parent == folder or not (parent / "__init__.py").is_file():
                break
            package = parent
        if package and not folder.is_relative_to(package):
            return package / f"{HELPER_MODULE}.py", f"{package.name}.{HELPER_MODULE}"
    return folder / f"{HELPER_MODULE}.py", HELPER_MODULE


def _edited(content: bytes, anchors: dict[str, str], editor: dict[str, Any], module: str) -> bytes:
    """The file keeps its encoding and its line ends."""
    encoding = tokenize.detect_encoding(io.BytesIO(content).readline)[0]
    text = content.decode(encoding)
    source = editor["SourceFile"](text.replace("\r\n", "\n"))
    names = editor["HELPER_NAME"].split(", ")
    found = source.find(
        [pin for pin, anchor in anchors.items() if not _was_written(source, pin, anchor, names)], anchors
    )
    outermost = [site for site in found if not any(_encloses(other, site) for other in found)]
    sites = {site.first: site for site in outermost if not _is_pinned(source, site, names)}
    if not sites:
        return content
    editor["edit_source"](source, list(sites.values()))
    called = [name for name in names if any(f"{name}(" in line for line in source.lines)]
    start = f"from {module} import "
    place = next((number for number, line in enumerate(source.lines) if line.startswith(start)), None)
    first = _import_line(source, min(sites)) if place is None else place
    source.lines[first : first + (place is not None)] = [f"{start}{', '.join(called)}\n"]
    edited = "".join(source.lines)[:-1]
    return (edited.replace("\n", "\r\n") if "\r\n" in text else edited).encode(encoding)


def _was_written(source: Any, pin: str, anchor: str, names: list[str]) -> bool:
    """An edit may change the pinned statement itself. Its anchor is then gone, and its scope calls the helper."""
    with suppress(ValueError):
        source.find([pin], {pin: anchor})
        return False
    scope = [site for site in source.sites if (site.scope or "<module>") == anchor.split()[0]]
    is_edit = re.compile(rf"(?<!with )(?<!@)\b({'|'.join(names)})\(|\bpinned_item\b")
    return any(is_edit.search(source.lines[site.first - 1]) for site in scope)


def _encloses(outer: Any, inner: Any) -> bool:
    return bool(outer.first < inner.first <= outer.last)


def _is_pinned(source: Any, site: Any, names: list[str]) -> bool:
    """Whether an earlier `--apply` has put the site within a pin."""
    around = [each.node for each in source.sites if each.first <= site.first <= each.last]
    calls = [call for node in around for call in getattr(node, "decorator_list", ())]
    calls += [item.context_expr for node in around for item in getattr(node, "items", ())]
    return any(ast.unparse(call).partition("(")[0] in names for call in calls)


def _import_line(source: Any, first_pinned: int) -> int:
    """Returns the number of lines above the helper's import, which follows the last import before the first pin."""
    body = [node for node in source.tree.body if node.end_lineno < first_pinned]
    imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
    if above := imports or (body[:1] if ast.get_docstring(source.tree) is not None else []):
        return int(above[-1].end_lineno or 0)
    first = source.tree.body[0]
    return int(min(node.lineno for node in (first, *getattr(first, "decorator_list", ())))) - 1
