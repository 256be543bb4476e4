"""From a target file to a `Target`, with every mistake found before a device is used."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from autotune import stacks
from autotune.configs import Config
from autotune.core.errors import BadInputError
from autotune.core.placeholders import PLACEHOLDERS
from autotune.core.recipe import FP32_OPS, SEED, Recipe, Value
from autotune.core.space import Choices, Dimension, Space, Subset
from autotune.core.spec import Evaluation, Request
from autotune.core.trial import History, Plan, Purpose, Trial
from autotune.stacks import Job, Stack
from autotune.target.bindings import same
from autotune.target.check_bindings import check_value, own_values, require_config_in_command, require_knob, wire
from autotune.target.commands import IN_COMMANDS, check_placeholders, cleanup_glob, mentions, split_command, split_words
from autotune.target.lint import lint
from autotune.target.located_yaml import LocatedYaml, suggest
from autotune.target.references import LogSpec, read_reference, tried_outcome
from autotune.target.schema import TargetSection, TrialSection
from autotune.target.spaces import build_space, default_space, find_space
from autotune.target.target import ReferenceSetup, Target

_DEVICES = ("NPU", "GPU", "CPU")


def load_log_spec(path: Path) -> LogSpec:
    """The reference and the log patterns alone: the trainer and its config need not be on this machine."""
    source, file, stack = _open(path)
    return read_reference(source, file, stack.log_format if stack else None)


def load_target(path: Path) -> Target:
    return resolve(*_open(path))


def load_draft(path: Path, text: str) -> Target:
    """As `load_target` would read `text` if it stood at `path`."""
    return resolve(*_open(path, text))


def _open(path: Path, text: str | None = None) -> tuple[LocatedYaml, TargetSection, Stack | None]:
    source = LocatedYaml(path, text)
    if not isinstance(source.data, dict) or not source.data.keys() & TargetSection.model_fields:
        raise source.error((), "this is not a target file, which has reference and trial. `autotune init` writes one.")
    file = source.validated(TargetSection, source.data)
    return source, file, _stack(source, "trial", file.trial.stack)


def resolve(source: LocatedYaml, file: TargetSection, stack: Stack | None) -> Target:
    trial = file.trial
    request = _request(source, trial)
    job = _job(source, trial, stack, request)
    job = replace(job, keeps_resume=bool(file.reference.window) and not trial.from_checkpoint)
    written = find_space(source, file.search, stack, attach=trial.attach)
    lists = written.lists | {knob for knob, value in trial.start.items() if isinstance(value, tuple)}
    has_default_space = trial.attach and file.search is None
    wiring = wire(source, trial, job, stack, lists | {FP32_OPS} if has_default_space else lists)
    own = own_values(source, wiring, trial.start)
    space = (default_space if has_default_space else build_space)(source, written, wiring, own | trial.start)
    own |= {knob: () for knob, kind in space.items() if isinstance(kind, Subset) and knob in wiring.bindings
            and own[knob] is None}  # fmt: skip
    require_config_in_command(source, wiring, space)
    for glob in trial.log.files:
        check_placeholders(source, ("trial", "log", "files"), glob, IN_COMMANDS)
    checkpoint = trial.from_checkpoint
    _check_lengths(source, file)
    where = source.folder / source.path.name
    target = Target(
        path=where,
        name=file.name or (where.parent.name if where.stem == "target" else "") or where.stem,
        file=file,
        reference_setup=_reference_setup(source, file),
        wiring=wiring,
        own=own,
        start=_start(own | trial.start, space),
        space=space,
        awaits_start=bool(wiring.in_process),
        request=request,
        evaluation=_evaluation(source, file),
        checkpoint_args=tuple(
            split_words(source, ("trial", "from_checkpoint", "args"), checkpoint.args) if checkpoint else ()
        ),
        resume=_resume(source, trial),
        cleanup=tuple(cleanup_glob(source, ("trial", "cleanup"), glob) for glob in trial.cleanup),
        log_spec=read_reference(source, file, stack.log_format if stack else None),  # last: logs can be long
    )
    tried = _tried(source, target)
    lint(source, target)
    return replace(target, tried=tried, notes=(*source.notes, *(stack.isolate(job).notes if stack else ())))


def _check_lengths(source: LocatedYaml, file: TargetSection) -> None:
    window, checkpoint, steps = file.reference.window, file.trial.from_checkpoint, file.trial.steps
    at = ("reference", "window") if window else ("trial", "from_checkpoint", "until")
    end = window[1] if window else checkpoint.until if checkpoint else 0
    if end is None:
        raise source.error(at, "is missing. Add the step at which such a trial ends.")
    if steps and end > steps:
        raise source.error(at, f"lies past trial.steps ({steps}). Lower it.")


def _resume(source: LocatedYaml, trial: TrialSection) -> tuple[str, tuple[str, ...]] | None:
    if trial.resume is None:
        return None
    glob = cleanup_glob(source, ("trial", "resume", "checkpoint"), trial.resume.checkpoint)
    return glob, tuple(split_words(source, ("trial", "resume", "args"), trial.resume.args, PLACEHOLDERS))


def _stack(source: LocatedYaml, section: str, name: str | None) -> Stack | None:
    if name is not None and name not in stacks.NAMES:
        raise source.error((section, "stack"), f"there is no stack '{name}'. {suggest(name, stacks.NAMES)}")
    return stacks.get(name) if name else None


def _request(source: LocatedYaml, trial: TrialSection) -> Request:
    resources = {}
    for name, amount in trial.resources.items():
        kind, at = name.upper(), ("trial", "resources", name)
        if kind not in _DEVICES:
            raise source.error(at, f"unknown kind of device. {suggest(name, _DEVICES)}")
        if kind != "CPU" and amount % 1:
            raise source.error(at, "a card is never shared: ask for a whole number.")
        resources[kind] = amount if amount % 1 else int(amount)
    if resources.keys() >= {"NPU", "GPU"}:
        raise source.error(("trial", "resources"), "a trial runs on NPUs or on GPUs. Keep one of them.")
    return Request(resources or {"CPU": 1}, trial.nodes)


def _job(source: LocatedYaml, trial: TrialSection, stack: Stack | None, request: Request) -> Job:
    argv, env = split_command(source, ("trial", "command"), trial.command)
    for name, text in trial.env.items():
        check_placeholders(source, ("trial", "env", name), text, IN_COMMANDS, quoted=True)
    workdir = source.existing(("trial", "workdir"), trial.workdir, folder=True)
    config = _config(source, "trial", trial.config, stack)
    return Job(config, argv, trial.env | env, request.devices, workdir).started()


def _config(source: LocatedYaml, section: str, written: str | None, stack: Stack | None) -> Config | None:
    if written is None:
        return None
    path = source.existing((section, "config"), written)
    try:
        config = stacks.load_config(path, stack)
    except BadInputError as error:
        raise source.error((section, "config"), str(error)) from None
    if not config.text.strip():
        raise source.error((section, "config"), f"{path} is empty. Name the config that the run used.")
    return config


def _start(values: Mapping[str, Value], space: Space) -> Recipe:
    """An output path is no part of a recipe, unless it is searched."""
    kept = {
        knob: value
        for knob, value in values.items()
        if knob != SEED and (knob in space or not any(mentions(name, [value]) for name in PLACEHOLDERS))
    }
    return Recipe(dict.fromkeys(space) | kept)


def _reference_setup(source: LocatedYaml, file: TargetSection) -> ReferenceSetup:
    section = file.reference
    stack = _stack(source, "reference", section.stack)
    record = None if section.record is None else source.existing(("reference", "record"), section.record)
    return ReferenceSetup(_config(source, "reference", section.config, stack), stack, section.devices, record)


def _evaluation(source: LocatedYaml, file: TargetSection) -> Evaluation | None:
    trial, section, at = file.trial, file.trial.evaluate, ("trial", "evaluate")
    if section is None:
        return None
    if file.reference.take == "curve":
        source.note(at, "is not run, since take: curve scores the loss.")
        return None
    argv, env = split_command(source, (*at, "command"), section.command, PLACEHOLDERS)
    if section.checkpoint:
        check_placeholders(source, (*at, "checkpoint"), section.checkpoint, IN_COMMANDS)
    elif mentions("checkpoint", argv):
        raise source.error(at, "the command uses {checkpoint}. Add its glob, as in checkpoint: '{out}/*.ckpt'.")
    if mentions("config", argv) and not trial.config:
        raise source.error((*at, "command"), "uses {config}, but there is no trial.config. Add it.")
    variables = ("env", *(f"{name}={text}" for name, text in env.items())) if env else ()
    return Evaluation((*variables, *argv), section.metric, section.checkpoint)


def _tried(source: LocatedYaml, target: Target) -> History:
    trials = []
    for index, tried in enumerate(target.file.tried):
        at, changes = ("tried", index), {}
        for knob, value in tried.recipe.items():
            if knob == SEED:
                continue
            require_knob(source, (*at, "recipe", knob), target.wiring, knob)
            check_value(source, (*at, "recipe", knob), target.wiring, knob, value)
            changes[knob] = _as_searched(value, target.space.get(knob), target.start.get(knob))
        seed = tried.recipe.get(SEED)
        why = f"you ran it before: {tried.log}" if tried.log else "you ran it before"
        plan = Plan(target.start | changes, seed if isinstance(seed, int) else None, Purpose.TRIED, why)
        trials.append(Trial(-1 - index, plan, tried_outcome(source, at, tried, target.file, target.log_spec)))
    return tuple(trials)


def _as_searched(value: Value, dimension: Dimension | None, start: Value) -> Value:
    """The spelling that the search would give this value, so that it knows the recipe again."""
    if isinstance(dimension, Subset):
        names = value if isinstance(value, tuple) else () if value is None else (value,)
        ordered = dimension.added_to(start, names)
        return ordered if set(names) == set(ordered if isinstance(ordered, tuple) else ()) else names
    known = (start, *(dimension.choices if isinstance(dimension, Choices) else ()))
    return next((choice for choice in known if same(choice, value)), value)
