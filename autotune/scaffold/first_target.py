"""Write a short, commented target file for a user's config."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autotune import stacks
from autotune.configs import Config
from autotune.configs.splice import flow_text
from autotune.configs.tree import scalar
from autotune.scaffold.handover import writing
from autotune.scaffold.launch import Launch, find_launch
from autotune.scaffold.reference import Bar, find_bar
from autotune.scaffold.wishes import Wishes
from autotune.stacks import Stack
from autotune.target.loading import load_draft
from autotune.values.errors import BadInputError
from autotune.values.recipe import AMP_LEVEL, LOSS_SCALE, LR, SEED, WARMUP

_COMMENT_COLUMN = 36
_USUAL_KEYS = {
    AMP_LEVEL: r"(ms_)?amp_level|opt_level",
    LOSS_SCALE: r"loss_scale",
    LR: r"(base_|init_)?lr|lr_(init|max)|learning_rate",
    WARMUP: r"warm_?up(_(epochs|steps|iters))?",
    SEED: r"(random_)?seed",
}

_Line = tuple[str, str]  # YAML, and a comment on it


@dataclass(frozen=True)
class Written:
    said: Sequence[str] = ()  # what the user should know
    is_ready: bool = True


def write_target(wishes: Wishes, path: Path) -> Written:
    """The file is loaded before it is written, so it has no mistake but the blanks that the user is told of."""
    if os.path.lexists(path):
        raise BadInputError(f"{path} exists already, and init overwrites nothing. Name another file with --output.")
    config, stack = _config_and_stack(wishes)
    bar, launch = find_bar(wishes), find_launch(wishes, config, stack)
    folder = path.absolute().parent.resolve()
    blanks = [key for key, missing in (("metric", not bar.metric), ("value", not bar.values)) if missing]
    blanks = [] if bar.take == "curve" else blanks
    filled_in = replace(bar, metric=bar.metric or "metric", values=bar.values or (1,)) if blanks else bar
    if bar.unread:  # until the user adds patterns, all but the log can be checked
        filled_in = replace(filled_in, take="last", values=filled_in.values or (1,))
    draft = _text(replace(wishes, logs=()) if bar.unread else wishes, folder, config, stack, filled_in, launch)
    try:
        target = load_draft(path, draft)
    except BadInputError as error:
        problem = re.sub(rf"^{re.escape(str(path))}(, line \d+)?: ", "", str(error), flags=re.MULTILINE)
        raise BadInputError(f"{path} was not written, as it would be mistaken: {problem}") from None
    with writing(path):
        folder.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(_text(wishes, folder, config, stack, bar, launch).encode(errors="surrogateescape"))
    said = [f"Stack: {stack.name}." if stack else "No known stack: check trial.command and trial.knobs."]
    if bar.unread:
        name = "reference.metric and " if "metric" in blanks else ""
        said.append(f"Fill in {name}trial.log: patterns for the step, the loss and the metric.")
    elif blanks:
        said.append(f"Fill in reference.{' and reference.'.join(blanks)}: what the GPU run reached.")
    else:
        aim = "the loss curve" if bar.take == "curve" else f"{bar.metric} {target.reference.value:.6g} ({bar.mode})"
        said.append(f"Reference: {aim}, within {bar.tolerance} ({bar.why_tolerance}).")
    if stack and bar.log_format in stacks.NAMES and bar.log_format != stack.log_format and bar.take != "curve":
        said.append(f"The log is {bar.log_format}'s: check that {stack.name} prints this metric, in the same units.")
    if not target.has_seed_knob:
        said.append("No seed knob was found, so no answer can be confirmed. Add trial.knobs.seed.")
    said += [f"Command: {launch.command}", *launch.notes, *target.notes, *bar.unread.splitlines()]
    return Written(said, is_ready=not blanks and not bar.unread)


def _config_and_stack(wishes: Wishes) -> tuple[Config | None, Stack | None]:
    stack = stacks.get(wishes.stack.lower()) if wishes.stack else None
    if wishes.config is None:
        if stack is None and not wishes.command:
            raise BadInputError(
                "name your training config, as in `autotune init CONFIG`, or give --command, --stack or --demo."
            )
        return None, stack
    config = stacks.load_config(wishes.config, stack)
    return config, stack or stacks.recognise(config)


def _text(wishes: Wishes, folder: Path, config: Config | None, stack: Stack | None, bar: Bar, launch: Launch) -> str:
    name = wishes.name or (config.path.stem[:80] if config else launch.workdir.resolve().name or "target")
    lines = [
        ("# Paths are relative to this file. `autotune check` validates it, and `autotune run` searches.", ""),
        (f"name: {flow_text(name)}", "the run folder is runs/NAME"),
        ("reference:", "what the GPU run achieved"),
        *_reference(wishes, folder, bar),
        ("trial:", "how to train once"),
        (f"  command: {_one_line(launch.command)}", ""),
        (f"  workdir: {_path(launch.workdir, folder)}", "where the command runs"),
        *([(f"  config: {_path(config.path, folder)}", "the starting point; never modified")] if config else []),
        (f"  resources: {flow_text(_whole(launch.resources))}", "NPU, GPU or CPU, for each trial"),
        *([(f"  log: {flow_text({'files': [launch.log_files]})}", "")] if launch.log_files else []),
        *(_by_stack(stack) if stack else _by_names(config, shlex.split(launch.command))),
        ("budget: {trials: 30}", "confirmation included; device_hours caps the card-hours"),
    ]
    return "".join(f"{yaml:<{_COMMENT_COLUMN}}  # {note}\n" if note else f"{yaml}\n" for yaml, note in lines)


def _reference(wishes: Wishes, folder: Path, bar: Bar) -> list[_Line]:
    lines = [("  take: curve", "the log has no metric, or you asked for the curve")]
    if bar.take != "curve":
        value = flow_text(list(bar.values) if bar.values[1:] else bar.values[0]) if bar.values else ""
        lines = [
            (f"  metric: {flow_text(bar.metric) if bar.metric else ''}", "as the trainer's log names it"),
            (f"  mode: {flow_text(bar.mode)}", "max or min"),
            (f"  value: {value}", "or a list, one for each seed"),
            (f"  take: {flow_text(bar.take)}", "last, or best"),
        ]
    lines.append((f"  tolerance: {flow_text(bar.tolerance)}", bar.why_tolerance))
    if wishes.logs:
        logs = ", ".join(_path(log, folder) for log in wishes.logs)
        lines.append((f"  log: [{logs}]", "trials that fall behind it are stopped early"))
    if wishes.reference_config:
        lines.append((f"  config: {_path(wishes.reference_config, folder)}", "`autotune check` compares yours with it"))
    if wishes.reference_devices is not None:
        lines.append((f"  devices: {wishes.reference_devices}", ""))
    return lines


def _by_stack(stack: Stack) -> list[_Line]:
    lines = [(f"  stack: {stack.name}", "knows this repo's keys, flags and log lines")]
    if stack.knobs:
        lines.append((f"search: {stack.search_space}", "a named space; or list knobs, as in lr: {choices: [...]}"))
    return lines


def _by_names(config: Config | None, argv: Sequence[str]) -> list[_Line]:
    """With no stack to ask, a knob is taken only where exactly one flag, or else one key, has its usual name."""
    leaves = config.leaves() if config else {}
    flags = {word.partition("=")[0] for word in argv if word.startswith("--")}
    found, starts = {}, {}
    for knob, pattern in _USUAL_KEYS.items():
        keys = [key for key in leaves if re.fullmatch(pattern, key.rpartition(".")[2])]
        named = [flag for flag in flags if re.fullmatch(pattern, flag[2:].replace("-", "_"))]
        if len(named) == 1 and (given := stacks.get_flag(argv, named[0])):
            found[knob], starts[knob] = {"flag": named[0]}, scalar(given)
        elif len(keys) == 1 and not isinstance(leaves[keys[0]], list | dict):
            found[knob], starts[knob] = {"key": keys[0]}, leaves[keys[0]]
    space = {knob: values for knob, start in starts.items() if (values := _values_for(knob, start))}
    if not space:
        raise BadInputError(
            f"{config.path if config else 'the job'} is of no known stack, and has no key or flag such as lr. "
            f"Name its stack with --stack: {', '.join(stacks.NAMES)}."
        )
    return [
        ("  knobs:", "where each value goes: key, flag or env"),
        *((f"    {knob}: {flow_text(place)}", "") for knob, place in found.items()),
        *([] if SEED in found else [("    # seed: {flag: --seed}", "no answer is confirmed without one")]),
        (r"  # log: {step: 'step (\d+)', loss: 'loss (\S+)', metric: 'acc (\S+)'}", "if its format is not known"),
        ("search:", "keep the values that your trainer takes"),
        *((f"  {knob}: {flow_text(values)}", "") for knob, values in space.items()),
    ]


def _values_for(knob: str, start: Any) -> dict[str, Any] | None:
    if knob == AMP_LEVEL:
        return {"choices": ["O0", "O1", "O2", "O3"]}
    if knob == LOSS_SCALE:
        return {"choices": [1, 128, 1024, 16384, *(["dynamic"] if start == "dynamic" else [])]}
    if not isinstance(start, int | float) or start <= 0:
        return None
    if knob == LR:
        return {"low": 0.1, "high": 3, "log": True, "relative": True}
    return {"choices": [2, 4], "relative": True} if knob == WARMUP else None


def _path(path: Path, folder: Path) -> str:
    """Relative, unless the two share only the root."""
    absolute = path.absolute().parent.resolve() / path.absolute().name
    related = os.path.commonpath([absolute, folder]) != absolute.anchor
    return flow_text(os.path.relpath(absolute, folder) if related else str(absolute))


def _one_line(command: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z][\w ./={}-]* [\w ./={}-]*[\w}]", command)
    return command if is_plain else flow_text(command)


def _whole(resources: Any) -> dict[str, float]:
    return {kind: amount if amount % 1 else int(amount) for kind, amount in resources.items()}
