"""A recipe in the forms that a user's repo takes: best.yaml, a patch and a command line."""

from __future__ import annotations

import difflib
import json
import os
import re
import shlex
from pathlib import Path

from autotune.configs.splice import flow_text, line_end
from autotune.configs.tree import BOM
from autotune.target import Target
from autotune.target.arguments import fill_command, flag_groups
from autotune.target.knobs import Draft
from autotune.target.render import filled
from autotune.values.placeholders import fill
from autotune.values.recipe import SEED, Recipe, show_value
from autotune.values.secrets import secrets_in
from autotune.values.snapshot import Export

OUTPUT_FOLDER = "output"  # what {out} and {dir} become in a command that is run by hand
_PORT = 29500


def export(target: Target, recipe: Recipe) -> Export:
    """The user's seed and output folder stay as they are: only trials are seeded and sent elsewhere."""
    recipe, config = target.start | recipe, target.config
    by_hand = _by_hand(target)
    changes = {knob: value for knob, value in target.departures(recipe).items() if _belongs(target, recipe, knob)}
    draft = target.wiring.write(changes, isolated=False)
    elsewhere = _elsewhere(target, recipe, draft)
    if config is None:
        before = after = ""
        body = "".join(f"{flow_text(k)}: {flow_text(v)}\n" for k, v in recipe.items() if v is not None) or "{}\n"
    else:
        before, after = config.text, config.rewrite(filled(draft.keys, by_hand))
        body = after
    argv = fill_command(draft.argv, by_hand)
    # An export is stored in study.json and shown in the report, so a secret is left to the user's shell.
    env = tuple(
        (name, _from_shell(name) if secrets_in({name: text}) else text)
        for name, text in filled(draft.env, by_hand).items()
    )
    return Export(
        recipe=recipe,
        best=body if config and config.is_json else _with_header(body, elsewhere),  # JSON has no comments
        command=command_line(argv, env, _seen_from(target.workdir, config.path) if config else ""),
        patch=_patch(before, after, _name_in_repo(config.path, target.workdir)) if config else "",
        config_path=str(config.path) if config else None,
        workdir=str(target.workdir),
        uses_kit=target.uses_kit,
        config_before=before,
        config_after=after,
        elsewhere=elsewhere,
        argv=argv,
        env=env,
        script=next((str(target.workdir / word) for word in target.argv if word.endswith(".py")), None),
    )


def _belongs(target: Target, recipe: Recipe, knob: str) -> bool:
    """A path that only sends a trial's output aside stays out of the config. A flag may be required, so it stays."""
    binding = target.wiring.bindings.get(knob)
    return knob in recipe or bool(binding and not binding.keys)


def _by_hand(target: Target) -> dict[str, object]:
    request = target.request
    values: dict[str, object] = {
        "out": OUTPUT_FOLDER,
        "dir": OUTPUT_FOLDER,
        "devices": f"{request.resources[request.device]:g}",
        "port": _PORT,
        SEED: target.own_seed,
    }
    if request.nodes == 1:  # on several nodes they differ, and stay for the user to fill in
        values |= {"node_rank": 0, "master_addr": "127.0.0.1"}
    return values


def _seen_from(workdir: Path, path: Path) -> str:
    return str(path.relative_to(workdir) if path.is_relative_to(workdir) else path)


def _from_shell(name: str) -> str:
    return f"${{{name}}}"


def command_line(argv: tuple[str, ...], env: tuple[tuple[str, str], ...], config: str) -> str:
    """For a shell in the trainer's working directory."""
    variables = [
        f'{name}="{text}"' if text == _from_shell(name) else f"{name}={shlex.quote(fill(text, {'config': config}))}"
        for name, text in env
    ]
    return " ".join([*variables, shlex.join(fill_command(argv, {"config": config}))])


def _elsewhere(target: Target, recipe: Recipe, draft: Draft) -> tuple[str, ...]:
    """The changes that no config value carries."""
    wiring = target.wiring
    plain = wiring.write(
        {knob: value for knob, value in target.departures(target.start).items() if _belongs(target, recipe, knob)},
        isolated=False,
    )
    lines = []
    for tag, old, new in _differences(flag_groups(plain.argv), flag_groups(draft.argv)):
        lines.append({"insert": f"add {new}", "delete": f"remove {old}"}.get(tag, f"use {new} in place of {old}"))
    for name in {**plain.env, **draft.env}:
        if plain.env.get(name) != draft.env.get(name):
            lines.append(f"set {name}={shlex.quote(draft.env[name])}" if name in draft.env else f"unset {name}")
    if wiring.by_kit and target.config:
        lines += [
            f"{knob}: {show_value(value)}, through the kit (autotune export --kit)"
            for knob, value in recipe.changes_from(target.start).items()
            if knob not in wiring.bindings
        ]
    return tuple(line if line.isprintable() else json.dumps(line) for line in lines)


def _differences(old: list[str], new: list[str]) -> list[tuple[str, str, str]]:
    opcodes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    return [(tag, " ".join(old[a:b]), " ".join(new[c:d])) for tag, a, b, c, d in opcodes if tag != "equal"]


def _with_header(text: str, elsewhere: tuple[str, ...]) -> str:
    if not elsewhere:
        return text
    lines = ["# This recipe also changes how training is started:", *(f"#   {line}" for line in elsewhere)]
    lead = "".join(re.findall(rf"\A{BOM}?(?:#!.*\n)?", text))  # these must stay first
    return lead + "".join(line + line_end(text) for line in lines) + text[len(lead) :]


def _name_in_repo(path: Path, workdir: Path) -> str:
    """`git apply` takes paths from the top of the repo. Outside one, they are from where the command runs."""
    path = path.resolve()
    top = next((folder for folder in path.parents if os.path.lexists(folder / ".git")), workdir.resolve())
    return path.relative_to(top).as_posix() if path.is_relative_to(top) else path.name


def _patch(before: str, after: str, name: str) -> str:
    if before == after:
        return ""
    old, new = (json.dumps(f"{side}/{name}", ensure_ascii=False) if re.search(r'["\\]', name) else f"{side}/{name}"
                for side in "ab")  # fmt: skip
    tab = "\t" if " " in name else ""  # ends a name that has spaces
    lines = difflib.unified_diff(_lines(before), _lines(after), old + tab, new + tab)
    hunks = "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
    return f"diff --git {old} {new}\n{hunks}"


def _lines(text: str) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", text)  # as git splits them, unlike str.splitlines
