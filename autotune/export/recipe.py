"""A recipe in the forms that a user's repo takes."""

from __future__ import annotations

import difflib
import json
import os
import re
import shlex
from dataclasses import replace
from pathlib import Path

from autotune.configs.splice import flow_text, line_end
from autotune.configs.tree import BOM
from autotune.core.recipe import SEED, Recipe, show_value
from autotune.core.snapshot import Export
from autotune.export.command import command_line
from autotune.export.patch import patch_of
from autotune.export.secrets import without_secrets
from autotune.target import Target
from autotune.target.arguments import fill_command, flag_groups
from autotune.target.bindings import Draft
from autotune.target.render import filled, render_job, variables_of

_OUTPUT_FOLDER = "output"  # what {out} and {dir} become in a command that is run by hand
_PORT = 29500


def build_export(target: Target, recipe: Recipe, folder: Path) -> Export:
    """The user's seed and output folder stay as they are: only trials are seeded and sent elsewhere."""
    recipe, config, by_hand = target.start | recipe, target.config, _by_hand(target)
    changes, draft = Recipe(recipe.changes_from(target.start)), render_job(target, recipe)
    trainer = str(target.wiring.job.training.trainer or "")
    elsewhere = _elsewhere(target, changes, draft)
    if config is None:
        before = after = ""
        body = "".join(f"{flow_text(k)}: {flow_text(v)}\n" for k, v in changes.items() if v is not None) or "{}\n"
    else:
        before, after = config.text, config.rewrite(filled(draft.keys, by_hand))
        body = after
    export = Export(
        recipe=recipe,
        changes=changes,
        best=body,
        command="",
        patch=patch_of(before, after, config.path, target.workdir) if config else "",
        config_path=str(config.path) if config else None,
        config_before=before,
        config_after=after,
        elsewhere=elsewhere,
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
    if not (config and config.is_json):  # JSON has no comments
        export = replace(export, best=_with_header(export))
    export = without_secrets(export, target.secrets)
    return replace(export, command=command_line(export))


def _by_hand(target: Target) -> dict[str, object]:
    request = target.request
    values: dict[str, object] = {
        "out": _OUTPUT_FOLDER,
        "dir": _OUTPUT_FOLDER,
        "devices": f"{request.resources[request.device]:g}",
        "port": _PORT,
        SEED: target.own_seed,
    }
    if request.nodes == 1:  # on several nodes they differ, and stay for the user to fill in
        values |= {"node_rank": 0, "master_addr": "127.0.0.1"}
    return values


def _elsewhere(target: Target, changes: Recipe, draft: Draft) -> tuple[str, ...]:
    """The changes that no config value carries."""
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


def _with_header(export: Export) -> str:
    text, lines = export.best, [f"# {export.coverage}"] if export.coverage else []
    if export.elsewhere:
        lines += ["# This recipe also changes how training is started:", *(f"#   {line}" for line in export.elsewhere)]
    lead = "".join(re.findall(rf"\A{BOM}?(?:#!.*\n)?", text))  # these must stay first
    return lead + "".join(line + line_end(text) for line in lines) + text[len(lead) :]
