"""Put an exported recipe into the user's repo."""

from __future__ import annotations

import json
import keyword
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from autotune import configs
from autotune.configs.tree import read_text
from autotune.core.errors import BadInputError
from autotune.core.files import write_user_file, writing
from autotune.core.layout import KIT
from autotune.core.snapshot import Export
from autotune.export.config import best_text, config_texts, is_applied
from autotune.export.hook import hook_source
from autotune.export.patch import PLACEHOLDER
from autotune.export.source import FileEdit, own_pins, source_edits, trainer_knobs

_KIT_PACKAGE = KIT / "autotune_kit"
# Only autotune starts these parts of the kit, from its own copy.
_NOT_EXPORTED = ("_watch", "_compare", "_step", "_emulate", "_self_test.py")


def apply(export: Export) -> list[Path]:
    """Writes the recipe into the user's config and source, and returns the files that changed.

    Every file is checked before any is written, and a write that fails undoes those before it.
    """
    if export.config_path is None and not own_pins(export):
        other = "--hook" if export.attached else "--kit"
        raise BadInputError(
            "--apply writes only config values, and lines or functions of your own in fp32_ops. "
            f"This recipe has neither. Use {other}, or --command."
        )
    edits = source_edits(export)
    if not is_applied(export):
        path, (before, after) = Path(str(export.config_path)), config_texts(export)
        if read_text(path) != before:
            raise BadInputError(f"{path} has changed since the study, so it was left alone. Merge --patch into it.")
        if len(PLACEHOLDER.findall(after)) > len(PLACEHOLDER.findall(before)):
            raise BadInputError(
                f"The recipe puts a secret into {path}, and no secret is stored. Merge --patch by hand."
            )
        edits.append(FileEdit(path, path.read_bytes(), after.encode(errors="surrogateescape")))
    with ExitStack() as undo:
        for edit in edits:
            write_user_file(edit.path, edit.after)
            undo.callback(partial(write_user_file, edit.path, edit.before) if edit.before else edit.path.unlink)
        undo.pop_all()
    return [edit.path for edit in edits]


def write_best(export: Export, path: Path) -> None:
    """In another folder than the user's config, the copy names its bases by absolute path."""
    original = Path(export.config_path or "")
    if original.is_file() and path.exists() and path.samefile(original):
        raise BadInputError(f"{path} is your own config. To change it in place, use --apply.")
    text = best_text(export, relocated=path.resolve().parent != original.resolve().parent)
    if original.is_file() and (path.is_file() or not path.exists()):
        with writing(path):  # The copy holds the config's secrets, so no more users may read it.
            path.touch(mode=0o666 & original.stat().st_mode | 0o600)
            path.chmod(path.stat().st_mode & (original.stat().st_mode | 0o600))
    write_user_file(path, text)


def write_hook(export: Export, path: Path) -> None:
    if not (export.attached and export.observed):
        other = "--kit" if export.uses_kit else "--apply or --command" if export.patch else "--command"
        raise BadInputError(f"--hook: attach applies none of this recipe, so it needs no hook file. Use {other}.")
    if path.suffix != ".py" or not path.stem.isidentifier() or keyword.iskeyword(path.stem):
        raise BadInputError(f"--hook: a script could not import {path.name}. Choose a name such as fp16_fix.py.")
    knobs = trainer_knobs(export)
    if not knobs:
        raise BadInputError("--hook: your source holds all of these changes already, so it needs no hook file.")
    text = hook_source(knobs, export.observed, export.coverage)
    with writing(path):
        if path.is_file() and path.read_bytes() not in (b"", text.encode()):  # such as the training script
            raise BadInputError(f"--hook: {path} exists already, and was left alone. Remove it, or name another file.")
    write_user_file(path, text)


def put_kit(export: Export, folder: Path) -> Path:
    """The kit reads recipe.json inside its own copy."""
    if export.attached:
        raise BadInputError("--kit: attach applied this recipe, and your script does not use the kit. Use --hook.")
    if not folder.is_dir():
        raise BadInputError(f"--kit: there is no folder {folder}. Name the one that holds your training script.")
    copy = folder / _KIT_PACKAGE.name
    if copy.resolve() == _KIT_PACKAGE:
        raise BadInputError(f"--kit: {folder} is autotune's own. Name the folder that holds your training script.")
    for source in sorted(_KIT_PACKAGE.rglob("*")):
        name = source.relative_to(_KIT_PACKAGE)
        if source.suffix in (".py", ".typed") and name.parts[0] not in _NOT_EXPORTED:
            path = copy / name
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                (path.with_suffix("") / "__init__.py").unlink(missing_ok=True)  # An older copy's package would hide it.
            write_user_file(path, source.read_bytes())
    path = copy / "recipe.json"
    # The study began from an earlier export's values, so the script's own are not those that it confirmed.
    earlier = configs.load(path).data if path.is_file() else {}
    knobs = {*(export.recipe if export.changes is None else export.changes), *earlier}
    recipe = {knob: value for knob, value in export.recipe.to_json().items() if knob in knobs and value is not None}
    write_user_file(path, json.dumps(recipe, indent=2) + "\n")
    return copy
