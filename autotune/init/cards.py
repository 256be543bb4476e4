"""The cards that a job needs, and its launcher's arguments for trials that run side by side."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from autotune import configs
from autotune.commands import flags
from autotune.commands.flag_script import FlagScript
from autotune.commands.training import CARDS_IN_A_SERVER, LAUNCHERS, RENDEZVOUS, TrainingCommand, cards_named
from autotune.core.errors import BadInputError
from autotune.core.programs import PYTHON
from autotune.core.spec import MASKS, Request
from autotune.engines.devices import this_machine
from autotune.stacks import Job, Stack

MSRUN_LOGS = "{out}/msrun"

_TAKES_ALL_CARDS = ("llamafactory-cli", "lmf")
_NAMES_CARDS = re.compile(r"ascend|hccl|nccl|cuda|(?<![a-z])[ng]pus?(?![a-z])", re.IGNORECASE)
_NO_CARDS = "This machine has no cards"
_MSRUN_TIMEOUT = "7200"  # the wrapper's own default


def find_request(
    job: Job, stack: Stack | None, given: Mapping[str, float] | None, *, is_guess: bool
) -> tuple[Request, list[str]]:
    """The cards and nodes that a trial needs, and notes for the user on how sure that is."""
    training, machine = job.training, this_machine().resources
    here, stated = Request(machine), training.cards or _accelerate_cards(training, job.workdir)
    if not (stated or stack or training.script) and job.config:
        stated = cards_named(job.config.leaves())
    is_distributed = bool((is_guess or training.launcher) and stack and stack.is_distributed(job))
    sharded = stack.cards_needed(stack.resolve(job)) if stack and not stated and is_distributed else None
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
    if here.device != "CPU":
        return Request({here.device: cards}, nodes), notes
    text = " ".join([*training.words, *training.variables])
    if cards * nodes > 1 and (is_distributed or cards > machine["CPU"] or _NAMES_CARDS.search(text)):
        return Request({"NPU": cards}, nodes), [*notes, f"{_NO_CARDS}, so trial.resources assumes a server of NPUs."]
    return Request({"CPU": cards}, nodes), [*notes, f"{_NO_CARDS}, so trials run on its CPU."]


def _accelerate_cards(training: TrainingCommand, workdir: Path) -> int | None:
    with suppress(BadInputError):
        if training.launcher == "accelerate" and (name := training.option("--config_file", "--config-file")):
            count = configs.load(workdir / name).get("num_processes")
            return count if isinstance(count, int) and count > 0 else None
    return None


def for_trials(job: Job, nodes: int) -> Job:
    """Each trial has its own cards, port and logs, and its launcher must wait for the ranks."""
    env = {name: text for name, text in job.env.items() if name not in MASKS.values()}
    meeting = {name: value for name, (value, _) in RENDEZVOUS.items() if nodes > 1 or name == "MASTER_PORT"}
    training, place = job.training, flags.quoted_command(job.argv)
    starts_own_ranks = (training.is_known_program and training.ranks) or (nodes > 1 and not training.launcher)
    if starts_own_ranks and not isinstance(job.config, FlagScript):
        env |= meeting
    env |= {name: RENDEZVOUS[name][0] for name in env.keys() & RENDEZVOUS.keys()}
    if place is not None and job.argv[place - 1].endswith(flags.MSRUN_SCRIPT):
        cards = training.ranks or "{devices}"
        several = (str(cards), "{master_addr}", "{port}", "{node_rank}") if nodes > 1 else ("{port}",)
        in_all = training.option("--worker_num") or str(cards)
        return replace(
            job, argv=(*job.argv[: place + 1], in_all, *several, MSRUN_LOGS, "True", _MSRUN_TIMEOUT), env=env
        )
    words, close = flags.editable(job.argv)
    command = TrainingCommand(tuple(word for word in words if word.partition("=")[0] not in MASKS.values()))
    launcher = _launcher_words(command.words[: command.entry], command.launcher, meeting, nodes)
    return replace(job, argv=close([*launcher, *command.words[command.entry :]]), env=env)


def _launcher_words(words: tuple[str, ...], launcher: str | None, meeting: Mapping[str, str], nodes: int) -> list[str]:
    # A launcher's own flags end where the trainer's interpreter or `-m` begins.
    start = max((place for place, word in enumerate(words) if Path(word).name in LAUNCHERS), default=0)
    ends = (at for at, word in enumerate(words) if word in ("-m", "--module") or PYTHON.fullmatch(Path(word).name))
    end = next((at for at in ends if at > start), len(words))
    words, interpreter = words[:end], words[end:]
    wanted: dict[str, str] = {}
    for name, (placeholder, spellings) in RENDEZVOUS.items():
        used = [flag for flag in spellings if flags.has_flag(words, flag)]
        usual = spellings[-1 if launcher == "accelerate" else 0]
        is_needed = name in meeting and launcher in ("torchrun", "msrun", "deepspeed", "accelerate")
        wanted |= dict.fromkeys(used or [usual] * is_needed, placeholder)
    if endpoint := next((flag for flag in ("--rdzv_endpoint", "--rdzv-endpoint") if flags.has_flag(words, flag)), None):
        wanted = {endpoint: "{master_addr}:{port}"}
    if "--standalone" in words:  # torchrun then finds a free port itself.
        wanted = {}
    if launcher == "msrun":
        wanted |= {"--join": "True", "--log_dir": MSRUN_LOGS}
    if launcher == "torchrun" and nodes > 1 and not flags.has_flag(words, "--nnodes"):
        wanted["--nnodes"] = str(nodes)
    # Given any of these, the launcher ignores the cards that the trial was granted.
    for flag in {"deepspeed": ("--num_gpus", "--include"), "accelerate": ("--gpu_ids",)}.get(launcher or "", ()):
        words = flags.drop_flag(words, flag, values=1)
    for flag, value in wanted.items():
        words = flags.set_flag(words, flag, value) if flags.has_flag(words, flag) else (*words, f"{flag}={value}")
    return [*words, *interpreter]
