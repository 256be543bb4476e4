"""The files of the user's own code and configuration that a command runs on, found by reading them."""

import ast
import hashlib
import os
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from autotune.target.target import Target

_SCRIPT = re.compile(r"[\w./~+-]+\.(?:py|sh)\b")
_CONFIG = re.compile(r"(?<![\w./~+-])[\w./~+-]+\.(?:json|ya?ml|toml|ini|cfg|conf|gin|prototxt)\b")
_MODULE = re.compile(r"(?:^|\s)(?:-m|--module)\s+([\w.]+)")
_COMPUTED_IMPORT = re.compile(r"\b(?:import_module|__import__)\(")
_MOST_FILES = 5000
_LARGEST_PARSED = 1 << 20


def code_digests(target: Target) -> dict[str, str]:
    """Each file's digest, by its path from the working directory."""
    root, files = target.workdir, source_files(target).items()
    return {str(path.relative_to(root) if path.is_relative_to(root) else path): digest for path, digest in files}


def source_files(target: Target) -> dict[Path, str]:
    """Each file with its digest. Installed packages are not followed."""
    words = [*target.job.argv, *(target.evaluation.argv if target.evaluation else ())]
    config = target.config.text if target.config and target.config.path.suffix == ".sh" else ""
    listed = target.job.env.get("PYTHONPATH", "").split(os.pathsep)
    roots = [target.workdir, target.workdir / "src", *(target.workdir / folder for folder in listed if folder)]
    # A script is taken as a whole word here, so that its path may have spaces.
    scripts = [word for word in words if word.endswith((".py", ".sh")) or (word == words[0] and word.startswith("./"))]
    pending = [target.workdir / word for word in scripts]
    if (program := shutil.which(words[0])) and _is_python_script(Path(program)):  # llamafactory-cli is such a script.
        pending += _imported(Path(program).read_bytes(), Path(program), roots)
    pending += _started_by(f"{' '.join(words)}\n{config}", roots)
    pending += _configs_named("\n".join([*words, *target.job.env.values()]), roots)
    if target.config:
        pending += _configs_named(target.config.text, [target.config.path.parent, target.workdir])
    # These files need no digest, because a study compares what they mean.
    followed = (target.path, *target.reference_logs, target.config and target.config.path)
    known = {os.path.realpath(path) for path in followed if path}
    seen: dict[Path, str] = {}
    while pending and len(seen) < _MOST_FILES:
        path = Path(os.path.normpath(pending.pop()))
        if path in seen or not (os.path.isfile(path) and os.access(path, os.R_OK)):  # noqa: PTH113 (never raises)
            continue
        if _CONFIG.fullmatch(path.name) and (os.path.realpath(path) in known or path.stat().st_size > _LARGEST_PARSED):
            continue
        data = path.read_bytes()
        seen[path] = hashlib.sha256(data).hexdigest()[:16]
        # A script's own folder is on its path, and many put the folders above it there too.
        nearby = [path.parent, *(folder for folder in path.parents if folder.is_relative_to(target.workdir)), *roots]
        if len(data) <= _LARGEST_PARSED:
            text, is_python = data.decode(errors="replace"), path.suffix == ".py" or _is_python_script(path)
            pending += _configs_named(text, nearby)
            if not _CONFIG.fullmatch(path.name):
                pending += _imported(data, path, nearby) if is_python else _started_by(text, nearby)
            if is_python and _COMPUTED_IMPORT.search(text):  # A registry may load any module of its package.
                pending += _packages_in(path.parent)
    return seen


def _is_python_script(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return bool(re.match(rb"#!.*python", file.read(256)))
    return False


def _packages_in(folder: Path) -> Iterator[Path]:
    """The modules of this folder if it is a package, and those of the packages inside it."""
    if (folder / "__init__.py").exists():
        yield from folder.glob("*.py")
    for marker in folder.glob("*/__init__.py"):
        yield from _packages_in(marker.parent)


def _configs_named(text: str, folders: Iterable[Path]) -> list[Path]:
    return [folder / name for folder in folders for name in set(_CONFIG.findall(text))]


def _started_by(text: str, folders: Iterable[Path]) -> Iterator[Path]:
    for folder in folders:
        for name in _SCRIPT.findall(re.sub(r"\$\w+", "", text)):
            yield from (folder / name, folder / name.lstrip("/"))  # The second is for $ROOT/train.py.
        for module in _MODULE.findall(text):
            yield from _files_of(f"{module}.__main__", folder)


def _imported(source: bytes, path: Path, folders: Iterable[Path]) -> Iterator[Path]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module, level = (node.module or "", node.level) if isinstance(node, ast.ImportFrom) else ("", 0)
            for folder in path.parents[level - 1 : level] if level else dict.fromkeys(folders):
                for alias in node.names:
                    yield from _files_of(f"{module}.{alias.name}".lstrip("."), folder)


def _files_of(module: str, folder: Path) -> Iterator[Path]:
    """The files that importing a module may run, those of its packages included."""
    for name in module.split("."):
        yield folder / f"{name}.py"
        folder /= name
        if not os.path.isdir(folder):  # noqa: PTH112
            return
        yield folder / "__init__.py"
