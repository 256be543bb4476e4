"""A trial's job, read from the command that the user runs, or guessed from their config."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from autotune import stacks
from autotune.commands import flags, shell
from autotune.commands.flag_script import FlagScript
from autotune.commands.training import CONFIG_SUFFIXES, MSRUN_LOGS, RENDEZVOUS, TrainingCommand, for_trials
from autotune.configs import Config
from autotune.core.errors import BadInputError
from autotune.core.spec import MASKS, Request
from autotune.init import guess
from autotune.init.knobs import FoundKnob, can_be_copied, deepspeed_knobs, find_knobs
from autotune.stacks import STACKS, Job, Stack

_LAUNCH_VARIABLES = ("NPROC_PER_NODE", "NNODES", "FORCE_TORCHRUN")  # These reach `init` in its environment.


@dataclass(frozen=True)
class Launch:
    job: Job
    stack: Stack | None
    request: Request
    knobs: dict[str, FoundKnob]
    log_files: str | None
    waits_for_all: bool
    notes: list[str]


def config_and_command(arguments: Sequence[str], command: str | None) -> tuple[Path | None, list[str]]:
    """Splits `init`'s arguments, which are CONFIG, a command, or both. The parser has removed the `--` between them."""
    words = list(arguments)
    config = Path(words.pop(0)) if words and _is_config(words[0], is_alone=len(words) == 1) else None
    if words and command:
        raise BadInputError("the command is given twice. Keep either --command or the words after --.")
    text = command or (words[0] if len(words) == 1 and not os.path.lexists(words[0]) else None)
    try:
        return config, words if text is None else shlex.split(text.replace("\\\n", ""))
    except ValueError as error:
        raise BadInputError(f"the command cannot be split into arguments: {str(error).lower()}.") from None


def _is_config(word: str, *, is_alone: bool) -> bool:
    """A script that is given alone counts as a config. A program does not, nor does a whole command in quotes."""
    program = next(iter(word.split()), "")
    if not os.path.lexists(word) and ("=" in program or shutil.which(program)):
        return False
    is_program = shutil.which(word) and not word.endswith((".sh", ".py"))
    return word.lower().endswith(CONFIG_SUFFIXES) or (is_alone and not is_program)


def find_launch(
    path: Path | None, words: list[str], stack_name: str | None, workdir: Path | None, cards: Mapping[str, float] | None
) -> Launch:
    """Works out whatever the user did not give: the config's path, the command, the stack, the folder and the cards."""
    if stack_name and stack_name not in STACKS:
        raise BadInputError(f"there is no stack named {stack_name!r}; choose from {', '.join(STACKS)}")
    named, is_guess = STACKS.get(stack_name or ""), not words
    config = stacks.load_config(path, named) if path else None
    job = _job(config, words or guess.usual_command(config, named or (stacks.recognise(config) if config else None)))
    job = replace(job, workdir=workdir or _workdir(job))
    job = _using(job, config) if config else max(_ways_to_read(job, named), key=lambda way: _merit(way, named))
    stack = named or _stack_of(job)
    if stack and stack.base_key and job.config:  # Loading the config again follows the stack's bases.
        job = replace(job, config=stacks.load_config(job.config.path, stack))
    request, notes = guess.find_request(job, stack, cards, is_guess=is_guess)
    job = replace(job, devices=request.devices if request.device != "CPU" else 1)
    if is_guess:
        job = replace(job, argv=guess.completed(job, stack, request))
    if is_guess and not isinstance(job.config, FlagScript):
        notes.insert(0, "The command is a guess. To give your own: autotune init [OPTIONS] -- COMMAND")
    if job.config and not job.config.has_keys and job.argv[1:2] != ("{config}",):
        notes.append(f"{job.config.path.name} stays as it is: Python and TOML configs are not read, so attach is used.")
    job = replace(job, argv=for_trials(job.argv, job.training, request.nodes), env=_variables(job, request.nodes))
    training, knobs, logs = job.training, {} if stack else find_knobs(job), None
    if is_msrun := training.launcher == "msrun":  # msrun writes each rank's output to a file, and may not wait.
        folder = training.option("--log_dir") or "."
        if isinstance(job.config, FlagScript) and "log_dir" in job.config:
            folder, knobs["msrun_logs"] = MSRUN_LOGS, FoundKnob({"key": "log_dir"}, start=MSRUN_LOGS)
        logs = f"{folder}/worker_*.log" if shell.is_known(folder) else None
    waits = training.in_background or (is_msrun and training.option("--join") != "True")
    return Launch(job, stack, request, knobs, logs, waits, notes)


def _job(config: Config | None, argv: list[str]) -> Job:
    """Takes the variables from the front of the command, and drops `env`, `nohup` and `time` if they have no flag."""
    env = {name: os.environ[name] for name in _LAUNCH_VARIABLES if name in os.environ}
    while re.match(r"[A-Za-z_]\w*=|(env|nohup|time) (?!-)", " ".join(argv[:2])):
        (name, equals, text), argv = argv[0].partition("="), argv[1:]
        env |= {name: text} if equals else {}
    if not argv or not argv[0]:
        example = "`autotune init -- python train.py`"
        raise BadInputError(f"give your training command, as in {example}, or name your training config.")
    return Job(config, tuple(argv), env)


def _variables(job: Job, nodes: int) -> dict[str, str]:
    """The job's variables for trials that run side by side, each on its own cards and port."""
    training, env = job.training, {name: text for name, text in job.env.items() if name not in MASKS.values()}
    starts_own_ranks = (training.is_known_program and training.ranks) or (nodes > 1 and not training.launcher)
    for name, (placeholder, _) in RENDEZVOUS.items():
        is_needed = starts_own_ranks and not isinstance(job.config, FlagScript) and (nodes > 1 or name == "MASTER_PORT")
        env |= {name: placeholder} if is_needed or name in env else {}
    return env


def _workdir(job: Job) -> Path:
    """The current folder if it has the training script, or else the nearest one above the config that does."""
    trainer = job.training.trainer
    folders = (Path.cwd(), *(job.config.path.parents if job.config and trainer.endswith((".py", ".sh")) else ()))
    return next((folder for folder in folders if os.path.isfile(folder / trainer)), Path.cwd())  # noqa: PTH113


def _ways_to_read(job: Job, stack: Stack | None) -> Iterator[Job]:
    """The job with each file that may be its config, and then with none. The first wins a tie."""
    if script := job.training.script:
        yield _using(job, stacks.load_config(script, stack))
    for file, is_deepspeed in TrainingCommand(tuple(flags.words_of(job.argv))).configs.items():
        with suppress(BadInputError):  # The file may be data, or in a dialect that we cannot read.
            way = _using(job, stacks.load_config(job.workdir / file, stack))
            if not is_deepspeed or deepspeed_knobs(way) or (stack or _stack_of(way)) is STACKS["huggingface"]:
                yield way
    yield job


def _merit(job: Job, named: Stack | None) -> tuple[bool, bool, int]:
    """Ranks a choice of config. A script that redirects the trainer's output wins, as only its copy can show that."""
    found, shows_output = _stack_of(job), isinstance(job.config, FlagScript) and job.training.output is not None
    fits = found is not None and named in (None, found)
    return shows_output, fits, 0 if fits else sum(bool(knob.search) for knob in find_knobs(job).values())


def _using(job: Job, config: Config) -> Job:
    """The job with this config, and with `{config}` wherever its command names that file."""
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
    if isinstance(config, FlagScript) and argv[0] in ("{config}", "sh"):  # A copy is not executable.
        argv = ("bash", *argv[argv[0] == "sh" :])
    return replace(job, config=config, argv=argv).with_script_expanded()


def _stack_of(job: Job) -> Stack | None:
    """A stack is recognised only if all of the job's settings could be read."""
    training, config = job.training, job.config
    names_yaml = any(file.endswith((".yaml", ".yml")) and not theirs for file, theirs in training.configs.items())
    has_unread = (training.script and not config) or (names_yaml and (not config or isinstance(config, FlagScript)))
    is_passed = config is None or any("{config}" in word for word in job.argv) or can_be_copied(config, job)
    return stacks.recognise_job(job) if is_passed and not has_unread else None
