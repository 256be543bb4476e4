"""The command line that trains a recipe, for a shell in the trainer's working directory."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from autotune.commands.flags import fill_command
from autotune.core.layout import KIT
from autotune.core.placeholders import fill
from autotune.core.secrets import secrets_in, shell_word
from autotune.core.snapshot import Export
from autotune.export.config import best_text, is_applied, is_json
from autotune.export.patch import replaced
from autotune.target.render import KIT_RECIPE


def command_line(export: Export, config: Path | None = None) -> str:
    """The command names the user's own config, unless it is given another."""
    own, workdir = Path(export.config_path or ""), Path(export.workdir)
    values = {"config": config or (own.relative_to(workdir) if own.is_relative_to(workdir) else own)}
    inherited = (name for name, text in export.env if text.endswith(_from_shell(name)))
    names = {_from_shell(name): name for name in (*export.secret_names, *inherited)}
    variables = [f"{name}={shell_word(fill(text, values), names)}" for name, text in export.env]
    attach = ("autotune", "exec", str(export.folder), "--") if export.attached else ()
    return " ".join([*variables, *(shell_word(word, names) for word in (*attach, *fill_command(export.argv, values)))])


def command_for(export: Export, copy: Path | None, best: Path) -> str | None:
    """Returns a command that trains the recipe as the files stand now, if there is one."""
    if export.uses_kit and not export.attached:
        own = dict(export.env) | kit_variables(export)
        path = f"{KIT}:{own.get('PYTHONPATH', _from_shell('PYTHONPATH'))}"
        export = replace(export, env=tuple((own | {"PYTHONPATH": path}).items()))
    if copy is None and is_applied(export):
        return command_line(export)
    if copy is None and (
        is_json(export) or not best.is_file() or best_text(export, relocated=True) != best_text(export)
    ):
        return None  # A trainer may choose its parser by the suffix, and finds a base from the config's own folder.
    return command_line(export, (copy or best).absolute())


def kit_variables(export: Export) -> dict[str, str]:
    if export.uses_kit and export.changes is None:  # An older study stored the recipe alone.
        return {KIT_RECIPE: json.dumps(export.recipe.to_json())}
    return {name: text for name, text in export.env if name == KIT_RECIPE}


def in_process(export: Export) -> set[str]:
    """Returns the knobs that reach the trainer through attach or the kit."""
    return {*export.attached, *json.loads(kit_variables(export).get(KIT_RECIPE, "{}"))}


def with_secrets_from_shell(export: Export, secrets: Mapping[str, str]) -> Export:
    """Puts `${NAME}` in the place of each secret in the command. `secrets` gives each the name of a variable."""
    env = dict(export.env)
    whole = [name for name, text in env.items() if secrets_in({name: text})]
    words = [*export.argv, *(text for name, text in env.items() if name not in whole)]
    names: dict[str, str] = {}
    for secret, name in secrets.items():
        if any(secret in word for word in words):
            is_taken = name in names.values() or env.get(name, secret) != secret
            names[secret] = f"{name}_{len(names) + 2}" if is_taken else name
    references = {secret: _from_shell(name) for secret, name in names.items()}
    return replace(
        export,
        argv=tuple(replaced(word, references) for word in export.argv),
        env=tuple((name, _from_shell(name) if name in whole else replaced(env[name], references)) for name in env),
        secret_names=tuple(dict.fromkeys((*whole, *names.values()))),
    )


def _from_shell(name: str) -> str:
    return f"${{{name}}}"
