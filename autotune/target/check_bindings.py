"""Check that every knob really reaches the trainer, and find its starting value."""

import re
from collections.abc import Collection
from dataclasses import replace

from autotune.commands import flags
from autotune.commands.training import unread_arguments
from autotune.configs.tree import Steps, scalar
from autotune.core.attach import ATTACH_KNOBS
from autotune.core.recipe import AMP_LEVEL, FULL_PRECISION, LOSS_SCALE, LR, SEED, SWITCHES, Value, number, show_value
from autotune.core.space import Choices, Dimension, Range, Space, Subset, names_in
from autotune.stacks import Job, Stack
from autotune.target.bindings import Binding, Draft, Wiring
from autotune.target.commands import IN_COMMANDS, IN_VALUES, check_placeholders, mentions, split_words
from autotune.target.located_yaml import LocatedYaml, nearest, suggest
from autotune.target.schema import TrialSection

_MARK = "autotune-mark"  # a value that is traced through a launch script
_A_SLIP = 0.88  # Two keys that are this alike are taken for one, misspelt.
# These match a name in lower case, without its separators.
_LOSS_SCALE = re.compile(r"(loss|grad|gradient|amp|fp16|static|fixed|un)scal|scalesense|(?<!con)sens(value)?$")
_OTHER_PURPOSE = re.compile(r"window|interval|init|^min|min$|max|mode$|enable|^(use|is|need)|dynamic|power|growth")
_SIZE = re.compile(r"im(a?ge?)|size|res|crop|lr")


def wire(source: LocatedYaml, trial: TrialSection, job: Job, stack: Stack | None, lists: Collection[str]) -> Wiring:
    """Checks `trial.knobs` and `trial.start`. `lists` names the knobs whose values are lists."""
    bindings = {knob: _binding(source, trial, job, knob, is_list=knob in lists) for knob in trial.knobs}
    places: dict[tuple[str, str], str] = {}
    for knob, binding in bindings.items():
        for kind, place in (("key", binding.key), ("flag", binding.flag), ("env", binding.env)):
            if place and places.setdefault((kind, place), knob) != knob:
                message = f"'{places[kind, place]}' goes to {place} too. Give each knob a place of its own."
                raise source.error(("trial", "knobs", knob, kind), message)
    has_own_levels = source.data.get("search") is not None or AMP_LEVEL in (*bindings, *trial.start)
    is_fp32 = stack is not None and stack.read(job).get(AMP_LEVEL) in FULL_PRECISION
    wiring = Wiring(job, stack, bindings, trial.attach, observes_level=trial.attach and is_fp32 and not has_own_levels)
    for knob, value in trial.start.items():
        if knob != SEED:
            require_knob(source, ("trial", "start", knob), wiring, knob)
        check_value(source, ("trial", "start", knob), wiring, knob, value)
    for knob, binding in bindings.items():
        at, value = ("trial", "knobs", knob), wiring.stated[knob]
        if isinstance(value, tuple) and any(isinstance(item, dict | list) for item in value):
            raise source.error(at, f"'{binding.key}' is a list of sections. Name one value, as in {binding.key}.0.lr.")
        if value is None and not (binding.takes_any_value or None in binding.values or knob in trial.start):
            raise source.error(at, "none of its values matches your job as it stands. Name one under trial.start.")
    return replace(wiring, scale_copies=_scale_copies(source, wiring))


def _binding(source: LocatedYaml, trial: TrialSection, job: Job, knob: str, *, is_list: bool) -> Binding:
    at, section, flag = ("trial", "knobs", knob), trial.knobs[knob], trial.knobs[knob].flag
    if section.key:
        _check_key(source, (*at, "key"), section.key, job, may_be_new=knob in trial.start)
        if isinstance(job.config and job.config.get(section.key), dict):
            raise source.error((*at, "key"), f"'{section.key}' is a whole section. Name one key inside it.")
    names = flags.named_values(flags.words_of(job.argv))
    if flag and not flag.startswith("-") and not any(map(flags.OVERRIDE.fullmatch, names)):
        fix = f"Write the flag with its dashes, or put {flag}=VALUE into the command."
        raise source.error((*at, "flag"), f"the command has no override in the style of name=value. {fix}")
    if flag and not section.values and flags.has_flag(job.argv, flag) and not flags.flag_values(job.argv, flag):
        example = f"values: {{true: {{args: [{flag}]}}, false: {{}}}}"
        raise source.error((*at, "flag"), f"{flag} has no value in the command. For a switch: {example}")
    values = {}
    for name, setting in section.values.items():
        here = (*at, "values", name)
        for key, value in setting.keys.items():
            _check_key(source, (*here, "keys", key), key, job, may_be_new=True)
            check_placeholders(source, (*here, "keys", key), str(value), IN_VALUES, quoted=True)
        for text in setting.env.values():
            check_placeholders(source, (*here, "env"), text, IN_COMMANDS, quoted=True)
        values[name] = setting.model_copy(update={"args": split_words(source, (*here, "args"), setting.args)})
    binding = Binding(section.key, flag, section.env, values, is_list)
    if not binding.takes_any_value and not any(choice.size for choice in values.values()):
        raise source.error(at, "goes nowhere. Give it a key, a flag, an env or values.")
    return binding


def _check_key(source: LocatedYaml, at: Steps, key: str, job: Job, *, may_be_new: bool) -> None:
    config = job.config
    if config is None:
        raise source.error(at, "a key needs a config. Add trial.config, or let the knob go by flag or env.")
    if not config.has_keys:
        raise source.error(at, f"only YAML and JSON configs have keys, not {config.path.name}. Use a flag or env.")
    if key in config:
        return
    known = config.leaves()
    moved = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    others = [name for name in known if name.replace("bf16", "fp16") != key.replace("bf16", "fp16")]
    if may_be_new and not nearest(key, others, _A_SLIP):
        source.note(at, f"{config.path.name} has no key '{key}', so it will be added.")
        return
    fix = suggest(key, known) if len(moved) != 1 else f"Did you mean '{moved[0]}'?"
    raise source.error(at, f"{config.path.name} has no key '{key}'. {fix} If it is right, add it to the config.")


def why_unreachable(wiring: Wiring, knob: str) -> str:
    return (wiring.stack and wiring.stack.why_not(wiring.job, knob)) or "trial.knobs has no entry for it"


def require_knob(source: LocatedYaml, at: Steps, wiring: Wiring, knob: str) -> None:
    if not wiring.reaches(knob):
        close = nearest(knob, [*wiring.bindings, *wiring.of_stack, *wiring.attached], 0.7)
        fix = f"Did you mean '{close}'?" if close else f"Say where it goes under trial.knobs, as {knob}: {{key: ...}}."
        if knob == LR and wiring.attach:
            fix += " Or search lr_factor, which attach applies."
        elif knob in ATTACH_KNOBS and not close:
            fix += " Or set trial.attach: true."
        raise source.error(at, f"the knob '{knob}' goes nowhere: {why_unreachable(wiring, knob)}. {fix}")


def listed_values(kind: Dimension) -> tuple[Value, ...]:
    """The choices, the ends of a range, or the whole of a list."""
    if isinstance(kind, Subset):
        return (kind.subset_of,)
    return (kind.low, kind.high) if isinstance(kind, Range) else kind.choices


def check_value(source: LocatedYaml, at: Steps, wiring: Wiring, knob: str, value: Value) -> None:
    binding = wiring.bindings.get(knob)
    if binding and not binding.takes_any_value and not binding.choice_for(value):
        fix = suggest(show_value(value), map(show_value, binding.values))
        raise source.error(at, f"trial.knobs.{knob}.values does not say what '{show_value(value)}' sets. {fix}")
    if knob == SWITCHES and wiring.switches and (unknown := set(names_in(value)) - set(wiring.switches)):
        raise source.error(at, f"this job has no switch '{min(unknown)}'. {suggest(min(unknown), wiring.switches)}")
    if knob in wiring.attached and value is not None and (wanted := _not_attachable(knob, value)):
        raise source.error(at, f"attach takes {wanted} as {knob}, not '{show_value(value)}'.")
    if isinstance(value, str):
        check_placeholders(source, at, value, IN_VALUES, quoted=True)


def _not_attachable(knob: str, value: Value) -> str | None:
    """What attach takes for this knob, if the value is not that."""
    amount = value if isinstance(value, int | float) and not isinstance(value, bool) else -1
    pins = ("a list of paths, patterns, classes, lines, functions or operators", isinstance(value, tuple))
    wanted, holds = {
        "amp_level": ("O0, O1, O2, O3 or auto", value in ("O0", "O1", "O2", "O3", "auto")),
        "amp_dtype": ("fp16 or bf16", value in ("fp16", "bf16")),
        **dict.fromkeys(("fp32_ops", "cpu_ops"), pins),
        "loss_scale": ("a number of at least 1, or dynamic,", value == "dynamic" or amount >= 1),
        "drop_overflow": ("true or false", isinstance(value, bool)),
        "lr_factor": ("a number above 0", amount > 0),
    }.get(knob, ("a whole number", amount >= 0 and amount == int(amount)))
    return None if holds else wanted


def require_knobs_arrive(source: LocatedYaml, wiring: Wiring, searched: Space) -> None:
    """Refuses a command through which a knob cannot reach the trainer, since every trial would then be the same."""
    _require_arguments_read(source, wiring, searched)
    _require_not_overridden(source, wiring)
    job = wiring.job
    choices = [choice for binding in wiring.bindings.values() for choice in binding.values.values()]
    texts = [*job.argv, *job.env.values(), *(text for c in choices for text in (*c.args, *c.env.values()))]
    if job.config is None:
        if mentions("config", texts):
            raise source.error(("trial", "command"), "uses {config}, but there is no trial.config. Add it.")
        return
    by_key = any(binding.keys for binding in wiring.bindings.values())
    by_stack = job.config.has_keys and any(knob in searched for knob in wiring.of_stack)
    copy = f"{{dir}}/{job.config.path.name}"
    if (by_key or by_stack) and not mentions("config", texts) and not any(copy in text for text in texts):
        named = next((word for word in job.argv if word.endswith(job.config.path.name)), None)
        fix = f"Write {{config}} in place of {named}." if named else "Pass it, as in --config {config}."
        raise source.error(("trial", "command"), f"never reads the trial's config, so no key would change. {fix}")


def _require_arguments_read(source: LocatedYaml, wiring: Wiring, searched: Space) -> None:
    """Refuses a launch script that plainly ignores the arguments that carry a knob."""
    job, words = wiring.job, flags.words_of(wiring.job.argv)
    unread = unread_arguments(job.with_config_path(words), job.workdir)
    if unread is None or wiring.by_kit:
        return
    script, end = unread
    lost = [name for name in ("config", SEED) if mentions(name, words) and not mentions(name, [*words[:end], job.env])]

    def is_lost(draft: Draft) -> bool:
        by_flag = flags.words_of(draft.argv)[:end] != words[:end]
        arrives = by_flag or draft.env != job.env or draft.attached or (draft.keys and "config" not in lost)
        return not arrives and bool(draft.argv != job.argv or draft.keys)

    for knob, kind in {**searched, SEED: Choices((101,))}.items():
        changes = [{knob: value} for value in listed_values(kind) if not wiring.forbids({knob: value})]
        if knob in lost or any(is_lost(wiring.write(change, isolated=False)) for change in changes):
            cause = f"{script.name} does not pass on its arguments, so {knob} would never reach the trainer"
            fix = 'Add "$@" to its training command, or name it as trial.config and bind the knob by key.'
            raise source.error(("trial", "command"), f"{cause}. {fix}")


def _require_not_overridden(source: LocatedYaml, wiring: Wiring) -> None:
    """Refuses a launch script that gives a knob's flag or variable a fixed value after ours."""
    job, script = wiring.job, wiring.job.training.script
    for knob, binding in wiring.bindings.items() if script else ():
        argv = flags.set_flag(job.argv, binding.flag, _MARK) if binding.flag else job.argv
        traced = replace(job, argv=argv, env={**job.env, binding.env or "": _MARK}).training
        is_passed = _MARK in " ".join(traced.words)
        by_flag = flags.get_flag(traced.trainer_args, binding.flag) if binding.flag and is_passed else None
        got = by_flag or (traced.variables.get(binding.env or "") if not is_passed else None)
        if script and got and _MARK not in got and "$" not in got:
            cause = f"{script.name} sets {binding.flag or binding.env} to {got} itself"
            raise source.error(("trial", "knobs", knob), f"{cause}, so the knob would have no effect. Remove it there.")


def _scale_copies(source: LocatedYaml, wiring: Wiring) -> tuple[Binding, ...]:
    """The other places that are named like a loss scale and hold the same number. A less certain one gets a note.

    One place multiplies the loss and the other divides the gradient, so moving only one would change the LR.
    """
    own, job, stack = wiring.bindings.get(LOSS_SCALE), wiring.job, wiring.stack
    if own is None and LOSS_SCALE in wiring.of_stack:
        own = Binding(LOSS_SCALE, f"--{LOSS_SCALE}")
    is_kept_once = stack and stack.name not in ("modelzoo", "kit")  # Any other stack is one known trainer.
    if own is None or is_kept_once or (scale := number(wiring.stated[LOSS_SCALE])) is None:
        return ()
    taken = {name for at in (own, *wiring.bindings.values()) for name in (*at.keys, at.flag, at.env)}
    taken.add(own.flag and flags.key(own.flag))  # A flag beats the key of its own name.
    places = {name: Binding(env=name) for name in job.env}
    places |= {name: Binding(flag=name) for name in flags.named_values(flags.words_of(job.argv))}
    places |= {name: Binding(key=name) for name in (job.config.leaves() if job.config else ())}
    copies, suspects = {}, []
    for name, place in places.items():
        plain, value = re.sub(r"[\W_]", "", name.lower()), number(scalar(str(place.read(job))))
        if name in taken or not value or _OTHER_PURPOSE.search(re.sub(r".*\.|[\W_]", "", name.lower())):
            continue
        is_named = bool(_LOSS_SCALE.search(plain))
        if is_named and value == scale and (not place.key or mentions("config", [*job.argv, *job.env.values()])):
            copies[name] = place
        elif is_named or (value == scale > 1 and "scal" in plain and not _SIZE.search(plain)):
            suspects.append(name)
    if copies:
        undo = "If it is something else, give it an entry of its own in trial.knobs."
        source.note(("trial",), f"{', '.join(copies)} holds the loss scale too, so it moves with loss_scale. {undo}")
    if suspects:
        fix = "If so, set both under trial.knobs.loss_scale.values, or a new scale would act as a new LR."
        source.note(("trial",), f"{', '.join(suspects)} may be the same loss scale, and is not moved with it. {fix}")
    return tuple(copies.values())
