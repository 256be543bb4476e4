"""A recipe, rendered into the job that means it. Trials and the export share this, so they cannot differ."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.commands import flag_script
from autotune.commands.flags import add_args, fill_command
from autotune.core.layout import TrialFolder
from autotune.core.placeholders import fill
from autotune.core.recipe import SEED, Recipe
from autotune.core.reference import WINDOW_START
from autotune.core.spec import EMULATE, LaunchSpec, ReadSpec, Resumption, StopSpec, TrialSpec
from autotune.core.trial import Plan, Purpose
from autotune.target.bindings import Draft
from autotune.target.target import Target

KIT_RECIPE = "AUTOTUNE_RECIPE"


def render_job(target: Target, recipe: Recipe, seed: int | None = None, *, isolated: bool = False) -> Draft:
    """The job with this recipe. Only a trial is `isolated`: it writes to `{out}`, and resumes from nothing."""
    wiring, values = target.wiring, target.overrides(recipe)
    if not isolated:  # A path that only sends output aside stays out of the config, but a flag may be required.
        values = {knob: value for knob, value in values.items() if knob in recipe or _has_no_key(target, knob)}
    seeded = {} if seed is None else {SEED: seed}
    draft = wiring.write(values | seeded, isolated=isolated)
    if isolated or (wiring.by_kit and values):  # In a trial, any script may ask the kit for any knob.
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


def render_trial(target: Target, number: int, plan: Plan, folder: TrialFolder) -> TrialSpec:
    folder, trial, stack = TrialFolder(folder.path.absolute()), target.file.trial, target.stack
    draft = render_job(target, plan.recipe, plan.seed, isolated=True)
    if plan.from_checkpoint or target.reference.window:
        draft.argv = add_args(draft.argv, target.checkpoint_args)
    launch = _launch(target, plan, folder, draft)
    read = ReadSpec(target.patterns, target.log_format, tuple(trial.log.files), stack.refusals if stack else ())
    stop = StopSpec(
        wait_for_all=trial.wait == "all",
        hang_minutes=trial.hang_minutes,
        must_continue=bool(target.reference.window) and WINDOW_START not in target.file.accept,
        needs_hooks=target.awaits_start and all(knob in target.wiring.attached for knob in target.space),
    )
    spec = TrialSpec(number, plan, target.reference, launch, read, stop, target.steps, target.cleanup)
    if not (resume := target.resume or (stack and stack.resume_for(draft))):
        return spec
    draft.update(resume.settings)
    draft.argv = add_args(draft.argv, resume.args)
    job = _launch(target, plan, folder, draft)
    going_on = Resumption(resume.checkpoint, job.argv, job.env, job.files)
    return replace(spec, resume=replace(going_on, shared_state=resume.shared_state, last_line=resume.last_line))


def _launch(target: Target, plan: Plan, folder: TrialFolder, draft: Draft) -> LaunchSpec:
    trial, config, evaluation = target.file.trial, target.config, target.evaluation
    # `{checkpoint}` is left for the worker, which looks for the newest one.
    paths = {"dir": folder.path, "out": folder.out, "checkpoint": folder.out / "{checkpoint}"}
    known: dict[str, object] = {SEED: target.own_seed if plan.seed is None else plan.seed, **paths}
    env, files = variables_of(draft, known), {}
    if isinstance(config, flag_script.FlagScript):  # A launch script's copy takes the trial's port and cards.
        out, in_bash = None if trial.log.files else folder.out, Path(target.job.argv[0]).name == "bash"
        config = flag_script.isolated(config, target.job.training, out, in_bash=in_bash)
        env = flag_script.VARIABLES | env
    if config:
        name = _config_name(config.path.name, folder)
        files[name] = config.rewrite(filled(draft.keys, paths), relocated=True)
        # A file that we cannot read may name others by relative path, so it is used where it lies.
        known["config"] = folder.path / name if config.has_keys else config.path
    env |= ({"AUTOTUNE_PROBE": "1"} if plan.probe else {}) | ({EMULATE: trial.emulate} if trial.emulate else {})
    argv = fill_command(draft.argv, known)
    del known["checkpoint"]  # The worker gives the evaluation's command a whole path.
    return LaunchSpec(
        folder.path,
        argv,
        target.workdir,
        target.request,
        env,
        files,
        config_name=next(iter(files), None),
        seed=plan.seed or 0,
        attach=Recipe(draft.attached) if trial.attach else None,
        evaluation=evaluation and replace(evaluation, argv=fill_command(evaluation.argv, known)),
        secrets=target.secrets,
        inputs=(target.path, *target.reference_logs, *([config.path] if config else [])),
        min_free_gb=target.file.budget.min_free_gb,
        driver_host=os.uname().nodename,
    )


def render_baseline(target: Target, number: int, folder: TrialFolder) -> TrialSpec:
    """The user's job with no change, for the checks that come before any trial."""
    return render_trial(target, number, Plan(target.start, None, Purpose.BASELINE, ""), folder)


def _config_name(name: str, folder: TrialFolder) -> str:
    """The copy keeps the config's name, which some trainers read, unless one of the trial's own files has it."""
    return f"config-{name}" if folder.path / name in vars(folder).values() else name


def filled(value: Any, placeholders: Mapping[str, object]) -> Any:
    """The value, with the placeholders filled in every text inside it."""
    if isinstance(value, Mapping):
        return {key: filled(item, placeholders) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(filled(item, placeholders) for item in value)
    return fill(value, placeholders) if isinstance(value, str) else value
