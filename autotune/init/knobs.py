"""Knobs that no stack declares, found by the usual names of their flags and keys."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from os.path import isfile
from typing import Any

from autotune.commands import flags
from autotune.commands.flag_script import FlagScript
from autotune.configs import Config
from autotune.configs.tree import listed, scalar
from autotune.core.recipe import AMP_LEVEL, DYNAMIC, LOSS_SCALE, LR, SEED, WARMUP
from autotune.stacks import Job
from autotune.stacks.knobs import HALF_TYPES, O_LEVELS
from autotune.stacks.repos.huggingface import is_deepspeed

_OUTPUT = "output"
_NAMES = {
    AMP_LEVEL: r"(ms_)?amp_level|(apex_)?opt_level|(use_)?(amp|fp16|bf16)|(torch_)?dtype",
    LOSS_SCALE: r"loss_scale(_value)?",
    LR: r"((base|init|initial|max|peak)_)?(lr|learning_rate)|lr_(init|max)|lr0|blr",
    WARMUP: r"(lr_|num_)?warm_?up(_(epochs?|steps?|iters|iterations|updates|ratio|proportion))?",
    SEED: r"(random_|manual_)?seed",
    _OUTPUT: r"(output|out|work|save|ckpt_save)_?dir",
}
_DTYPES = ["float32", "bfloat16", "float16"]  # safest first


@dataclass(frozen=True)
class FoundKnob:
    binding: Mapping[str, Any]  # its entry in `trial.knobs`
    search: Mapping[str, Any] | None = None
    start: str | None = None


def find_knobs(job: Job) -> dict[str, FoundKnob]:
    """Prefers a flag to a key. Where two names could be the knob, neither is taken, and attach applies it."""
    training = job.training
    given = flags.named_values(training.trainer_args)
    if training.script:  # Only the flags that the script passes on are knobs.
        given = dict(item for item in flags.named_values(job.argv).items() if item in given.items())
    in_command = {flag: True if text is None else scalar(text) for flag, text in given.items()}
    keys = {} if is_deepspeed(job) else _keys(job, training.words)
    found = {}
    for knob, pattern in _NAMES.items():
        for kind, values in (("flag", in_command), ("key", keys)):
            named = [name for name in values if re.fullmatch(pattern, flags.key(name).rpartition(".")[2].lower())]
            usable = [made for name in named if (made := _knob(knob, kind, name, values[name], given.get(name)))]
            if knob == AMP_LEVEL:  # A named level is preferred to an on/off switch.
                usable = [made for made in usable if "values" not in made.binding] or usable
            if len(usable) == 1 and (len(named) == 1 or knob == AMP_LEVEL):
                found[knob] = usable[0]
            if named:
                break
    if training.trainer.endswith("yolo") and (in_command.get("optimizer") or keys.get("optimizer") or "auto") == "auto":
        found.pop(LR, None)  # Ultralytics then chooses the LR itself.
    return deepspeed_knobs(job) | found


def deepspeed_knobs(job: Job) -> dict[str, FoundKnob]:
    """DeepSpeed casts the model and scales the loss itself, so both go by the keys of its JSON."""
    config = job.config if is_deepspeed(job) else None
    half = next((half for half in ("fp16", "bf16") if config and config.get(f"{half}.enabled") is True), None)
    if config is None or half is None:
        return {}
    off, other = {f"{half}.enabled": False}, "bf16" if half == "fp16" else "fp16"
    levels = {"fp32": off, other: off | {f"{other}.enabled": True}, half: {f"{half}.enabled": True}}
    values = {level: {"keys": levels[level]} for level in HALF_TYPES}
    scale = {"key": "fp16.loss_scale", "values": {DYNAMIC: {"keys": {"fp16.loss_scale": 0}}}}
    start = None if "fp16.loss_scale" in config else DYNAMIC
    scaled = {LOSS_SCALE: FoundKnob(scale, {"choices": [128, 1024, 16384, DYNAMIC]}, start)} if half == "fp16" else {}
    return {AMP_LEVEL: FoundKnob({"values": values}, {"choices": list(values)}), **scaled}


def _keys(job: Job, words: tuple[str, ...]) -> dict[str, Any]:
    """The keys that take effect in a trial's copy of the config."""
    config = job.config
    if config is None or not can_be_copied(config, job):
        return {}
    if isinstance(config, FlagScript):  # The script may have flags for other commands too.
        passed = {flags.key(flag) for flag in flags.named_values(words)}
        passed -= {flags.key(flag) for flag in flags.named_values(job.argv)}
        return {key: value for key, value in config.data.items() if key in passed}
    # A key that the command names, as in `--opts KEY VALUE`, is overridden there.
    return {key: value for key, value in config.leaves().items() if key not in words}


def can_be_copied(config: Config, job: Job) -> bool:
    """False if the config includes a neighbour in a way that a copy would lose, such as Hydra's `defaults`."""
    items = (item for key, value in config.leaves().items() if key != config.base_key for item in listed(value))
    files = (item for item in items if isinstance(item, str) and item.endswith((".yaml", ".yml", ".json")))
    includes = any(isfile(config.path.parent / name) and not isfile(job.workdir / name) for name in files)  # noqa: PTH113
    return config.is_opaque or not (includes or isinstance(config.get("defaults"), list))


def _knob(knob: str, kind: str, name: str, value: Any, written: str | None) -> FoundKnob | None:
    place, is_number = {kind: name}, isinstance(value, int | float) and not isinstance(value, bool)
    if knob == AMP_LEVEL and value is True:
        return _half_precision_switch(kind, name, written)
    if knob == AMP_LEVEL and (value in _DTYPES or value in O_LEVELS):
        return FoundKnob(place, {"choices": _DTYPES if value in _DTYPES else ["O0", "O1", "O2"]})
    if knob == LOSS_SCALE and (is_number or value == DYNAMIC):
        return FoundKnob(place, {"choices": [1, 128, 1024, 16384]})
    if knob == LR and is_number and value > 0:
        return FoundKnob(place, {"low": 0.1, "high": 3, "log": True, "relative": True, "integer": False})
    if knob == WARMUP and is_number and value >= 0:
        return FoundKnob(place, _warmups(name.lower(), value))
    if knob == SEED and is_number:
        return FoundKnob(place)
    if knob == _OUTPUT and isinstance(value, str) and not value.startswith(("{out}", "{dir}")):
        return FoundKnob(place, start="{out}")
    return None


def _half_precision_switch(kind: str, name: str, written: str | None) -> FoundKnob | None:
    off: dict[str, Any] = {}
    on: dict[str, Any] = {"args": [name]}
    if kind == "key":
        off, on = {"keys": {name: False}}, {"keys": {name: True}}
    elif written is not None:
        if name.startswith("-"):  # argparse takes `--amp False` for true in many scripts. An override is read as YAML.
            return None
        off, on = {"args": [f"{name}=False"]}, {"args": [f"{name}={written}"]}
    values = {"fp32": off, "bf16" if "bf16" in name else "fp16": on}
    return FoundKnob({"values": values}, {"choices": list(values)})


def _warmups(name: str, start: float) -> dict[str, Any]:
    if name.endswith(("ratio", "proportion")) or (0 < start < 1 and "epoch" not in name):
        return {"choices": [0.03, 0.1, 0.2]}
    return {"choices": [2, 4], "relative": True} if start else {"choices": [1, 3] if "epoch" in name else [100, 500]}
