"""The command line that trains a recipe, for a shell in the trainer's working directory."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

from autotune.core.layout import KIT
from autotune.core.placeholders import fill
from autotune.core.secrets import shell_word
from autotune.core.snapshot import Export
from autotune.export.secrets import from_shell
from autotune.export.write import is_applied, relocated_best
from autotune.target.arguments import fill_command
from autotune.target.render import KIT_RECIPE


def command_line(export: Export, config: Path | None = None) -> str:
    """It names the user's own config, unless it is given another."""
    own, workdir = Path(export.config_path or ""), Path(export.workdir)
    values = {"config": config or (own.relative_to(workdir) if own.is_relative_to(workdir) else own)}
    inherited = (name for name, text in export.env if text.endswith(from_shell(name)))
    names = {from_shell(name): name for name in (*export.secret_names, *inherited)}
    variables = [f"{name}={shell_word(fill(text, values), names)}" for name, text in export.env]
    attach = ("autotune", "exec", str(export.folder), "--") if export.attached else ()
    return " ".join([*variables, *(shell_word(word, names) for word in (*attach, *fill_command(export.argv, values)))])


def command_for(export: Export, copy: Path | None, best: Path) -> str | None:
    """A command that trains the recipe as the files stand now, if there is one."""
    if export.uses_kit and not export.attached:
        own = dict(export.env) | kit_variables(export)
        path = f"{KIT}:{own.get('PYTHONPATH', from_shell('PYTHONPATH'))}"
        export = replace(export, env=tuple((own | {"PYTHONPATH": path}).items()))
    if copy is None and is_applied(export):
        return command_line(export)
    is_json = Path(export.config_path or "").suffix.lower() == ".json"  # a trainer may go by the suffix
    if copy is None and (is_json or not best.is_file() or relocated_best(export) != export.best):
        return None
    return command_line(export, (copy or best).absolute())


def kit_variables(export: Export) -> dict[str, str]:
    if export.uses_kit and export.changes is None:  # an older study stored the recipe alone
        return {KIT_RECIPE: json.dumps(export.recipe.to_json())}
    return {name: text for name, text in export.env if name == KIT_RECIPE}


def in_process(export: Export) -> set[str]:
    """The knobs that reach the trainer through attach or the kit."""
    return {*export.attached, *json.loads(kit_variables(export).get(KIT_RECIPE, "{}"))}
