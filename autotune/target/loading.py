"""From a target file to a `Target`, with every mistake found before a device is used."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from autotune import stacks
from autotune.configs import Config
from autotune.stacks import Job, Stack
from autotune.target.commands import IN_COMMANDS, check_placeholders, cleanup_glob, mentions, split_command, split_words
from autotune.target.doubts import note_doubts
from autotune.target.knobs import same
from autotune.target.references import Reading, read_reference, tried_outcome
from autotune.target.schema import TargetSection, TrialSection
from autotune.target.source import Source, suggest
from autotune.target.spaces import build_space, find_space
from autotune.target.target import ReferenceSetup, Target
from autotune.target.wiring import check_value, own_values, require_config_in_command, require_knob, wire
from autotune.values.errors import BadInputError
from autotune.values.placeholders import PLACEHOLDERS
from autotune.values.recipe import SEED, Recipe, Value
from autotune.values.space import Choices, Dimension, Space, Subset
from autotune.values.spec import Evaluation, Request
from autotune.values.trial import History, Plan, Purpose, Trial

_DEVICES = ("NPU", "GPU", "CPU")


def load_reading(path: Path) -> Reading:
    """The reference and the log patterns alone: the trainer and its config need not be on this machine."""
    source, file, stack = _open(path)
    return read_reference(source, file, stack.log_format if stack else None)


def load_target(path: Path) -> Target:
    return resolve(*_open(path))


def load_draft(path: Path, text: str) -> Target:
    """As `load_target` would read `text` if it stood at `path`."""
    return resolve(*_open(path, text))


def _open(path: Path, text: str | None = None) -> tuple[Source, TargetSection, Stack | None]:
    source = Source(path, text)
    if not isinstance(source.data, dict) or not source.data.keys() & TargetSection.model_fields:
        raise source.error((), "this is not a target file, which has reference and trial. `autotune init` writes one.")
    file = source.validated(TargetSection, source.data)
    return source, file, _stack(source, "trial", file.trial.stack)


def resolve(source: Source, file: TargetSection, stack: Stack | None) -> Target:
    trial = file.trial
    request = _request(source, trial)
    job = _job(source, trial, stack, request)
    written = find_space(source, file.search, stack)
    lists = written.lists | {knob for knob, value in trial.start.items() if isinstance(value, tuple)}
    wiring = wire(source, trial, job, stack, lists)
    own = own_values(source, wiring, trial.start)
    space = build_space(source, written, wiring, own | trial.start)
    own |= {knob: () for knob, kind in space.items() if isinstance(kind, Subset) and knob in wiring.bindings
            and own[knob] is None}  # fmt: skip
    require_config_in_command(source, wiring, space)
    for glob in trial.log.files:
        check_placeholders(source, ("trial", "log", "files"), glob, IN_COMMANDS)
    checkpoint = trial.from_checkpoint
    if checkpoint and trial.steps and checkpoint.until > trial.steps:
        raise source.error(("trial", "from_checkpoint", "until"), f"lies past trial.steps ({trial.steps}). Lower it.")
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
        request=request,
        evaluation=_evaluation(source, trial),
        checkpoint_args=tuple(
            split_words(source, ("trial", "from_checkpoint", "args"), checkpoint.args) if checkpoint else ()
        ),
        cleanup=tuple(cleanup_glob(source, ("trial", "cleanup"), glob) for glob in trial.cleanup),
        reading=read_reference(source, file, stack.log_format if stack else None),  # last: logs can be long
    )
    tried = _tried(source, target)
    note_doubts(source, target)
    return replace(target, tried=tried, notes=(*source.notes, *(stack.isolate(job).notes if stack else ())))


def _stack(source: Source, section: str, name: str | None) -> Stack | None:
    if name is not None and name not in stacks.NAMES:
        raise source.error((section, "stack"), f"there is no stack '{name}'. {suggest(name, stacks.NAMES)}")
    return stacks.get(name) if name else None


def _request(source: Source, trial: TrialSection) -> Request:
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


def _job(source: Source, trial: TrialSection, stack: Stack | None, request: Request) -> Job:
    argv, env = split_command(source, ("trial", "command"), trial.command)
    for name, text in trial.env.items():
        check_placeholders(source, ("trial", "env", name), text, IN_COMMANDS, quoted=True)
    workdir = source.existing(("trial", "workdir"), trial.workdir, folder=True)
    return Job(_config(source, "trial", trial.config, stack), argv, trial.env | env, request.devices, workdir)


def _config(source: Source, section: str, written: str | None, stack: Stack | None) -> Config | None:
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


def _reference_setup(source: Source, file: TargetSection) -> ReferenceSetup:
    section = file.reference
    stack = _stack(source, "reference", section.stack)
    return ReferenceSetup(_config(source, "reference", section.config, stack), stack, section.devices)


def _evaluation(source: Source, trial: TrialSection) -> Evaluation | None:
    section, at = trial.evaluate, ("trial", "evaluate")
    if section is None:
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


def _tried(source: Source, target: Target) -> History:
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
        trials.append(Trial(-1 - index, plan, tried_outcome(source, at, tried, target.file, target.reading)))
    return tuple(trials)


def _as_searched(value: Value, dimension: Dimension | None, start: Value) -> Value:
    """The spelling that the search would give this value, so that it knows the recipe again."""
    if isinstance(dimension, Subset):
        names = value if isinstance(value, tuple) else () if value is None else (value,)
        ordered = dimension.added_to(start, names)
        return ordered if set(names) == set(ordered if isinstance(ordered, tuple) else ()) else names
    known = (start, *(dimension.choices if isinstance(dimension, Choices) else ()))
    return next((choice for choice in known if same(choice, value)), value)
