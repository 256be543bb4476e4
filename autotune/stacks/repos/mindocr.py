"""mindspore-lab/mindocr: nested YAML, overridden by `-o a.b=v`."""

from autotune.core.recipe import AMP_LEVEL, DROP_OVERFLOW, LR, OVERFLOW_MODE, SEED, WARMUP
from autotune.stacks import knobs
from autotune.stacks.job import Syntax
from autotune.stacks.stack import Stack, StackSignature

_IN_FILE = {
    AMP_LEVEL: knobs.word("system.amp_level", knobs.O_LEVELS),
    **knobs.ScaleSettings("loss_scaler.type", "loss_scaler.loss_scale", "loss_scaler.scale_window").knobs(),
    DROP_OVERFLOW: knobs.switch("system.drop_overflow_update"),
    LR: knobs.number("scheduler.lr"),
    WARMUP: knobs.number("scheduler.warmup_epochs", whole=True),
    knobs.EMA: knobs.switch("train.ema"),
    SEED: knobs.number("system.seed"),
}
_DEFAULTS = {
    "loss_scaler.scale_window": 2000,
    "optimizer.weight_decay": 0,
    "scheduler.decay_epochs": 10,
    "scheduler.decay_rate": 0.9,
    "scheduler.lr": 0.01,
    "scheduler.min_lr": 1e-6,
    "scheduler.num_epochs": 200,
    "scheduler.scheduler": "constant",
    "scheduler.warmup_epochs": 3,
    "system.amp_level": "O0",
    "train.ema_decay": 0.9999,
}
STACK = Stack(
    name="mindocr",
    framework="mindspore",
    command="python tools/train.py --config {config}",
    signature=StackSignature(
        "system.amp_level system.distribute system.drop_overflow_update loss_scaler.type "
        "scheduler.num_epochs scheduler.lr train.ckpt_save_dir train.loader.batch_size"
    ),
    bindings={**knobs.unless(knobs.needs_config, _IN_FILE), OVERFLOW_MODE: knobs.MINDSPORE_OVERFLOW_MODE},
    syntax=Syntax(_DEFAULTS, spell=lambda name: (), overrides=("-o", "--opt")),
    metric_switch=lambda args: "system.val_while_train",
    distribution_switch=lambda args: "system.distribute",
    isolation={"train.ckpt_save_dir": "{out}", "system.device_id": 0},
    fresh_start={"model.resume": {"model.resume": False}},
    longest_warmup=lambda args: args.number("scheduler.num_epochs"),
    final_lr="scheduler.min_lr",
    refusals=(r"ValueError: Available loss scaler types are",),
)
