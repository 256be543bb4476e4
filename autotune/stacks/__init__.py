"""Where each training repo's values go and what it forbids, and how to tell which repo a job belongs to.

A stack is handed a job and hands back values or edits. It writes no file and knows nothing of targets or searches.
"""

import re
import shlex
from pathlib import Path

from autotune import configs
from autotune.commands import flag_script
from autotune.configs import prototxt
from autotune.stacks.job import Job, ResolvedArgs
from autotune.stacks.repos import caffe, huggingface, megatron, mindcv, mindformers, mindocr, mindyolo, modelzoo, timm
from autotune.stacks.stack import Stack

__all__ = ["KIT", "STACKS", "Job", "ResolvedArgs", "Stack", "load_config", "recognise", "recognise_job"]

_CERTAIN = 6  # A config reaches this with two of a repo's own keys, or with one and three that others have too.
KIT = Stack("kit", framework=None, command="python train.py")  # The kit takes any knob, from one variable.
_MINDSPORE = (mindcv.STACK, mindyolo.STACK, mindocr.STACK, mindformers.STACK, modelzoo.STACK)
_OTHERS = (megatron.STACK, huggingface.STACK, timm.STACK, caffe.STACK, caffe.NVIDIA, KIT)
STACKS = {stack.name: stack for stack in (*_MINDSPORE, *_OTHERS)}


def load_config(path: Path, stack: Stack | None = None) -> configs.Config:
    """Reads a config in its own format, and follows the stack's inheritance."""
    config = configs.load(path, base_key=stack.base_key if stack else None)
    if path.suffix.lower() in prototxt.SUFFIXES:
        return prototxt.read(config)
    return flag_script.read(config) if path.suffix.lower() == ".sh" else config


def recognise(config: configs.Config, *, prefer: Stack | None = None) -> Stack | None:
    """The stack whose keys the config has most of, if it has enough to be no other repo's."""
    best = max(STACKS.values(), key=lambda stack: (stack.signature.score(config), stack is prefer))
    has_own_key = any(key in config for key in best.signature.own.split())
    return best if has_own_key and best.signature.score(config) >= _CERTAIN else None


def recognise_job(job: Job) -> Stack | None:
    """The stack that the config or the flags point to. Many scripts copy a stack's flags, so the code must agree."""
    training = job.training
    config = job.config or flag_script.read(configs.Config(Path("command.sh"), shlex.join(training.trainer_args)))
    code, by_keys = training.code(job.workdir), recognise(config)
    if by_keys and not by_keys.signature.code and not training.is_known_program:
        return by_keys
    if code is None:  # A config's keys identify its repo, but flags may be anyone's.
        return None if isinstance(config, flag_script.FlagScript) else by_keys
    likely = (stack for stack in (by_keys, *STACKS.values()) if stack and stack.signature.score(config) > 1)
    return next((stack for stack in likely if stack.signature.code and re.search(stack.signature.code, code)), None)
