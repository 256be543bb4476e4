"""MindSpore ModelZoo: a script for each model, and a YAML file whose top-level scalars are also flags.

The scripts differ from model to model and from year to year, so where one can be read, it has the last word.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from autotune.stacks import common, flags, knobs
from autotune.stacks.meaning import LEVELS, Figure, Meaning, Schedule, Span, figure, optimizer_family, span
from autotune.stacks.scaling import USUAL_START, Dynamic, Fixed, Policy, policy_of, scale_knobs
from autotune.stacks.settings import Settings
from autotune.stacks.stack import Stack
from autotune.values.findings import Mismatch
from autotune.values.recipe import (
    AMP_LEVEL,
    DROP_OVERFLOW,
    FP32_OPS,
    LOSS_SCALE_START,
    LOSS_SCALE_WINDOW,
    LR,
    SEED,
    WARMUP,
    Recipe,
)

_DYNAMIC = "is_dynamic_loss_scale"
_LR_KEYS = ("lr_max", "learning_rate", "lr", "base_lr", "lr_init")  # several may be present; the first is read
_EPOCH_KEYS = ("epoch_size", "max_epoch", "epochs", "num_epochs")
_OUTPUT_KEYS = (
    *("ckpt_path", "checkpoint_path", "save_checkpoint_path", "save_ckpt_path", "ckpt_save_dir"),
    *("output_dir", "outputs_dir", "output_path"),
)
_SHAPES = {"cosine_annealing": "cosine", "steps": "step", "poly": "polynomial"}


def _script(settings: Settings) -> str:
    """The training script's code, or nothing if it is not on this machine or is only a wrapper."""
    job = settings.job
    paths = [job.workdir / word for word in flags.words_of(job.argv) if word.endswith(".py")]
    paths += [folder / "train.py" for folder in job.config.path.parents[:3]] if job.config else []
    texts = (path.read_text(encoding="utf-8", errors="replace") for path in paths if path.is_file())
    return next((re.sub(r"#.*", "", text) for text in texts if "mindspore" in text and "Model(" in text), "")


def _is_alexnet(settings: Settings) -> bool:
    named = " ".join(settings.text(key) for key in ("model_name", "net_name", "air_name", "file_name", "ckpt_file"))
    if named.strip():
        return "alexnet" in named.lower()
    return settings.has("dataset_name") and settings.has("learning_rate")


def _is_cifar_alexnet(settings: Settings) -> bool:
    return _is_alexnet(settings) and settings.text("dataset_name") == "cifar10"


def _cifar_factor(settings: Settings) -> int:
    """What AlexNet's script multiplies the LR by. Its latest copies leave that to a separate config."""
    script = _script(settings)
    scales = not script or re.search(r"learning_rate\s*\*=?\s*(\w+\.)?device_num", script)
    return _devices(settings) if _is_cifar_alexnet(settings) and scales else 1


def _devices(settings: Settings) -> int:
    return max(1, int(settings.job.devices))


def _lr_key(settings: Settings) -> str:
    if settings.text("net_name") == "resnet101" and settings.has("lr"):
        return "lr"
    script = _script(settings)
    present = [key for key in _LR_KEYS if settings.has(key)]
    return next(iter([key for key in present if re.search(rf"\.{key}\b", script)] or present), "lr")


def _needs(*keys: str) -> knobs.Obstacle:
    return lambda settings: (
        None if settings.first(*keys) else f"the config has no {' or '.join(keys)}: {common.IN_CODE}"
    )


def _scale_obstacle(settings: Settings) -> str | None:
    if _is_cifar_alexnet(settings):
        return "AlexNet's script ignores the loss scale on CIFAR-10"
    return _needs("loss_scale")(settings)


def _read_scale(settings: Settings) -> Policy | None:
    if _is_cifar_alexnet(settings):
        return Fixed(1)
    if settings.is_on(_DYNAMIC):
        return Dynamic(USUAL_START, 2000)
    scale = settings.number("loss_scale")
    return None if scale is None else Fixed(scale)


def _write_scale(settings: Settings, policy: Policy) -> None:
    dynamic = isinstance(policy, Dynamic)
    if settings.has(_DYNAMIC):
        is_bool = settings.text(_DYNAMIC).lower() in ("true", "false")
        settings.set(_DYNAMIC, dynamic if is_bool else int(dynamic))
    # The optimizer divides by loss_scale even when the dynamic scale has already been taken out.
    settings.set("loss_scale", policy.scale if isinstance(policy, Fixed) else 1)


def _outputs(settings: Settings) -> None:
    for key in _OUTPUT_KEYS:
        if settings.text(key) and not settings.text(key).endswith(".ckpt"):
            # A folder inside: some scripts add the rank to the name.
            common.send_to_out(settings, key, "{out}/checkpoints" if "output" not in key else "{out}")
    common.stop_resuming(settings, "resume_ckpt", "")
    if settings.number("has_trained_epoch"):  # without it, pre_trained is the weights to fine-tune
        common.stop_resuming(settings, "pre_trained", "")
        for key in filter(settings.has, ("has_trained_epoch", "has_trained_step")):
            settings.set(key, 0)


def _rules(settings: Settings, recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    if isinstance(policy_of(recipe), Dynamic) and not settings.has(_DYNAMIC):
        yield f"the config has no {_DYNAMIC}, so this script has only a fixed loss scale"
    yield from common.schedule_rules(recipe, changed, length=_epochs(settings), floor=settings.number("lr_end"))


def _epochs(settings: Settings) -> float | None:
    epochs = settings.number(settings.first(*_EPOCH_KEYS) or "epoch_size")
    return epochs and epochs * (2 if _cifar_factor(settings) > 1 else 1)


def _lr(settings: Settings) -> Figure | None:
    factors: dict[str, float] = {"devices": _cifar_factor(settings)}
    if re.search(r"lr_max\s*/\s*8\s*\*\s*config\.device_num", _script(settings)) and _lr_key(settings) == "lr_max":
        stated = settings.count("device_num") if common.shows_flags(settings) else _devices(settings)
        factors["(device_num / 8)"] = stated / 8
    return figure(settings, _lr_key(settings), factors)


def _schedule(settings: Settings) -> tuple[Schedule | None, Span | None]:
    """With its warm-up. AlexNet's are in its code."""
    if _is_cifar_alexnet(settings):
        return Schedule("step", drops=(Span(0.8, "of the run"),), factor=0.1), Span(0, "epochs")
    if _is_alexnet(settings) and settings.text("dataset_name") == "imagenet":
        return Schedule("cosine", Span(150, "epochs"), 0), Span(5, "epochs")
    shape = settings.text(settings.first("lr_decay_mode", "lr_scheduler") or "lr_decay_mode")
    return Schedule(_SHAPES.get(shape, shape)) if shape else None, span(settings.number("warmup_epochs"), "epochs")


def _meaning(settings: Settings) -> Meaning:
    schedule, warmup = _schedule(settings)
    batch_key = settings.first("batch_size", "per_batch_size", "train_batch_size") or "batch_size"
    no_decay = Figure(0, "AlexNet's script uses none on CIFAR-10")
    return Meaning(
        batch=figure(settings, batch_key, {"devices": _devices(settings)}),
        lr=_lr(settings),
        schedule=schedule,
        length=span(_epochs(settings), "epochs"),
        warmup=warmup,
        weight_decay=no_decay if _is_cifar_alexnet(settings) else figure(settings, "weight_decay"),
        optimizer=optimizer_family(settings.given("optimizer")),
        precision=LEVELS.get(settings.text("amp_level")),
        scale=_read_scale(settings),
    )


def _divided_twice(settings: Settings) -> Iterator[Mismatch]:
    scale, script = settings.number("loss_scale") or 1, _script(settings)
    optimizer_divides = re.search(r"nn\.\w+\((?:[^()]|\([^()]*\))*loss_scale\s*=\s*\w+\.loss_scale", script)
    if scale == 1 or (script and not optimizer_divides):
        return
    shrunk = f"the optimizer divides it by loss_scale {scale:g} again, so every update is {scale:g} times too small"
    if not script and not _is_alexnet(settings):
        shrunk += " (as in most ModelZoo scripts; this one was not found to be read)"
    if settings.is_on(_DYNAMIC) and not re.search(r"\.loss_scale\s*=\s*1\b", script):
        yield Mismatch(
            common.DIVIDED_TWICE,
            f"The gradient is divided twice: with {_DYNAMIC} on, the train step unscales it and {shrunk}. "
            f"Set loss_scale to 1, or {_DYNAMIC} to 0.",
        )
    elif not settings.is_on(_DYNAMIC) and re.search(r"FixedLossScaleManager\([^()]*update\s*=\s*True", script):
        yield Mismatch(
            common.DIVIDED_TWICE,
            f"The gradient is divided twice: this copy of the script drops overflowed steps, so the train step "
            f"unscales it and {shrunk}. Set loss_scale to 1, with {_DYNAMIC} 1.",
        )


def _traps(settings: Settings) -> Iterator[Mismatch]:
    if not _is_cifar_alexnet(settings):
        yield from _divided_twice(settings)
        return
    factor, lr = _cifar_factor(settings), _lr(settings)
    if factor > 1 and lr:
        yield Mismatch(
            "lr-multiplied",
            f"On CIFAR-10 with {factor} devices, AlexNet's script multiplies the LR by {factor} "
            f"({lr.working} = {lr.value:g}) and doubles the epochs.",
        )
    if factor > 1 or settings.count("loss_scale") > 1 or settings.is_on(_DYNAMIC):
        yield Mismatch(
            "ignored-setting",
            "On CIFAR-10, AlexNet's script ignores the loss scale (loss_scale and is_dynamic_loss_scale), "
            "so on Ascend it trains in fp16 with no scaling.",
        )


MODELZOO = Stack(
    name="modelzoo",
    command="python train.py --config_path {config}",
    bindings={
        AMP_LEVEL: knobs.word("amp_level", obstacle=_needs("amp_level")),
        **scale_knobs(_read_scale, _write_scale, start=False, window=False, obstacle=_scale_obstacle),
        LR: knobs.number(_lr_key, obstacle=_needs(*_LR_KEYS)),
        WARMUP: knobs.number("warmup_epochs", whole=True, obstacle=_needs("warmup_epochs")),
        knobs.OVERFLOW_MODE: knobs.MINDSPORE_OVERFLOW_MODE,
        SEED: knobs.number(lambda s: s.first("random_seed") or "seed", obstacle=_needs("seed", "random_seed")),
    },
    cannot_set=dict.fromkeys(
        (FP32_OPS, LOSS_SCALE_START, LOSS_SCALE_WINDOW, DROP_OVERFLOW, knobs.EMA, knobs.PRECISION_MODE), common.IN_CODE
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
    hints=("data_url", "device_target", "lr_max", "dataset_name", "net_name", "epoch_size", "save_checkpoint"),
    amp_levels=("O0", "O1", "O2", "O3"),
    outputs=_outputs,
    rules=_rules,
    meaning=_meaning,
    traps=_traps,
)
