"""A recipe, rendered into the job that means it. Trials and the export share this, so they cannot differ."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from autotune.commands.flags import add_args
from autotune.core.layout import TrialFolder
from autotune.core.placeholders import fill
from autotune.core.recipe import SEED, Recipe
from autotune.core.reference import WINDOW_START
from autotune.core.spec import EMULATE, LaunchSpec, ReadSpec, Resumption, StopSpec, TrialSpec
from autotune.core.trial import Plan, Purpose
from autotune.stacks.stack import Resume
from autotune.target.arguments import fill_command
from autotune.target.bindings import Draft
from autotune.target.target import Target

KIT_RECIPE = "AUTOTUNE_RECIPE"


def render_job(target: Target, recipe: Recipe, seed: int | None = None, *, isolated: bool = False) -> Draft:
    """Only a trial is `isolated`: its output goes to `{out}`, and it resumes from nothing."""
    wiring, values = target.wiring, target.overrides(recipe)
    if not isolated:  # a path that only sends output aside stays out of the config. A flag may be required
        values = {knob: value for knob, value in values.items() if knob in recipe or _has_no_key(target, knob)}
    seeded = {} if seed is None else {SEED: seed}
    draft = wiring.write(values | seeded, isolated=isolated)
    if isolated or (wiring.by_kit and values):  # in a trial any script may ask the kit, and for any knob
        asked = {**target.file.trial.start, **recipe, **seeded} if isolated else values
        draft.kit_recipe = {k: value for k, value in asked.items() if value is not None and k not in wiring.attached}
    return draft


def _has_no_key(target: Target, knob: str) -> bool:
    binding = target.wiring.bindings.get(knob)
    return target.wiring.by_kit if binding is None else not binding.keys


def variables_of(draft: Draft, placeholders: Mapping[str, object]) -> dict[str, str]:
    env: dict[str, str] = filled(draft.env, placeholders)
    if draft.kit_recipe is not None:
        env[KIT_RECIPE] = json.dumps(filled(draft.kit_recipe, placeholders))
    return env


@dataclass(frozen=True)
class _TrialJob:
    argv: tuple[str, ...]
    env: dict[str, str]
    files: dict[str, str]
    config_name: str | None
    placeholders: dict[str, object]


def _trial_draft(target: Target, plan: Plan) -> Draft:
    draft = render_job(target, plan.recipe, plan.seed, isolated=True)
    if plan.from_checkpoint or target.reference.window:
        draft.argv = add_args(draft.argv, target.checkpoint_args)
    return draft


def _render_files(target: Target, plan: Plan, folder: TrialFolder, draft: Draft) -> _TrialJob:
    # The worker fills in which checkpoint, once it has looked.
    paths = {"dir": folder.path, "out": folder.out, "checkpoint": folder.out / "{checkpoint}"}
    config, variables = target.job.config_for_trial(None if target.file.trial.log.files else folder.out)
    draft.env = {**variables, **draft.env}
    files, config_name = {}, None
    if config:
        config_name = _config_name(config.path.name, folder)
        files[config_name] = config.rewrite(filled(draft.keys, paths), relocated=True)
    known: dict[str, object] = {SEED: target.own_seed if plan.seed is None else plan.seed, **paths}
    env = variables_of(draft, known)
    if plan.probe:
        env["AUTOTUNE_PROBE"] = "1"
    if target.file.trial.emulate:
        env[EMULATE] = target.file.trial.emulate
    if config and config_name:  # a file that we cannot read may name others by relative path, so it stays in place
        known["config"] = folder.path / config_name if config.has_keys else config.path
    argv = fill_command(draft.argv, known)
    del known["checkpoint"]
    return _TrialJob(argv, env, files, config_name, known)


def _resumption(target: Target, plan: Plan, folder: TrialFolder, draft: Draft) -> Resumption | None:
    stack = target.stack
    if target.resume:
        preset, draft.argv = Resume(target.resume[0], {}), add_args(draft.argv, target.resume[1])
    elif stack and stack.resume:
        edits = stack.resumed(replace(target.job, argv=draft.argv, env=draft.env), draft.keys)
        if edits is None:
            return None
        preset = stack.resume
        draft.take(edits)
    else:
        return None
    job = _render_files(target, plan, folder, draft)
    return Resumption(
        preset.checkpoint, job.argv, job.env, job.files, shared_state=preset.shared_state, last_line=preset.last_line
    )


def render_trial(target: Target, number: int, plan: Plan, folder: TrialFolder) -> TrialSpec:
    folder, trial = TrialFolder(folder.path.absolute()), target.file.trial
    draft = _trial_draft(target, plan)
    resume = _resumption(target, plan, folder, deepcopy(draft))
    job = _render_files(target, plan, folder, draft)
    evaluation = target.evaluation
    launch = LaunchSpec(
        folder.path,
        job.argv,
        target.workdir,
        target.request,
        job.env,
        job.files,
        job.config_name,
        seed=plan.seed or 0,
        attach=Recipe(draft.attached) if trial.attach else None,
        evaluation=evaluation and replace(evaluation, argv=fill_command(evaluation.argv, job.placeholders)),
        secrets=target.secrets,
        inputs=(target.path, *target.reference_logs, *([target.config.path] if target.config else [])),
        min_free_gb=target.file.budget.min_free_gb,
        driver_host=os.uname().nodename,
    )
    refusals = target.stack.refusals if target.stack else ()
    read = ReadSpec(target.patterns, target.log_format, tuple(trial.log.files), refusals)
    stop = StopSpec(
        wait_for_all=trial.wait == "all",
        hang_minutes=trial.hang_minutes,
        must_continue=bool(target.reference.window) and WINDOW_START not in target.file.accept,
        needs_hooks=target.awaits_start and all(knob in target.wiring.attached for knob in target.space),
    )
    return TrialSpec(number, plan, target.reference, launch, read, stop, target.steps, target.cleanup, resume=resume)


def render_baseline(target: Target, number: int, folder: TrialFolder) -> TrialSpec:
    """The user's job as it is, for a look at it before any trial."""
    return render_trial(target, number, Plan(target.start, None, Purpose.BASELINE, ""), folder)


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
