"""What each training repo calls its knobs, what it forbids, and what its config really means.

A stack is handed a job and hands back values or edits. It writes no file and knows nothing of targets or searches.
"""

from __future__ import annotations

import re
import shlex
from pathlib import Path

from autotune import configs
from autotune.commands import flag_script
from autotune.configs import prototxt
from autotune.core.errors import BadInputError
from autotune.stacks.job import Job
from autotune.stacks.repos.caffe import CAFFE, NVCAFFE
from autotune.stacks.repos.huggingface import HUGGINGFACE
from autotune.stacks.repos.megatron import MEGATRON
from autotune.stacks.repos.mindcv import MINDCV
from autotune.stacks.repos.mindformers import MINDFORMERS
from autotune.stacks.repos.mindocr import MINDOCR
from autotune.stacks.repos.mindyolo import MINDYOLO
from autotune.stacks.repos.modelzoo import MODELZOO
from autotune.stacks.repos.timm import TIMM
from autotune.stacks.stack import Stack

__all__ = ["NAMES", "Job", "Stack", "get", "load_config", "recognise", "recognise_job"]

_CERTAIN = 6  # two of a stack's own keys, or one and three that it shares with others
_KIT = Stack(name="kit", command="python train.py", in_trainer=True, can_attach=False)
_STACKS = {
    stack.name: stack
    for stack in (MINDCV, MINDYOLO, MINDOCR, MINDFORMERS, MODELZOO, MEGATRON, HUGGINGFACE, TIMM, CAFFE, NVCAFFE, _KIT)
}
NAMES = tuple(_STACKS)


def get(name: str) -> Stack:
    if name not in _STACKS:
        raise BadInputError(f"there is no stack named {name!r}; choose from {', '.join(NAMES)}")
    return _STACKS[name]


def load_config(path: Path, stack: Stack | None = None) -> configs.Config:
    """A config in its own format, with the stack's inheritance followed."""
    config = configs.load(path, base_key=stack.base_key if stack else None)
    if path.suffix.lower() in prototxt.SUFFIXES:
        return prototxt.read(config)
    if path.suffix.lower() == ".sh":
        return flag_script.read(config)
    return config


def recognise(config: configs.Config, *, prefer: Stack | None = None) -> Stack | None:
    """The stack whose keys the config has most of, if it has enough to be no other repo's."""
    best = max(_STACKS.values(), key=lambda stack: (stack.match_score(config), stack is prefer))
    has_own_key = any(key in config for key in best.signature)
    return best if has_own_key and best.match_score(config) >= _CERTAIN else None


def recognise_job(job: Job) -> Stack | None:
    """The stack that the config or the flags point to. Many scripts copy a stack's flags, so the code must agree."""
    training = job.training
    config = job.config or flag_script.read(configs.Config(Path("command.sh"), shlex.join(training.trainer_args)))
    code, by_keys = training.code(job.workdir), recognise(config)
    if by_keys and not by_keys.code_marker and not training.is_known_program:
        return by_keys
    if code is None:  # A config's keys identify its repo, but flags may be anyone's.
        return None if isinstance(config, flag_script.FlagScript) else by_keys
    marked = (stack for stack in (by_keys, *_STACKS.values()) if stack and re.search(stack.code_marker or "(?!)", code))
    return next((stack for stack in marked if stack.match_score(config) > 1), None)
