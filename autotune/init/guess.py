"""The command of a user who gave `init` only a config."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from pathlib import Path

from autotune.configs import Config
from autotune.core.spec import Request
from autotune.stacks import Job, Stack

# Keys that all stand in the config of one well-known trainer, and its command.
_BY_KEYS = (
    (("finetuning_type", "stage"), "llamafactory-cli train {config}"),
    (("cutoff_len", "template"), "llamafactory-cli train {config}"),
    (("lr0", "imgsz"), "yolo train cfg={config}"),
    (("zero_optimization",), "python train.py --deepspeed {config}"),
    (("train_micro_batch_size_per_gpu",), "python train.py --deepspeed {config}"),
    (("fp16.enabled", "train_batch_size"), "python train.py --deepspeed {config}"),
)
_MMENGINE_CONFIG = re.compile(r"^\W?(_base_|optim_wrapper|train_cfg|train_dataloader)\s*=", re.MULTILINE)
_RUNS_ITSELF = re.compile(r"__main__|\.backward\(|\.(train|fit)\(")


def usual_command(config: Config | None, stack: Stack | None) -> list[str]:
    if config is None:
        return shlex.split(stack.command) if stack else []
    suffix = config.path.suffix.lower()
    if suffix == ".sh":
        return ["bash", "{config}"]
    if suffix == ".py" and _RUNS_ITSELF.search(config.text):
        return ["python", "{config}"]
    if suffix == ".py" and _MMENGINE_CONFIG.search(config.text):
        return ["python", "tools/train.py", "{config}", "--work-dir", "work_dirs"]
    if stack is None and isinstance(config.get("defaults"), list):  # Hydra's
        return ["python", "train.py", "--config-path", str(config.path.parent), "--config-name", config.path.stem]
    known = (command for keys, command in _BY_KEYS if all(key in config for key in keys))
    return shlex.split(next(known, stack.command if stack else "python train.py --config {config}"))


def completed(job: Job, stack: Stack | None, request: Request) -> tuple[str, ...]:
    """The guessed command, with a launcher and the repo's own switches for the number of cards."""
    argv, is_distributed = _with_script_found(job.argv, job.workdir), request.device != "CPU" and request.devices > 1
    if argv[0] != "python":
        return argv
    if stack:
        argv += _distribution_args(job, stack, is_distributed)
        argv += tuple(stack.init_args(stack.resolve(Job(job.config, argv, job.env, job.devices, job.workdir))))
    if not (stack and is_distributed):
        return argv if shutil.which("python") else ("python3", *argv[1:])
    if stack.launcher == "msrun":
        in_all = f"{request.devices:g}" if request.nodes > 1 else "{devices}"
        return ("msrun", f"--worker_num={in_all}", "--local_worker_num={devices}", *argv[1:])
    return ("torchrun", "--nproc_per_node={devices}", *argv[1:])


def _distribution_args(job: Job, stack: Stack, is_distributed: bool) -> tuple[str, ...]:
    args = stack.resolve(job)
    switch = stack.distribution_switch(args)
    if switch is None or args.is_on(switch) == is_distributed:
        return ()
    # ModelZoo parses a flag as the type that its key has, and compares text with 'true'.
    spelling = {int: int(is_distributed), str: str(is_distributed).lower()}.get(
        type(args.given(switch)), is_distributed
    )
    flag = next(iter(stack.syntax.spell(switch)), None)
    return (flag, str(spelling)) if flag else (stack.syntax.overrides[0], f"{switch}={spelling}")


def _with_script_found(argv: tuple[str, ...], workdir: Path) -> tuple[str, ...]:
    """Some repos keep it one folder down."""
    if argv[1:] and argv[1].endswith(".py") and not os.path.exists(workdir / argv[1]):  # noqa: PTH110 (never raises)
        below = sorted(workdir.glob(f"*/{argv[1]}"))
        if len(below) == 1:
            return (argv[0], str(below[0].relative_to(workdir)), *argv[2:])
    return argv
