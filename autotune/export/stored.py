"""A stored export, fitted to the files as they stand today."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from autotune.configs.tree import read_text
from autotune.core.errors import BadInputError
from autotune.core.layout import RunFolder
from autotune.core.snapshot import Export
from autotune.export.command import command_line
from autotune.export.secrets import with_secrets


def open_export(stored: Export, folder: RunFolder) -> Export:
    """With the paths of the project that `folder` is in now, and with its config's secrets."""
    export = _in_todays_project(stored, folder)
    paths = [Path(export.config_path), folder.best] if export.config_path else []
    return with_secrets(export, (read_text(path) for path in paths if path.is_file()))


def require_own_config(stored: Export, folder: RunFolder) -> None:
    """A copy of a study must not edit the original's config or source."""
    today = _in_todays_project(stored, folder)
    original, config = (each.config_path or each.script or each.workdir for each in (stored, today))
    if not (stored.folder and original and RunFolder(Path(stored.folder)).manifest.exists()):
        return
    if not folder.path.samefile(stored.folder) and Path(config).resolve() == Path(original).resolve():
        raise BadInputError(
            f"{folder.path} is a copy of {stored.folder}, and {config} belongs to the original, so it was left alone. "
            "Run --apply on the original, or use --patch."
        )


def _in_todays_project(export: Export, folder: RunFolder) -> Export:
    then, now = export.folder, os.path.normpath(folder.path.absolute())
    if then in (None, now):
        return export

    def followed(path: str | None) -> str | None:
        beside = Path(os.path.normpath(Path(now, os.path.relpath(path, then)))) if path else None
        return str(beside) if beside and beside.exists() else path

    moved = replace(export, folder=now, config_path=followed(export.config_path), script=followed(export.script))
    has_moved = (moved.config_path, moved.script) != (export.config_path, export.script)
    if has_moved:  # Otherwise the run folder has moved alone.
        moved = replace(moved, workdir=followed(export.workdir) or "")
    return replace(moved, command=command_line(moved))
