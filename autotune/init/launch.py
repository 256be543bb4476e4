"""A trial's job, read from the command that the user runs, or guessed from their config."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from autotune import stacks
from autotune.commands import flags, shell
from autotune.commands.flag_script import FlagScript
from autotune.commands.training import TrainingCommand
from autotune.configs import Config
from autotune.core.errors import BadInputError
from autotune.core.spec import Request
from autotune.init import cards, guess
from autotune.init.knobs import FoundKnob, can_be_copied, deepspeed_knobs, find_knobs
from autotune.init.options import InitOptions
from autotune.stacks import Job, Stack

_LAUNCH_VARIABLES = ("NPROC_PER_NODE", "NNODES", "FORCE_TORCHRUN")  # The shell hands these to us, not as words.


@dataclass(frozen=True)
class Launch:
    job: Job
    stack: Stack | None
    request: Request
    knobs: dict[str, FoundKnob]
    log_files: str | None
    waits_for_all: bool
    notes: tuple[str, ...]


def find_launch(options: InitOptions) -> Launch:
    named = stacks.get(options.stack.lower()) if options.stack else None
    config = stacks.load_config(options.config, named) if options.config else None
    is_guess = not options.command
    words = options.command or guess.usual_command(config, named or (stacks.recognise(config) if config else None))
    argv, env = _command_and_variables(words)
    job = Job(config, argv, env)
    job = replace(job, workdir=options.workdir or _workdir(job))
    job = _using(job, config) if config else max(_ways_to_read(job, named), key=lambda way: _merit(way, named))
    stack = named or _stack_of(job)
    if stack and stack.base_key and job.config:  # Loading it again follows the stack's bases.
        job = replace(job, config=stacks.load_config(job.config.path, stack))
    request, notes = cards.find_request(job, stack, options.resources, is_guess=is_guess)
    job = replace(job, devices=request.devices if request.device != "CPU" else 1)
    if is_guess:
        job = replace(job, argv=guess.completed(job, stack, request))
    if is_guess and not isinstance(job.config, FlagScript):
        notes.insert(0, "The command is a guess. To give your own: autotune init [OPTIONS] -- COMMAND")
    if job.config and not job.config.has_keys and job.argv[1:2] != ("{config}",):
        notes.append(f"{job.config.path.name} stays as it is: Python and TOML configs are not read, so attach is used.")
    job = cards.for_trials(job, request.nodes)
    return _with_logs(Launch(job, stack, request, {} if stack else find_knobs(job), None, False, tuple(notes)))


def _command_and_variables(words: Sequence[str]) -> tuple[tuple[str, ...], dict[str, str]]:
    argv, env = list(words), {name: os.environ[name] for name in _LAUNCH_VARIABLES if name in os.environ}
    while argv and (re.match(r"[A-Za-z_]\w*=", argv[0]) or (argv[0] in ("env", "nohup", "time") and _is_bare(argv))):
        name, equals, text = argv.pop(0).partition("=")
        env |= {name: text} if equals else {}
    if not argv or not argv[0]:
        raise BadInputError(
            "give your training command, as in `autotune init -- python train.py`, or name your training config."
        )
    return tuple(argv), env


def _is_bare(argv: Sequence[str]) -> bool:
    return bool(argv[1:]) and not argv[1].startswith("-")


def _workdir(job: Job) -> Path:
    """The current folder if it has the training script, or else the nearest one above the config that does."""
    trainer = job.training.trainer
    folders = (Path.cwd(), *(job.config.path.parents if job.config and trainer.endswith((".py", ".sh")) else ()))
    return next((folder for folder in folders if os.path.isfile(folder / trainer)), Path.cwd())  # noqa: PTH113


def _ways_to_read(job: Job, stack: Stack | None) -> Iterator[Job]:
    """The job with each file that may be its config, and then with none. The first wins a tie."""
    own = TrainingCommand(tuple(flags.words_of(job.argv)))
    if script := job.training.script:
        yield _using(job, stacks.load_config(script, stack))
    for file, is_deepspeed in own.configs.items():
        with suppress(BadInputError):  # The file may be data, or in a dialect that we cannot read.
            way = _using(job, stacks.load_config(job.workdir / file, stack))
            if not is_deepspeed or deepspeed_knobs(way) or (stack or _stack_of(way)) is stacks.get("huggingface"):
                yield way
    yield job


def _merit(job: Job, named: Stack | None) -> tuple[bool, bool, int]:
    """A script that sends the trainer's output to a file must be the config, for only its copy can show it."""
    found, shows_output = _stack_of(job), isinstance(job.config, FlagScript) and job.training.output is not None
    fits = found is not None and named in (None, found)
    return shows_output, fits, 0 if fits else sum(bool(knob.search) for knob in find_knobs(job).values())


def _using(job: Job, config: Config) -> Job:
    """The command as the user types it names their own file, where a trial's names its copy."""
    real = os.path.realpath(config.path)

    def swapped(word: str) -> str:
        flag, equals, value = word.partition("=")
        for before, path in (("", word), (flag + equals, value)):
            if path and real in (os.path.realpath(folder / path) for folder in (job.workdir, Path())):
                return f"{before}{{config}}"
        return word

    if not can_be_copied(config, job):
        relative = os.path.relpath(config.path, job.workdir)
        return replace(job, config=config, argv=tuple(word.replace("{config}", relative) for word in job.argv))
    words, close = flags.editable(job.argv)
    argv = close([swapped(word) for word in words])
    if isinstance(config, FlagScript):
        argv = (
            ("bash", *argv[argv[0] == "sh" :]) if argv[0] in ("{config}", "sh") else argv
        )  # A copy cannot run itself.
    return replace(job, config=config, argv=argv).started()


def _stack_of(job: Job) -> Stack | None:
    training = job.training
    if training.script and not job.config:
        return None
    names_yaml = any(file.endswith((".yaml", ".yml")) and not theirs for file, theirs in training.configs.items())
    has_unread_config = names_yaml and (job.config is None or isinstance(job.config, FlagScript))
    is_read = job.config is None or any("{config}" in word for word in job.argv) or can_be_copied(job.config, job)
    return stacks.recognise_job(job) if is_read and not has_unread_config else None


def _with_logs(launch: Launch) -> Launch:
    """msrun writes each rank's output to a file, and returns at once unless it is told to join."""
    training = launch.job.training
    waits = training.in_background
    if training.launcher != "msrun":
        return replace(launch, waits_for_all=waits)
    folder, knobs = training.option("--log_dir") or ".", launch.knobs
    if isinstance(launch.job.config, FlagScript) and "log_dir" in launch.job.config:
        folder, knobs = cards.MSRUN_LOGS, knobs | {"msrun_logs": FoundKnob({"key": "log_dir"}, start=cards.MSRUN_LOGS)}
    files = f"{folder}/worker_*.log" if shell.is_known(folder) else None
    return replace(launch, knobs=knobs, log_files=files, waits_for_all=waits or training.option("--join") != "True")
