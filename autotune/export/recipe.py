"""Makes the `Export` that a study stores, and fits a stored one to where its project is today."""

from __future__ import annotations

import difflib
import json
import os
import shlex
from dataclasses import replace
from pathlib import Path

from autotune.commands.flags import fill_command, flag_groups
from autotune.core.errors import BadInputError
from autotune.core.layout import RunFolder
from autotune.core.recipe import SEED, Recipe, show_value
from autotune.core.secrets import redact
from autotune.core.snapshot import Export
from autotune.export.command import with_secrets_from_shell
from autotune.export.config import config_digest
from autotune.export.patch import masked, patch_of
from autotune.target import Target
from autotune.target.bindings import Draft
from autotune.target.render import filled, render_job, variables_of

_OUTPUT_FOLDER = "output"  # what {out} and {dir} become in a command that is run by hand
_PORT = 29500


def build_export(target: Target, recipe: Recipe, folder: Path) -> Export:
    """The user's seed and output folder stay as they are: only trials are seeded and sent elsewhere."""
    recipe, config, by_hand = target.start | recipe, target.config, _by_hand(target)
    changes, draft = Recipe(recipe.changes_from(target.start)), render_job(target, recipe)
    trainer, secrets = str(target.job.training.trainer or ""), target.secrets
    export = Export(
        recipe=recipe,
        changes=changes,
        elsewhere=tuple(redact(line, secrets) for line in _elsewhere(target, changes, draft)),
        argv=fill_command(draft.argv, by_hand),
        env=tuple(variables_of(draft, by_hand).items()),
        attached=Recipe(draft.attached),
        observed=target.observed,
        uses_kit=target.uses_kit,
        workdir=str(target.workdir),
        script=str(target.workdir / trainer) if trainer.endswith(".py") else None,
        folder=os.path.normpath(folder.absolute()),
        window=target.reference.window,
        emulated=target.file.trial.emulate,
    )
    if config:
        before, after = (masked(text, secrets) for text in (config.text, config.rewrite(filled(draft.keys, by_hand))))
        patch, digest = patch_of(before, after, config.path, target.workdir), config_digest(config.text)
        export = replace(export, config_path=str(config.path), config_digest=digest, patch=patch)
    return with_secrets_from_shell(export, secrets)


def open_export(stored: Export, folder: RunFolder) -> Export:
    """Returns the export with the paths of the project that `folder` is in now."""
    now = os.path.normpath(folder.path.absolute())
    if stored.folder in (None, now):
        return replace(stored, folder=now)

    def followed(path: str | None) -> str | None:
        beside = Path(os.path.normpath(Path(now, os.path.relpath(path, stored.folder)))) if path else None
        return str(beside) if beside and beside.exists() else path

    config, script = followed(stored.config_path), followed(stored.script)
    has_moved = (config, script) != (stored.config_path, stored.script)  # Otherwise the run folder has moved alone.
    workdir = str(followed(stored.workdir)) if has_moved else stored.workdir
    return replace(stored, folder=now, config_path=config, script=script, workdir=workdir)


def require_own_config(stored: Export, folder: RunFolder) -> None:
    """A copy of a study must not edit the original's config or source."""
    today = open_export(stored, folder)
    original, config = (each.config_path or each.script or each.workdir for each in (stored, today))
    if not (stored.folder and original and RunFolder(Path(stored.folder)).manifest.exists()):
        return
    if not folder.path.samefile(stored.folder) and Path(config).resolve() == Path(original).resolve():
        raise BadInputError(
            f"{folder.path} is a copy of {stored.folder}, and {config} belongs to the original, so it was left alone. "
            "Run --apply on the original, or use --patch."
        )


def _by_hand(target: Target) -> dict[str, object]:
    request = target.request
    values: dict[str, object] = {
        "out": _OUTPUT_FOLDER,
        "dir": _OUTPUT_FOLDER,
        "devices": f"{request.resources[request.device]:g}",
        "port": _PORT,
        SEED: target.own_seed,
    }
    if request.nodes == 1:  # On several nodes these differ, and stay for the user to fill in.
        values |= {"node_rank": 0, "master_addr": "127.0.0.1"}
    return values


def _elsewhere(target: Target, changes: Recipe, draft: Draft) -> tuple[str, ...]:
    """Describes the changes that no config value carries."""
    wiring, plain = target.wiring, render_job(target, target.start)
    lines = [
        {"insert": f"add {new}", "delete": f"remove {old}"}.get(tag, f"use {new} in place of {old}")
        for tag, old, new in _differences(flag_groups(plain.argv), flag_groups(draft.argv))
    ]
    for name in {**plain.env, **draft.env}:
        if plain.env.get(name) != draft.env.get(name):
            lines.append(f"set {name}={shlex.quote(draft.env[name])}" if name in draft.env else f"unset {name}")
    if wiring.by_kit and target.config:
        lines += [
            f"{knob}: {show_value(value)}, through the kit (autotune export --kit)"
            for knob, value in changes.items()
            if knob not in wiring.bindings
        ]
    lines += [
        f"{knob}: {show_value(value)}, inside the trainer (autotune export --hook, or autotune exec)"
        for knob, value in draft.attached.items()
    ]
    return tuple(line if line.isprintable() else json.dumps(line) for line in lines)


def _differences(old: list[str], new: list[str]) -> list[tuple[str, str, str]]:
    opcodes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    return [(tag, " ".join(old[a:b]), " ".join(new[c:d])) for tag, a, b, c, d in opcodes if tag != "equal"]
