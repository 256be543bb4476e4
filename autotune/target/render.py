"""A plan, rendered into all that a worker needs to run it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from autotune.target.arguments import add_args, fill_command
from autotune.target.target import Target
from autotune.values.layout import TrialFolder
from autotune.values.placeholders import fill
from autotune.values.recipe import SEED
from autotune.values.spec import TrialSpec
from autotune.values.trial import Plan


def render_trial(target: Target, number: int, plan: Plan, folder: TrialFolder) -> TrialSpec:
    folder = TrialFolder(folder.path.absolute())
    trial, config = target.file.trial, target.config
    paths = {"dir": folder.path, "out": folder.out}
    draft = target.trial_job(plan.recipe, plan.seed)
    if plan.from_checkpoint:
        draft.argv = add_args(draft.argv, target.checkpoint_args)
    files, config_name = {}, None
    if config:
        config_name = _config_name(config.path.name, folder)
        files[config_name] = config.rewrite(filled(draft.keys, paths), relocated=True)
    recipe = {**trial.start, **plan.recipe, **({} if plan.seed is None else {SEED: plan.seed})}
    seed = {SEED: target.own_seed if plan.seed is None else plan.seed}
    env = filled(draft.env, seed) | {
        "AUTOTUNE_RECIPE": json.dumps(filled({k: v for k, v in recipe.items() if v is not None}, paths))
    }
    if plan.probe:
        env["AUTOTUNE_PROBE"] = "1"
    known = {**seed, **paths}
    if config and config_name:  # a file that we cannot read may name others by relative path, so it stays in place
        known["config"] = folder.path / config_name if config.has_keys else config.path
    evaluation = target.evaluation
    return TrialSpec(
        number=number,
        plan=plan,
        folder=folder.path,
        argv=fill_command(draft.argv, known),
        workdir=target.workdir,
        reference=target.reference,
        request=target.request,
        env=env,
        files=files,
        config_name=config_name,
        steps=target.steps,
        patterns=target.patterns,
        log_format=target.log_format,
        log_files=tuple(trial.log.files),
        wait_for_all=trial.wait == "all",
        evaluation=evaluation and replace(evaluation, argv=fill_command(evaluation.argv, known)),
        refusals=target.stack.refusals if target.stack else (),
        cleanup=target.cleanup,
        min_free_gb=target.file.budget.min_free_gb,
        hang_minutes=trial.hang_minutes,
    )


def _config_name(name: str, folder: TrialFolder) -> str:
    """The user's own name, which some trainers read, unless the folder uses it."""
    ours = (folder.out, folder.log, folder.command, folder.events, folder.outcome, folder.curve)
    return f"config-{name}" if folder.path / name in ours else name


def filled(value: Any, placeholders: Mapping[str, object]) -> Any:
    """With the placeholders filled in every text inside it."""
    if isinstance(value, Mapping):
        return {key: filled(item, placeholders) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(filled(item, placeholders) for item in value)
    return fill(value, placeholders) if isinstance(value, str) else value
