"""MindSpore ModelZoo: a script for each model, and a YAML file whose top-level scalars are also flags.

The configs keep keys that their scripts do not use, so a key counts only if the script's text reads it.
"""

import functools
import re
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path

from autotune.core.recipe import AMP_LEVEL, LOSS_SCALE, LR, OVERFLOW_MODE, SEED, WARMUP, Recipe
from autotune.stacks import knobs
from autotune.stacks.job import ResolvedArgs
from autotune.stacks.knobs import OPTIMIZER_SCALE, Dynamic, Fixed, Policy, policy_of
from autotune.stacks.stack import FindSetting, Stack, StackSignature

IS_DYNAMIC = "is_dynamic_loss_scale"
_LR_KEYS = ("lr_max", "learning_rate", "lr", "base_lr", "lr_init")
_SEED_KEYS = ("random_seed", "seed")
_CHECKPOINT_KEYS = ("ckpt_path", "checkpoint_path", "save_checkpoint_path", "save_ckpt_path", "ckpt_save_dir")
_CONFIG = r"(?i:conf|cfg|arg|hparam)\w*"
_READ = re.compile(rf"""{_CONFIG}(?:(?:\.get\(|\[|, )["']|\.)(\w+)\b(?! *=[^=])""")
_OVERWRITTEN = re.compile(rf"(?m)^ {{0,4}}\w*{_CONFIG}\.(\w+) *= *(?:[\d.]+|True|False|\w+\(\)) *$")
_OPTIMIZER_DIVIDES = re.compile(
    r"\b(?:Momentum|SGD|Ada\w+|RMSProp|FTRL)\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\.loss_scale\b"
)


@functools.lru_cache(maxsize=64)
def _read_source(script: Path, modified: int) -> tuple[str, frozenset[str]]:
    files = filter(Path.is_file, (script, *sorted(script.parent.glob("src/**/*.py"))))
    texts = [re.sub(r"#.*", "", path.read_text("utf-8", "replace")) for path in files]
    return texts[0], frozenset(_READ.findall("\n".join(texts))) - set(_OVERWRITTEN.findall(texts[0]))


def source(args: ResolvedArgs) -> tuple[str, frozenset[str]]:
    """The training script's code, and the keys that it and its `src` folder read. A missing script gives neither."""
    job = args.job
    scripts = [job.workdir / word for word in (job.training.trainer, *job.training.trainer_args)]
    scripts += [folder / "train.py" for folder in job.config.path.parents[:3]] if job.config else []
    found = [_read_source(path, path.stat().st_mtime_ns) for path in scripts if path.suffix == ".py" and path.is_file()]
    # A wrapper beside the script has the same `src` folder, but it neither trains nor reads a key itself.
    trainers = (source for source in found if "Model(" in source[0] or any(map(args.has, _READ.findall(source[0]))))
    return next(chain(trainers, (source for source in found if any(map(args.has, source[1])))), ("", frozenset()))


def _in_effect(args: ResolvedArgs, *keys: str) -> list[str]:
    code, read = source(args)
    return [key for key in keys if args.has(key) and (key in read or not code)]


def _first(*keys: str) -> FindSetting:
    return lambda args: next(iter(_in_effect(args, *keys)), None)


def _needs(*keys: str) -> knobs.WhyNot:
    def why_not(args: ResolvedArgs) -> str | None:
        if present := args.first(*keys):
            return None if _in_effect(args, *keys) else f"the script does not read the config's {present}"
        return f"the config has no {' or '.join(keys)}: it is set in the training script's code"

    return why_not


def alexnet_dataset(args: ResolvedArgs) -> str | None:
    """The data set if the model is AlexNet, whose script treats each in a way of its own. Otherwise `None`."""
    named = "".join(args.text(key) for key in ("model_name", "net_name", "air_name", "file_name", "ckpt_file"))
    is_alexnet = "alexnet" in named.lower() if named else args.has("dataset_name") and args.has("learning_rate")
    return args.text("dataset_name") if is_alexnet else None


def alexnet_lr_factor(args: ResolvedArgs) -> int:
    """What AlexNet's script multiplies the LR by. Its latest copies leave that to a separate config."""
    code, _ = source(args)
    scales = not code or re.search(r"learning_rate\s*\*=?\s*(\w+\.)?device_num", code)
    return args.devices if alexnet_dataset(args) == "cifar10" and scales else 1


def wrong_card_counts(args: ResolvedArgs) -> list[str]:
    """The keys from which a distributed run takes the number of cards, and which give another number."""
    is_distributed = args.devices > 1 and STACK.is_distributed(args.job)
    keys, code = _in_effect(args, "device_num", "rank_size") if is_distributed else [], source(args)[0]
    return [key for key in keys if args.number(key) != args.devices and not re.search(rf"\.{key}\s*=[^=]", code)]


def lr_keys(args: ResolvedArgs) -> list[str]:
    """The keys that may hold the peak LR. Beside another key, `lr_init` is where the warm-up starts."""
    keys, net = _in_effect(args, *_LR_KEYS), args.text("net_name")
    known = "lr" if net == "resnet101" else "lr_max" if "resnet" in net else alexnet_dataset(args) and "learning_rate"
    return [known] if known in keys else [key for key in keys if key != "lr_init"] or keys


def _why_no_lr(args: ResolvedArgs) -> str | None:
    if len(keys := lr_keys(args)) > 1:
        return f"the script may take it from {' or '.join(keys)}, so name the one as trial.knobs.lr: {{key: ...}}"
    return _needs(*_LR_KEYS)(args)


def _why_no_scale(args: ResolvedArgs) -> str | None:
    is_ignored = alexnet_dataset(args) == "cifar10"
    return "AlexNet's script ignores the loss scale on CIFAR-10" if is_ignored else _needs("loss_scale")(args)


def divides_twice(args: ResolvedArgs, *, dynamic: bool) -> bool:
    """True if the train step unscales the gradient under such a scale, and the optimizer divides by `loss_scale`."""
    code, _ = source(args)
    if alexnet_dataset(args) == "cifar10" or (code and not _OPTIMIZER_DIVIDES.search(code)):
        return False
    if dynamic:
        return not re.search(r"\.loss_scale\s*=\s*1\b", code)
    # A fixed manager unscales only if it drops overflowed steps, which is its default.
    managers = re.findall(r"FixedLossScaleManager\(([^()]*)\)", code)
    return bool(managers) and all("," not in given or "True" in given for given in managers)


def _why_no_optimizer_scale(args: ResolvedArgs) -> str | None:
    is_apart = args.is_on(IS_DYNAMIC) and args.count("loss_scale") > 1 and divides_twice(args, dynamic=True)
    return None if is_apart else "the optimizer has no loss scale of its own"


def _read_scale(args: ResolvedArgs) -> Policy | None:
    if alexnet_dataset(args) == "cifar10":
        return Fixed(1)
    scale = args.number("loss_scale")
    return Dynamic() if args.is_on(IS_DYNAMIC) else None if scale is None else Fixed(scale)


def _write_scale(args: ResolvedArgs, policy: Policy) -> None:
    dynamic = isinstance(policy, Dynamic)
    if args.has(IS_DYNAMIC):
        is_bool = args.text(IS_DYNAMIC).lower() in ("true", "false")
        args.set(IS_DYNAMIC, dynamic if is_bool else int(dynamic))
    # The optimizer divides by loss_scale even when the dynamic scale has already been taken out.
    args.set("loss_scale", policy.scale if isinstance(policy, Fixed) else 1)


def _rules(args: ResolvedArgs, recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    policy = policy_of(recipe) if LOSS_SCALE in changed else None
    if isinstance(policy, Dynamic) and not args.has(IS_DYNAMIC):
        yield f"the config has no {IS_DYNAMIC}, so this script has only a fixed loss scale"
    if policy == Fixed(1) and re.search(r"loss_scale\s*//\s*2", source(args)[0]):
        yield "this script halves the loss scale and rounds it down, so at 1 it learns nothing"
    if isinstance(policy, Fixed) and policy.scale > 1 and divides_twice(args, dynamic=False):
        yield "this script divides the gradient by a fixed loss scale twice, so the scale would act as a lower LR"
    if policy and OPTIMIZER_SCALE in changed:
        yield f"a new loss scale sets {OPTIMIZER_SCALE} too"


STACK = Stack(
    name="modelzoo",
    framework="mindspore",
    command="python train.py --config_path {config}",
    signature=StackSignature(
        own=f"enable_modelarts checkpoint_url lr_decay_mode sink_size file_format ckpt_file {IS_DYNAMIC}",
        shared="data_url train_url output_path device_target lr_max dataset_name net_name epoch_size save_checkpoint",
    ),
    bindings={
        AMP_LEVEL: knobs.word("amp_level", knobs.O_LEVELS, why_not=_needs("amp_level")),
        **knobs.unless(_why_no_scale, knobs.scale_knobs(_read_scale, _write_scale, parts=())),
        OPTIMIZER_SCALE: knobs.number("loss_scale", why_not=_why_no_optimizer_scale),
        LR: knobs.number(lambda args: lr_keys(args)[0], why_not=_why_no_lr),
        WARMUP: knobs.number("warmup_epochs", whole=True, why_not=_needs("warmup_epochs")),
        OVERFLOW_MODE: knobs.MINDSPORE_OVERFLOW_MODE,
        SEED: knobs.number(lambda args: _in_effect(args, *_SEED_KEYS)[0], why_not=_needs(*_SEED_KEYS)),
    },
    metric_switch=_first("run_eval", "train_with_eval", "eval_while_train"),
    distribution_switch=_first("run_distribute", "is_distributed", "distribute", "distributed"),
    isolation={
        # Checkpoints go one folder down, because some scripts add the rank to the folder's name.
        **dict.fromkeys(_CHECKPOINT_KEYS, "{out}/checkpoints"),
        **dict.fromkeys(("output_dir", "outputs_dir", "output_path"), "{out}"),
        "device_id": 0,
    },
    fresh_start={
        "resume_ckpt": {"resume_ckpt": ""},
        "has_trained_epoch": {"pre_trained": "", "has_trained_epoch": 0, "has_trained_step": 0},
    },
    rules=_rules,
    longest_warmup=lambda args: args.number("epoch_size", "max_epoch", "epochs", "num_epochs"),
    final_lr="lr_end",
    refusals=(r"error: argument --\w+: invalid (int|float) value", r"ValueError: Only `loss_scale_manager=None`"),
)
