"""What `init` guesses: the command of a user who gave only a config, and the cards that a job needs."""

import math
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from autotune import configs
from autotune.commands.training import CARDS_IN_A_SERVER, cards_named
from autotune.core.errors import BadInputError
from autotune.core.spec import Request
from autotune.engines.devices import this_machine
from autotune.stacks import Job, ResolvedArgs, Stack
from autotune.stacks.repos import mindformers, modelzoo

# A config that has all the keys of an entry belongs to the trainer with that command.
_BY_KEYS = {
    "finetuning_type stage": "llamafactory-cli train {config}",
    "cutoff_len template": "llamafactory-cli train {config}",
    "lr0 imgsz": "yolo train cfg={config}",
    "zero_optimization": "python train.py --deepspeed {config}",
    "train_micro_batch_size_per_gpu": "python train.py --deepspeed {config}",
    "fp16.enabled train_batch_size": "python train.py --deepspeed {config}",
}
_MMENGINE_CONFIG = re.compile(r"^\W?(_base_|optim_wrapper|train_cfg|train_dataloader)\s*=", re.MULTILINE)
_RUNS_ITSELF = re.compile(r"__main__|\.backward\(|\.(train|fit)\(")
_TAKES_ALL_CARDS = ("llamafactory-cli", "lmf")
_NAMES_CARDS = re.compile(r"ascend|hccl|nccl|cuda|(?<![a-z])[ng]pus?(?![a-z])", re.IGNORECASE)
_NO_CARDS = "This machine has no cards"


def usual_command(config: configs.Config | None, stack: Stack | None) -> list[str]:
    if config is None:
        return shlex.split(stack.command) if stack else []
    suffix = config.path.suffix.lower()
    if suffix == ".sh" or (suffix == ".py" and _RUNS_ITSELF.search(config.text)):
        return ["bash" if suffix == ".sh" else "python", "{config}"]
    if suffix == ".py" and _MMENGINE_CONFIG.search(config.text):
        return ["python", "tools/train.py", "{config}", "--work-dir", "work_dirs"]
    if stack is None and isinstance(config.get("defaults"), list):  # Such a list marks a config of Hydra's.
        return ["python", "train.py", "--config-path", str(config.path.parent), "--config-name", config.path.stem]
    known = (command for keys, command in _BY_KEYS.items() if all(key in config for key in keys.split()))
    return shlex.split(next(known, stack.command if stack else "python train.py --config {config}"))


def completed(job: Job, stack: Stack | None, request: Request) -> tuple[str, ...]:
    """The guessed command, with a launcher and the repo's own arguments for the number of cards."""
    (program, *words), is_distributed = job.argv, request.device != "CPU" and request.devices > 1
    if words and words[0].endswith(".py") and not os.path.exists(job.workdir / words[0]):  # noqa: PTH110 (never raises)
        below = list(job.workdir.glob(f"*/{words[0]}"))  # Some repos keep the script one folder down.
        words[0] = str(below[0].relative_to(job.workdir)) if len(below) == 1 else words[0]
    if program != "python":
        return (program, *words)
    if stack:
        words += _distribution_args(stack.resolve(job), stack, is_distributed)
        words += _repo_args(stack.resolve(Job(job.config, (program, *words), job.env, job.devices, job.workdir)), stack)
    if not (stack and is_distributed):
        return ("python" if shutil.which("python") else "python3", *words)
    if stack.framework == "torch":
        return ("torchrun", "--nproc_per_node={devices}", *words)
    in_all = f"{request.devices:g}" if request.nodes > 1 else "{devices}"
    return ("msrun", f"--worker_num={in_all}", "--local_worker_num={devices}", *words)


def _distribution_args(args: ResolvedArgs, stack: Stack, is_distributed: bool) -> list[str]:
    switch = stack.distribution_switch(args)
    if switch is None or args.is_on(switch) == is_distributed:
        return []
    # ModelZoo parses a flag as the type that its key has, and compares text with 'true'.
    by_type = {int: int(is_distributed), str: str(is_distributed).lower()}
    value, spellings = by_type.get(type(args.given(switch)), is_distributed), stack.syntax.spell(switch)
    return [spellings[0], str(value)] if spellings else [stack.syntax.overrides[0], f"{switch}={value}"]


def _repo_args(args: ResolvedArgs, stack: Stack) -> Iterator[str]:
    if stack is modelzoo.STACK:
        yield from (f"--{key}={args.devices}" for key in modelzoo.wrong_card_counts(args))
    # The code of a research model in mindformers lies in a folder above its config.
    config, module = args.job.config, args.text("model.model_config.auto_register").partition(".")[0]
    if folders := [up for up in (config.path.parents if config and module else ()) if (up / f"{module}.py").is_file()]:
        yield from ("--register_path", os.path.relpath(folders[0], args.job.workdir))


def find_request(
    job: Job, stack: Stack | None, given: Mapping[str, float] | None, *, is_guess: bool
) -> tuple[Request, list[str]]:
    """The cards and nodes that a trial needs, and notes on how sure that is. A single device is left unnamed."""
    training, here, stated = job.training, Request(this_machine().resources), _stated_cards(job, stack)
    is_distributed = bool((is_guess or training.launcher) and stack and stack.is_distributed(job))
    sharded = mindformers.cards_needed(stack.resolve(job)) if stack and not stated and is_distributed else None
    if given:
        nodes = math.ceil(sharded / (Request(given).devices or sharded)) if sharded else training.nodes
        return Request(given, nodes), []
    server = int(here.devices) if here.device != "CPU" else CARDS_IN_A_SERVER
    takes_all = here.device != "CPU" and (training.launcher or Path(training.trainer).name in _TAKES_ALL_CARDS)
    cards, nodes, notes = stated or 1, training.nodes, []
    if sharded:
        cards = max(count for count in range(1, max(server, CARDS_IN_A_SERVER) + 1) if sharded % count == 0)
        nodes = sharded // cards
    elif not stated and (is_distributed or takes_all or nodes > 1):
        cards = server if takes_all else min(server, CARDS_IN_A_SERVER)
        notes.append(f"Nothing says how many cards the job takes, so trial.resources has {cards}: check it.")
    elif (not stated and training.may_start_ranks) or (stated == 1 and training.in_background and not training.ranks):
        notes.append("The command does not show how many cards it takes: check trial.resources.")
    if cards * nodes == 1:  # The target's own default fits any machine.
        return Request({}), notes
    if here.device != "CPU":
        return Request({here.device: cards}, nodes), notes
    text = " ".join([*training.words, *training.variables])
    if is_distributed or cards > here.devices or _NAMES_CARDS.search(text):
        return Request({"NPU": cards}, nodes), [*notes, f"{_NO_CARDS}, so trial.resources assumes a server of NPUs."]
    return Request({"CPU": cards}, nodes), [*notes, f"{_NO_CARDS}, so trials run on its CPU."]


def _stated_cards(job: Job, stack: Stack | None) -> int | None:
    """The cards on each node, as the command, Accelerate's own config or the job's config gives them."""
    training, count = job.training, None
    with suppress(BadInputError):
        if training.launcher == "accelerate" and (name := training.option("--config_file", "--config-file")):
            count = cards_named({"num_processes": configs.load(job.workdir / name).get("num_processes")})
    in_config = cards_named(job.config.leaves()) if job.config and not (stack or training.script) else None
    return training.cards or count or in_config
