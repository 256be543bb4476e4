"""MindSpore ModelZoo: a script for each model, and a YAML file whose top-level scalars are also flags.

The scripts differ from model to model and from year to year, so a script that can be read decides which keys count.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator

from autotune.core.findings import Mismatch
from autotune.core.recipe import (
    AMP_LEVEL,
    DROP_OVERFLOW,
    FP32_OPS,
    LOSS_SCALE,
    LOSS_SCALE_START,
    LOSS_SCALE_WINDOW,
    LR,
    SEED,
    WARMUP,
    Recipe,
)
from autotune.stacks import common, knob_types
from autotune.stacks.resolved_args import ResolvedArgs
from autotune.stacks.scaling import USUAL_START, Dynamic, Fixed, Policy, policy_of, scale_knobs
from autotune.stacks.script_source import keys_in_effect, script_code, source_files
from autotune.stacks.stack import CARD_COUNT, Stack
from autotune.stacks.training_setup import (
    LEVELS,
    Quantity,
    Schedule,
    Span,
    TrainingSetup,
    optimizer_family,
    quantity,
    span,
)

_DYNAMIC = "is_dynamic_loss_scale"
_LR_KEYS = ("lr_max", "learning_rate", "lr", "base_lr", "lr_init")
_SEED_KEYS = ("random_seed", "seed")
_DISTRIBUTION_KEYS = ("run_distribute", "is_distributed", "distribute", "distributed")
_EVALUATION_KEYS = ("run_eval", "train_with_eval", "eval_while_train")
_EPOCH_KEYS = ("epoch_size", "max_epoch", "epochs", "num_epochs")
_OUTPUT_KEYS = (
    *("ckpt_path", "checkpoint_path", "save_checkpoint_path", "save_ckpt_path", "ckpt_save_dir"),
    *("output_dir", "outputs_dir", "output_path"),
)
_SHAPES = {"cosine_annealing": "cosine", "steps": "step", "poly": "polynomial"}


def _first(*keys: str) -> Callable[[ResolvedArgs], str | None]:
    return lambda args: next(iter(keys_in_effect(args, keys)), None)


def _is_alexnet(args: ResolvedArgs) -> bool:
    named = " ".join(args.text(key) for key in ("model_name", "net_name", "air_name", "file_name", "ckpt_file"))
    if named.strip():
        return "alexnet" in named.lower()
    return args.has("dataset_name") and args.has("learning_rate")


def _is_cifar_alexnet(args: ResolvedArgs) -> bool:
    return _is_alexnet(args) and args.text("dataset_name") == "cifar10"


def _cifar_factor(args: ResolvedArgs) -> int:
    """What AlexNet's script multiplies the LR by. Its latest copies leave that to a separate config."""
    script = script_code(args)
    scales = not script or re.search(r"learning_rate\s*\*=?\s*(\w+\.)?device_num", script)
    return args.devices if _is_cifar_alexnet(args) and scales else 1


def _replicas(args: ResolvedArgs) -> int:
    switch = _first(*_DISTRIBUTION_KEYS)(args)
    return common.replicas(args, switch) if switch else args.devices


def _card_count_keys(args: ResolvedArgs) -> list[str]:
    """Those from which a distributed run takes the number of cards, and which give another."""
    keys = keys_in_effect(args, ("device_num", "rank_size")) if _replicas(args) > 1 and common.shows_flags(args) else []
    return [
        key
        for key in keys
        if args.number(key) != args.devices and not re.search(rf"\.{key}\s*=[^=]", script_code(args))
    ]


def _lr_keys(args: ResolvedArgs) -> list[str]:
    keys, net = keys_in_effect(args, _LR_KEYS), args.text("net_name")
    usual = (
        "lr" if net == "resnet101" else "lr_max" if "resnet" in net else "learning_rate" if _is_alexnet(args) else ""
    )
    if usual in keys and not source_files(args):
        return [usual]
    return [key for key in keys if key != "lr_init"] or keys  # beside another, it is where the warm-up starts


def _lr_key(args: ResolvedArgs) -> str:
    return next(iter(_lr_keys(args)), "lr")


def _why_no_lr(args: ResolvedArgs) -> str | None:
    if len(keys := _lr_keys(args)) > 1:
        return f"the script may take it from {' or '.join(keys)}, so name the one as trial.knobs.lr: {{key: ...}}"
    return _needs(*_LR_KEYS)(args)


def _needs(*keys: str) -> knob_types.WhyNot:
    def why_not(args: ResolvedArgs) -> str | None:
        if present := args.first(*keys):
            return None if keys_in_effect(args, keys) else f"the script does not read the config's {present}"
        return f"the config has no {' or '.join(keys)}: {common.IN_CODE}"

    return why_not


def _why_no_scale(args: ResolvedArgs) -> str | None:
    if _is_cifar_alexnet(args):
        return "AlexNet's script ignores the loss scale on CIFAR-10"
    return _needs("loss_scale")(args)


def _read_scale(args: ResolvedArgs) -> Policy | None:
    if _is_cifar_alexnet(args):
        return Fixed(1)
    if args.is_on(_DYNAMIC):
        return Dynamic(USUAL_START, 2000)
    scale = args.number("loss_scale")
    return None if scale is None else Fixed(scale)


def _write_scale(args: ResolvedArgs, policy: Policy) -> None:
    dynamic = isinstance(policy, Dynamic)
    if args.has(_DYNAMIC):
        is_bool = args.text(_DYNAMIC).lower() in ("true", "false")
        args.set(_DYNAMIC, dynamic if is_bool else int(dynamic))
    # The optimizer divides by loss_scale even when the dynamic scale has already been taken out.
    args.set("loss_scale", policy.scale if isinstance(policy, Fixed) else 1)


def _outputs(args: ResolvedArgs) -> None:
    for key in _OUTPUT_KEYS:
        if args.text(key) and not args.text(key).endswith(".ckpt"):
            # A folder inside: some scripts add the rank to the name.
            args.send_to_out(key, "{out}/checkpoints" if "output" not in key else "{out}")
    common.use_first_card(args, "device_id")


def _fresh_start(args: ResolvedArgs) -> None:
    args.stop_resuming("resume_ckpt", "")
    if args.number("has_trained_epoch"):  # without it, pre_trained is the weights to fine-tune
        args.stop_resuming("pre_trained", "")
        for key in filter(args.has, ("has_trained_epoch", "has_trained_step")):
            args.set(key, 0)


def _rules(args: ResolvedArgs, recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    if isinstance(policy_of(recipe), Dynamic) and not args.has(_DYNAMIC):
        yield f"the config has no {_DYNAMIC}, so this script has only a fixed loss scale"
    if LOSS_SCALE in changed and policy_of(recipe) == Fixed(1) and re.search(r"loss_scale\s*//\s*2", script_code(args)):
        yield "this script halves the loss scale and rounds it down, so at 1 it learns nothing"


def _epochs(args: ResolvedArgs) -> float | None:
    epochs = args.number(args.first(*_EPOCH_KEYS) or "epoch_size")
    return epochs and epochs * (2 if _cifar_factor(args) > 1 else 1)


def _lr(args: ResolvedArgs) -> Quantity | None:
    factors: dict[str, float] = {"devices": _cifar_factor(args)}
    if re.search(r"lr_max\s*/\s*8\s*\*\s*config\.device_num", script_code(args)) and _lr_key(args) == "lr_max":
        stated = args.count("device_num") if common.shows_flags(args) else args.devices
        factors["(device_num / 8)"] = stated / 8
    return quantity(args, _lr_key(args), factors)


def _schedule(args: ResolvedArgs) -> tuple[Schedule | None, Span | None]:
    """With its warm-up. AlexNet's are in its code."""
    if _is_cifar_alexnet(args):
        return Schedule("step", drops=(Span(0.8, "of the run"),), factor=0.1), Span(0, "epochs")
    if _is_alexnet(args) and args.text("dataset_name") == "imagenet":
        return Schedule("cosine", Span(150, "epochs"), 0), Span(5, "epochs")
    shape = args.text(args.first("lr_decay_mode", "lr_scheduler") or "lr_decay_mode")
    return Schedule(_SHAPES.get(shape, shape)) if shape else None, span(args.number("warmup_epochs"), "epochs")


def _setup(args: ResolvedArgs) -> TrainingSetup:
    schedule, warmup = _schedule(args)
    batch_key = args.first("batch_size", "per_batch_size", "train_batch_size") or "batch_size"
    no_decay = Quantity(0, "AlexNet's script uses none on CIFAR-10")
    return TrainingSetup(
        batch=quantity(args, batch_key, {"devices": _replicas(args)}),
        lr=_lr(args),
        schedule=schedule,
        length=span(_epochs(args), "epochs"),
        warmup=warmup,
        weight_decay=no_decay if _is_cifar_alexnet(args) else quantity(args, "weight_decay"),
        optimizer=optimizer_family(args.given("optimizer")),
        precision=LEVELS.get(args.text("amp_level")),
        scale=_read_scale(args),
    )


def _divided_twice(args: ResolvedArgs) -> Iterator[Mismatch]:
    scale, script = args.number("loss_scale") or 1, script_code(args)
    optimizer_divides = re.search(r"nn\.\w+\((?:[^()]|\([^()]*\))*loss_scale\s*=\s*\w+\.loss_scale", script)
    if scale == 1 or (script and not optimizer_divides):
        return
    shrunk = f"the optimizer divides it by loss_scale {scale:g} again, so every update is {scale:g} times too small"
    if not script and not _is_alexnet(args):
        shrunk += " (as in most ModelZoo scripts; this one was not found to be read)"
    if args.is_on(_DYNAMIC) and not re.search(r"\.loss_scale\s*=\s*1\b", script):
        yield Mismatch(
            common.DIVIDED_TWICE,
            f"The gradient is divided twice: with {_DYNAMIC} on, the train step unscales it and {shrunk}. "
            f"Set loss_scale to 1, or {_DYNAMIC} to 0.",
        )
    elif not args.is_on(_DYNAMIC) and re.search(r"FixedLossScaleManager\([^()]*update\s*=\s*True", script):
        yield Mismatch(
            common.DIVIDED_TWICE,
            f"The gradient is divided twice: this copy of the script drops overflowed steps, so the train step "
            f"unscales it and {shrunk}. Set loss_scale to 1, with {_DYNAMIC} 1.",
        )


def _pitfalls(args: ResolvedArgs) -> Iterator[Mismatch]:
    for key in _card_count_keys(args) if _first(*_DISTRIBUTION_KEYS)(args) else ():
        yield Mismatch(CARD_COUNT, f"{key} is {args.text(key)}, but a trial has {args.devices} cards. Make them agree.")
    if not _is_cifar_alexnet(args):
        yield from _divided_twice(args)
        return
    factor, lr = _cifar_factor(args), _lr(args)
    if factor > 1 and lr:
        yield Mismatch(
            "lr-multiplied",
            f"On CIFAR-10 with {factor} devices, AlexNet's script multiplies the LR by {factor} "
            f"({lr.formula} = {lr.value:g}) and doubles the epochs.",
        )
    if factor > 1 or args.count("loss_scale") > 1 or args.is_on(_DYNAMIC):
        yield Mismatch(
            "ignored-setting",
            "On CIFAR-10, AlexNet's script ignores the loss scale (loss_scale and is_dynamic_loss_scale), "
            "so on Ascend it trains in fp16 with no scaling.",
        )


MODELZOO = Stack(
    name="modelzoo",
    command="python train.py --config_path {config}",
    init_args=lambda args: [f"--{key}={args.devices}" for key in _card_count_keys(args)],
    bindings={
        AMP_LEVEL: knob_types.word("amp_level", why_not=_needs("amp_level")),
        **scale_knobs(_read_scale, _write_scale, start=False, window=False, why_not=_why_no_scale),
        LR: knob_types.number(_lr_key, why_not=_why_no_lr),
        WARMUP: knob_types.number("warmup_epochs", whole=True, why_not=_needs("warmup_epochs")),
        knob_types.OVERFLOW_MODE: knob_types.MINDSPORE_OVERFLOW_MODE,
        SEED: knob_types.number(lambda args: _first(*_SEED_KEYS)(args) or "seed", why_not=_needs(*_SEED_KEYS)),
    },
    cannot_set=dict.fromkeys(
        (FP32_OPS, LOSS_SCALE_START, LOSS_SCALE_WINDOW, DROP_OVERFLOW, knob_types.EMA, knob_types.PRECISION_MODE),
        common.IN_CODE,
    ),
    refusals=(r"error: argument --\w+: invalid (int|float) value", r"ValueError: Only `loss_scale_manager=None`"),
    signature=(
        "enable_modelarts",
        "checkpoint_url",
        _DYNAMIC,
        "lr_decay_mode",
        "sink_size",
        "file_format",
        "ckpt_file",
    ),
    hints=(
        "data_url",
        "train_url",
        "output_path",
        "device_target",
        "lr_max",
        "dataset_name",
        "net_name",
        "epoch_size",
        "save_checkpoint",
    ),
    metric_switch=_first(*_EVALUATION_KEYS),
    distribution_switch=_first(*_DISTRIBUTION_KEYS),
    amp_levels=("O0", "O1", "O2", "O3"),
    outputs=_outputs,
    fresh_start=_fresh_start,
    rules=_rules,
    longest_warmup=_epochs,
    final_lr="lr_end",
    setup=_setup,
    pitfalls=_pitfalls,
)
