"""How and where the user's training starts, worked out from their checkout and this machine."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from autotune.configs import Config
from autotune.engines.devices import this_machine
from autotune.scaffold.wishes import Wishes
from autotune.stacks import Stack
from autotune.values.errors import BadInputError
from autotune.values.spec import Request

_CARDS_IN_A_SERVER = 8
_DISTRIBUTED = ("distribute", "system.distribute", "is_parallel", "use_parallel", "run_distribute")
_ON_PYTORCH = ("timm", "huggingface", "megatron")
_TORCHRUN = "torchrun --nproc_per_node={devices} --master_port={port}"
_MSRUN = (
    "msrun --worker_num={devices} --local_worker_num={devices} --master_port={port} --join=True --log_dir={out}/msrun"
)
_MSRUN_LOGS = "{out}/msrun/worker_*.log"


@dataclass(frozen=True)
class Launch:
    command: str
    workdir: Path
    resources: Mapping[str, float]
    log_files: str | None
    notes: tuple[str, ...]


def find_launch(wishes: Wishes, config: Config | None, stack: Stack | None) -> Launch:
    notes: list[str] = []
    resources = wishes.resources or _resources(config, notes)
    command = wishes.command or (stack.command if stack else "python train.py --config {config}")
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise BadInputError(f"--command cannot be split into arguments: {str(error).lower()}.") from None
    script = next((word for word in words if word.endswith((".py", ".sh"))), None)
    workdir = wishes.workdir or _folder_with(script, config) or Path.cwd()
    if script and not os.path.exists(workdir / script):  # noqa: PTH110
        below = [] if wishes.command else sorted(workdir.glob(f"*/{script}"))
        if len(below) == 1:
            command = command.replace(script, shlex.quote(str(below[0].relative_to(workdir))), 1)
        else:
            notes.append(f"{script} is not in {workdir}: set trial.workdir, or trial.command.")
    if wishes.command:
        return Launch(_with_placeholder(command, words, config, workdir), workdir, resources, None, tuple(notes))
    log_files = None
    request = Request(resources)
    if command.startswith("python ") and stack and request.device != "CPU" and request.devices > 1:
        launcher, log_files = (_TORCHRUN, None) if stack.name in _ON_PYTORCH else (_MSRUN, _MSRUN_LOGS)
        command = launcher + command.removeprefix("python")
    elif command.startswith("python ") and not shutil.which("python"):
        command = "python3" + command.removeprefix("python")
    return Launch(command, workdir, resources, log_files, tuple(notes))


def _resources(config: Config | None, notes: list[str]) -> dict[str, float]:
    here = Request(this_machine().resources)
    switch = next((key for key in _DISTRIBUTED if config and config.get(key) is True), None)
    if switch is None:
        return {here.device: 1}
    if here.device == "CPU":
        notes.append(f"{switch} is on and this machine has no cards, so trial.resources assumes a server of NPUs.")
        return {"NPU": _CARDS_IN_A_SERVER}
    return {here.device: min(here.devices, _CARDS_IN_A_SERVER)}


def _folder_with(script: str | None, config: Config | None) -> Path | None:
    """Where the user stands, or else the top of the checkout that holds the config."""
    folders = (Path.cwd(), *(config.path.parents if config else ()))
    return next((folder for folder in folders if script and os.path.isfile(folder / script)), None)  # noqa: PTH113


def _with_placeholder(command: str, words: list[str], config: Config | None, workdir: Path) -> str:
    """The command as the user types it names their own config."""

    def swapped(word: str) -> str:
        flag, path = re.split(r"(?<==)", word, maxsplit=1) if re.match(r"-[^=]*=", word) else ("", word)
        is_config = config and os.path.realpath(config.path) in (
            os.path.realpath(at / path) for at in (workdir, Path())
        )
        return f"{flag}{{config}}" if is_config else word

    for word in words:
        if swapped(word) != word:
            spelling = r"""['"]?""".join(["", *map(re.escape, word), ""]).replace(r"\ ", r"\\?\ ")
            command = re.sub(rf"(?<!\S){spelling}(?!\S)", swapped(word), command)
    return command
