"""Put an exported recipe into the user's repo."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from autotune import configs
from autotune.configs.tree import read_text
from autotune.report.export import command_line
from autotune.values.errors import BadInputError
from autotune.values.snapshot import Export

KIT = Path(__file__).resolve().parents[1] / "kit" / "autotune_kit"
LEFT_BEHIND = shutil.ignore_patterns("__pycache__", "runs", ".*")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInputError(f"cannot write {path}: {error.strerror or error}") from None


def is_applied(export: Export) -> bool:
    """Whether the user's config holds the recipe now."""
    path = Path(export.config_path) if export.config_path else None
    return not export.patch or (path is not None and path.is_file() and read_text(path) == export.config_after)


def apply(export: Export) -> Path | None:
    """Rewrite the user's config in place. Returns its path, or `None` if there was nothing left to change."""
    if export.config_path is None:
        raise BadInputError("--apply needs a config, and this target has none. Use --command, or --kit.")
    if is_applied(export):
        return None
    path = Path(export.config_path)
    if read_text(path) != export.config_before:
        raise BadInputError(f"{path} has changed since the study, so it was left alone. Merge --patch into it.")
    with writing(path):
        path.write_bytes(export.config_after.encode())  # in place, so that its mode, owner and links stay
    return path


def write_best(export: Export, path: Path) -> None:
    """In another folder than the user's config, it names its bases by absolute path."""
    text = export.best
    if export.config_path:
        original = Path(export.config_path)
        if path.exists() and original.exists() and path.samefile(original):
            raise BadInputError(f"{path} is your own config. To change it in place, use --apply.")
        if path.resolve().parent != original.resolve().parent:
            text = _relocated(export)
    with writing(path):
        path.write_bytes(text.encode())


def _relocated(export: Export) -> str:
    if export.config_path is None:
        return export.best
    return configs.parse(export.best, Path(export.config_path)).rewrite({}, relocated=True)


def command_for(export: Export, copy: Path | None, best: Path) -> str | None:
    """A command that trains the recipe as the files stand now, if there is one."""
    if copy is None and is_applied(export):
        return export.command
    is_json = Path(export.config_path or "").suffix.lower() == ".json"  # a trainer may go by the suffix
    if copy is None and (is_json or not best.is_file() or _relocated(export) != export.best):
        return None
    return command_line(export.argv, export.env, str((copy or best).absolute()))


def put_kit(export: Export, folder: Path) -> Path:
    """The kit reads recipe.json inside its own copy."""
    if not folder.is_dir():
        raise BadInputError(f"--kit: there is no folder {folder}. Name the one that holds your training script.")
    copy = folder / KIT.name
    if copy.resolve() == KIT:
        raise BadInputError(f"--kit: {folder} is autotune's own. Name the folder that holds your training script.")
    recipe = {knob: value for knob, value in export.recipe.to_json().items() if value is not None}
    with writing(copy):
        shutil.copytree(KIT, copy, ignore=LEFT_BEHIND, dirs_exist_ok=True)
        (copy / "recipe.json").write_bytes(json.dumps(recipe, indent=2).encode() + b"\n")
    return copy
