"""What each training repo calls its knobs, what it forbids, and what its config really means.

A stack is handed a job and hands back values or edits. It writes no file and knows nothing of targets or searches.
"""

from __future__ import annotations

from pathlib import Path

from autotune import configs
from autotune.stacks import flag_script, prototxt
from autotune.stacks.caffe import CAFFE, NVCAFFE
from autotune.stacks.flags import drop_flag, flag_values, get_flag, has_flag, quoted_command, set_flag
from autotune.stacks.huggingface import HUGGINGFACE
from autotune.stacks.job import Edits, Job
from autotune.stacks.megatron import MEGATRON
from autotune.stacks.mindcv import MINDCV
from autotune.stacks.mindformers import MINDFORMERS
from autotune.stacks.mindocr import MINDOCR
from autotune.stacks.mindyolo import MINDYOLO
from autotune.stacks.modelzoo import MODELZOO
from autotune.stacks.stack import Stack
from autotune.stacks.timm import TIMM
from autotune.values.errors import BadInputError

__all__ = [
    "NAMES",
    "Edits",
    "Job",
    "Stack",
    "drop_flag",
    "flag_values",
    "get",
    "get_flag",
    "has_flag",
    "load_config",
    "quoted_command",
    "recognise",
    "set_flag",
]

_KIT = Stack(name="kit", command="python train.py", in_trainer=True)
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
    if path.suffix.lower() == ".sh" and stack in (None, MEGATRON):
        return flag_script.read(config)
    return config


def recognise(config: configs.Config, *, prefer: Stack | None = None) -> Stack | None:
    """The stack whose telltale keys the config has most of. One alone proves little, unless it names a base file."""
    for stack in _STACKS.values():
        if stack.base_key and stack.base_key in config:
            return stack
    best = max(_STACKS.values(), key=lambda stack: (stack.likeness(config), stack is prefer))
    return best if best.likeness(config) > 3 else None
