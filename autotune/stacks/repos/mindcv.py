"""mindspore-lab/mindcv: a flat YAML file in which every key is also a flag."""

import re
from collections.abc import Collection, Iterator

from autotune.commands import flags
from autotune.core.recipe import AMP_LEVEL, DROP_OVERFLOW, FP32_OPS, LR, OVERFLOW_MODE, SEED, WARMUP, Recipe, Value
from autotune.core.space import names_in
from autotune.stacks import knobs
from autotune.stacks.job import ResolvedArgs, Syntax
from autotune.stacks.knobs import Dynamic, Fixed, Policy, policy_of
from autotune.stacks.stack import Resume, Stack, StackSignature

DROP = "drop_overflow_update"
NORMS = ("BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "LayerNorm")  # O2's own list, which amp_cast_list replaces


def drops(args: ResolvedArgs) -> bool:
    """True if overflowed steps are dropped. The flag is parsed with `bool`, so any text at all turns it on."""
    return bool(args.get(DROP))


def _set_drop(args: ResolvedArgs, drop: bool) -> None:
    if drop != drops(args):
        args.argv = flags.drop_flag(args.argv, f"--{DROP}", values=1)
        args.set(DROP, drop)


def _write_drop(args: ResolvedArgs, value: Value, recipe: Recipe) -> None:
    _set_drop(args, bool(value) or isinstance(policy_of(recipe), Dynamic))


class _Scale(knobs.ScaleSettings):
    def read(self, args: ResolvedArgs) -> Policy | None:
        if args.text(self.kind).lower() == "auto":  # MindSpore's Model then decides, and scales only at O2.
            return Dynamic(2**24) if args.text("amp_level") == "O2" else Fixed(1)
        return super().read(args)

    def write(self, args: ResolvedArgs, policy: Policy) -> None:
        super().write(args, policy)
        _set_drop(args, drops(args) or isinstance(policy, Dynamic))


def fp32_cells(args: ResolvedArgs) -> tuple[str, ...]:
    """The classes in `amp_cast_list`, which names fp32 cells only at O2."""
    names = re.findall(r"[A-Za-z_][\w.]*", args.text("amp_cast_list")) if args.text("amp_level") == "O2" else []
    return tuple(name.removeprefix("nn.") for name in names if name != "None")


def _write_fp32(args: ResolvedArgs, value: Value, recipe: Recipe) -> None:
    norms = [name for name in fp32_cells(args) or NORMS if name in NORMS]
    names = dict.fromkeys([*norms, *(name.removeprefix("nn.") for name in names_in(value))])
    args.set("amp_cast_list", f"[{', '.join(name if '.' in name else f'nn.{name}' for name in names)}]")


def _write_level(args: ResolvedArgs, level: Value, recipe: Recipe) -> None:
    # The list names fp32 cells at O2 and fp16 cells at O1, so it cannot follow a change between the two.
    if level == "O1" or (level == "O2" and not recipe[FP32_OPS]):
        args.set("amp_cast_list", None)
    args.set("amp_level", level)


def _rules(args: ResolvedArgs, recipe: Recipe, changed: Collection[str]) -> Iterator[str]:
    policy, accumulates = policy_of(recipe), args.count("gradient_accumulation_steps") > 1
    has_own_train_step = recipe[knobs.EMA] or recipe[FP32_OPS] or args.is_on("clip_grad") or accumulates
    if isinstance(policy, Dynamic) and DROP_OVERFLOW in changed and not recipe[DROP_OVERFLOW]:
        yield "mindcv's dynamic loss scale always drops an overflowed step"
    if FP32_OPS in changed:
        if recipe[AMP_LEVEL] != "O2":
            yield "mindcv keeps listed cells in fp32 only at O2"
        if not all(re.fullmatch(r"([A-Za-z]\w*\.)*[A-Z]\w*", name) for name in names_in(recipe[FP32_OPS])):
            yield "mindcv evaluates its list as Python, so each entry must be the name of a cell class"
    if args.text("loss_scale_type") == "auto" and not any(knob.startswith("loss_scale") for knob in changed):
        if has_own_train_step:
            yield "mindcv's `auto` loss scale cannot go with EMA, clipping, accumulation or an fp32 list"
        if DROP_OVERFLOW in changed:
            yield "mindcv's `auto` loss scale ignores drop_overflow_update"
    optimizer_unscales = not recipe[DROP_OVERFLOW] and not has_own_train_step
    if args.text("opt").lower() == "lamb" and optimizer_unscales and isinstance(policy, Fixed) and policy.scale > 1:
        yield "mindcv's Lamb takes a fixed loss scale only if overflowed steps are dropped"
    if recipe[WARMUP] and args.text("scheduler") in ("one_cycle", "cyclic"):
        yield f"mindcv's {args.text('scheduler')} scheduler takes no warm-up"


_DEFAULTS = {
    "amp_level": "O0",
    "batch_size": 128,
    "decay_epochs": 100,
    "decay_rate": 0.9,
    "ema_decay": 0.9999,
    "epoch_size": 90,
    "loss_scale": 1.0,
    "loss_scale_type": "fixed",
    "lr": 0.001,
    "min_lr": 1e-6,
    "multi_step_decay_milestones": [30, 60, 90],
    "scheduler": "cosine_decay",
    "warmup_epochs": 3,
    "weight_decay": 1e-6,
}
STACK = Stack(
    name="mindcv",
    framework="mindspore",
    command="python train.py --config {config}",
    signature=StackSignature(
        own=f"loss_scale_type ckpt_save_dir val_while_train image_resize amp_cast_list {DROP}",
        shared="distribute epoch_size scheduler amp_level decay_epochs warmup_epochs opt model",
    ),
    bindings={
        # The list is written before the level, because the user's own level says what their list means.
        FP32_OPS: knobs.Knob(lambda args: tuple(name for name in fp32_cells(args) if name not in NORMS), _write_fp32),
        AMP_LEVEL: knobs.Knob(lambda args: args.text("amp_level"), _write_level, choices=knobs.O_LEVELS),
        **_Scale("loss_scale_type", "loss_scale", fixed_kind="fixed").knobs(),
        DROP_OVERFLOW: knobs.Knob(drops, _write_drop),
        LR: knobs.number("lr"),
        WARMUP: knobs.number("warmup_epochs", whole=True),
        knobs.EMA: knobs.switch("ema"),
        OVERFLOW_MODE: knobs.MINDSPORE_OVERFLOW_MODE,
        SEED: knobs.number("seed"),
    },
    syntax=Syntax(_DEFAULTS, switches={DROP: 1}),
    metric_switch=lambda args: "val_while_train",
    distribution_switch=lambda args: "distribute",
    output="ckpt_save_dir",
    fresh_start={"resume_opt": {"ckpt_path": "", "resume_opt": False}},  # Alone, ckpt_path is for fine-tuning.
    resume=Resume(
        "{out}/*-[0-9]*_[0-9]*.ckpt",
        {"ckpt_path": "{checkpoint}", "resume_opt": True, "pretrained": False},
        unless=("ckpt_path",),  # mindcv then counts its epochs on from that file's name.
        shared_state="{out}/optim_*.ckpt",
        # A resumed mindcv trains epoch_size more epochs, past the end of its LR table. Fewer would shorten that table.
        last_line=r"ETA: (0\.0+s|-)",
    ),
    rules=_rules,
    longest_warmup=lambda args: args.number("epoch_size"),
    refusals=(
        r"ValueError: Loss scale (cannot be less than|type only support)",
        r"ValueError: DynamicLossScale ALWAYS drop overflow",
        r"ValueError: Only `loss_scale_type` is `fixed`",
        r"ValueError: Only `loss_scale_manager=None`",
        r"ValueError: (OneCycle|Cyclic) scheduler doesn't support",
        r"AssertionError: Loss scaler is not supported by Lamb",
        r"AttributeError: module 'mindspore.nn' has no attribute",
    ),
)
