"""Sample jobs, and what they become once edits are applied."""

import shlex
import shutil
from dataclasses import replace
from pathlib import Path

from autotune import stacks
from autotune.core.placeholders import fill

SAMPLES = Path(__file__).with_name("samples")


def job_of(folder, stack, config=None, flags="", *, devices=8, command=None, **keys):
    """A copy of a sample config, with `keys` (`__` for a dot) written into it."""
    stack = stacks.STACKS[stack]
    shutil.copytree(SAMPLES, folder, dirs_exist_ok=True)
    loaded = config and stacks.load_config(folder / config, stack)
    if keys:
        loaded.path.write_text(loaded.rewrite({key.replace("__", "."): value for key, value in keys.items()}))
        loaded = stacks.load_config(loaded.path, stack)
    argv = shlex.split(f"{command or stack.command} {flags}")
    return stack, stacks.Job(loaded, tuple(argv), {}, devices, folder)


def applied(stack, job, edits):
    """The job that the trainer would be given, read afresh from its rewritten file."""
    config = job.config
    if edits.keys:
        keys = {key: fill(v, {"out": "/trial/out"}) if isinstance(v, str) else v for key, v in edits.keys.items()}
        copy = config.path.with_name(f"edited-{config.path.name}")
        copy.write_text(config.rewrite(keys))
        config = stacks.load_config(copy, stack)
    return replace(job, config=config, argv=edits.argv, env=edits.env)


def edits_for(stack, job, **changes):
    return stack.write(stack.resolve(job), changes)


def isolated(stack, job):
    return stack.isolate(stack.resolve(job))
