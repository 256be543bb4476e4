"""From a target file to a `Target`, with every mistake found before a device is used."""

import re
from dataclasses import replace
from pathlib import Path

from autotune import stacks
from autotune.configs import Config
from autotune.core.errors import BadInputError
from autotune.core.placeholders import PLACEHOLDERS
from autotune.core.recipe import AMP_LEVEL, FP32_OPS, LOSS_SCALE, SEED, Recipe, Value
from autotune.core.space import Choices, Dimension, Subset
from autotune.core.spec import MASKS, Evaluation, Request
from autotune.core.trial import History, Plan, Purpose, Trial
from autotune.stacks.knobs import O_LEVELS
from autotune.stacks.stack import Resume
from autotune.target.bindings import same
from autotune.target.check_bindings import check_value, require_knob, require_knobs_arrive, wire
from autotune.target.commands import IN_COMMANDS, check_placeholders, cleanup_glob, mentions, split_command, split_words
from autotune.target.located_yaml import LocatedYaml, suggest
from autotune.target.references import LogSpec, read_reference, tried_outcome
from autotune.target.schema import TargetSection, TrialSection
from autotune.target.spaces import build_space, default_space, find_space
from autotune.target.target import Target

_DEVICES = ("NPU", "GPU", "CPU")
_WIDE_TOLERANCE = 0.25  # as a share of the reference's value


def load_log_spec(path: Path) -> LogSpec:
    """Reads only the reference and the log patterns, so the trainer and its config need not be on this machine."""
    source = LocatedYaml(path)
    return read_reference(source, _validated(source))


def load_target(path: Path, text: str | None = None, *, device: str = "CPU") -> Target:
    """Reads the target file, or `text` as if it stood there. Trials run on `device` unless it states its resources."""
    source = LocatedYaml(path, text)
    file, where = _validated(source), source.folder / path.name
    trial, stack, job = file.trial, stacks.STACKS.get(file.trial.stack or ""), _job(source, file)
    by_default = {device: 1 if device == "CPU" else job.training.ranks or 1}
    request = Request(_resources(source, trial) or by_default, trial.nodes)
    job = replace(job, devices=request.devices, device=request.device)
    written = find_space(source, file.search, trial.stack, attach=trial.attach)
    has_default_space = trial.attach and file.search is None
    lists = [*written.lists(), *(knob for knob, value in trial.start.items() if isinstance(value, tuple))]
    wiring = wire(source, trial, job, stack, [*lists, FP32_OPS] if has_default_space else lists)
    own = wiring.read()
    space = (default_space if has_default_space else build_space)(source, written, wiring, own | trial.start)
    own |= {knob: () for knob in wiring.bindings if isinstance(space.get(knob), Subset) and own[knob] is None}
    require_knobs_arrive(source, wiring, space)
    for glob in trial.log.files:
        check_placeholders(source, ("trial", "log", "files"), glob, IN_COMMANDS)
    _check_lengths(source, file)
    values = (own | trial.start).items()
    paths = {knob for knob, value in values if any(mentions(name, [value]) for name in PLACEHOLDERS)} - set(space)
    record, checkpoint_args = file.reference.record, trial.from_checkpoint.args if trial.from_checkpoint else []
    target = Target(
        path=where,
        name=file.name or (where.parent.name if where.stem == "target" else "") or where.stem,
        file=file,
        record=source.existing(("reference", "record"), record) if record else None,
        reference_config=_config(source, "reference", file.reference.config, file.reference.stack),
        wiring=wiring,
        own=own,
        # Neither the seed nor an output path that is not searched is part of a recipe.
        start=Recipe(dict.fromkeys(space) | {knob: value for knob, value in values if knob not in (SEED, *paths)}),
        space=space,
        awaits_start=bool(wiring.in_process),
        request=request,
        evaluation=_evaluation(source, file),
        checkpoint_args=split_words(source, ("trial", "from_checkpoint", "args"), checkpoint_args),
        resume=_resume(source, trial),
        cleanup=tuple(cleanup_glob(source, ("trial", "cleanup"), glob) for glob in trial.cleanup),
        **vars(read_reference(source, file)),  # This comes last, because logs can be long.
    )
    tried = _tried(source, target)
    _note_likely_slips(source, target)
    return replace(target, tried=tried, notes=(*source.notes, *wiring.write({}, isolated=True).notes))


def _validated(source: LocatedYaml) -> TargetSection:
    if not isinstance(source.data, dict) or not source.data.keys() & TargetSection.model_fields:
        raise source.error((), "this is not a target file, which has reference and trial. `autotune init` writes one.")
    file: TargetSection = source.validated(TargetSection, source.data)
    for section, name in (("trial", file.trial.stack), ("reference", file.reference.stack)):
        if name is not None and name not in stacks.STACKS:
            raise source.error((section, "stack"), f"there is no stack '{name}'. {suggest(name, stacks.STACKS)}")
    return file


def _check_lengths(source: LocatedYaml, file: TargetSection) -> None:
    window, checkpoint, steps = file.reference.window, file.trial.from_checkpoint, file.trial.steps
    at = ("reference", "window") if window else ("trial", "from_checkpoint", "until")
    end = window[1] if window else checkpoint.until if checkpoint else 0
    if end is None:
        raise source.error(at, "is missing. Add the step at which such a trial ends.")
    if steps and end > steps:
        raise source.error(at, f"lies past trial.steps ({steps}). Lower it.")


def _resume(source: LocatedYaml, trial: TrialSection) -> Resume | None:
    if trial.resume is None:
        return None
    glob = cleanup_glob(source, ("trial", "resume", "checkpoint"), trial.resume.checkpoint)
    return Resume(glob, args=split_words(source, ("trial", "resume", "args"), trial.resume.args, PLACEHOLDERS))


def _resources(source: LocatedYaml, trial: TrialSection) -> dict[str, float]:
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
    return resources


def _job(source: LocatedYaml, file: TargetSection) -> stacks.Job:
    trial = file.trial
    argv, env = split_command(source, ("trial", "command"), trial.command, IN_COMMANDS)
    for name, text in trial.env.items():
        check_placeholders(source, ("trial", "env", name), text, IN_COMMANDS, quoted=True)
    workdir = source.existing(("trial", "workdir"), trial.workdir, folder=True)
    config = _config(source, "trial", trial.config, trial.stack)
    keeps_resume = bool(file.reference.window) and not trial.from_checkpoint
    job = stacks.Job(config, argv, trial.env | env, workdir=workdir, emulated=trial.emulate, keeps_resume=keeps_resume)
    return job.with_script_expanded()


def _config(source: LocatedYaml, section: str, written: str | None, stack: str | None) -> Config | None:
    if written is None:
        return None
    path = source.existing((section, "config"), written)
    try:
        config = stacks.load_config(path, stacks.STACKS.get(stack or ""))
    except BadInputError as error:
        raise source.error((section, "config"), str(error)) from None
    if not config.text.strip():
        raise source.error((section, "config"), f"{path} is empty. Name the config that the run used.")
    return config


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
        at, changes = ("tried", index), dict(tried.recipe)
        seed = changes.pop(SEED, None)
        for knob, value in changes.items():
            require_knob(source, (*at, "recipe", knob), target.wiring, knob)
            check_value(source, (*at, "recipe", knob), target.wiring, knob, value)
            changes[knob] = _as_searched(value, target.space.get(knob), target.start.get(knob))
        why = f"you ran it before: {tried.log}" if tried.log else "you ran it before"
        plan = Plan(target.start | changes, seed if isinstance(seed, int) else None, Purpose.TRIED, why)
        trials.append(Trial(-1 - index, plan, tried_outcome(source, at, tried, target.file, target)))
    return tuple(trials)


def _as_searched(value: Value, dimension: Dimension | None, start: Value) -> Value:
    """The spelling that the search would give this value, so that it knows the recipe again."""
    if isinstance(dimension, Subset):
        names = value if isinstance(value, tuple) else () if value is None else (value,)
        ordered = dimension.added_to(start, names)
        return ordered if set(names) == set(ordered if isinstance(ordered, tuple) else ()) else names
    known = (start, *(dimension.choices if isinstance(dimension, Choices) else ()))
    return next((choice for choice in known if same(choice, value)), value)


def _note_likely_slips(source: LocatedYaml, target: Target) -> None:
    """Points out what a valid target probably did not mean. Each would waste runs, or pass a recipe that failed."""
    reference, written = target.reference, target.file.reference.tolerance
    # An error or a loss may lie near 0, where a wide tolerance is in order.
    if reference.mode == "max" and not isinstance(written, str) and 0 < _WIDE_TOLERANCE * reference.value < written:
        effect = f"so {reference.value - written:.4g} would pass for {reference.value:.6g}"
        source.note(("reference", "tolerance"), f"is in the metric's units, {effect}. Did you mean {written:g}%?")
    for choice in _as_written(target, AMP_LEVEL) if target.start.get(AMP_LEVEL) in O_LEVELS else ():
        if re.fullmatch(r"[o0]?[0-3]", choice):
            source.note(("search", AMP_LEVEL), f"has {choice}. Did you mean O{choice[-1]}, with a capital O?")
    for choice in _as_written(target, LOSS_SCALE):
        if power := re.fullmatch(r"2 ?(?:\*\*|\^) ?(\d{1,2})", choice):
            source.note(("search", LOSS_SCALE), f"{choice} is text, not a number. Did you mean {2 ** int(power[1])}?")
    if target.job.env.get(mask := MASKS.get(target.request.device, "")) not in (None, "", "-1"):
        fix = f"each trial is given its own cards. To keep the study to some, set {mask} for autotune itself."
        source.note(("trial",), f"{mask} is ignored: {fix}")


def _as_written(target: Target, knob: str) -> list[str]:
    """The searched choices that no `values` entry translates, so that the trainer gets them as they are."""
    dimension, binding = target.space.get(knob), target.wiring.bindings.get(knob)
    choices = dimension.choices if isinstance(dimension, Choices) else ()
    return [str(choice) for choice in choices if not (binding and binding.choice_for(choice))]
