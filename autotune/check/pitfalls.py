"""What is wrong with the port's own job, whatever the reference: pitfalls in its config, and faults in its start."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from autotune import worker
from autotune.commands import start
from autotune.core.findings import Mismatch
from autotune.core.layout import TrialFolder
from autotune.core.recipe import AMP_LEVEL, DROP_OVERFLOW, DYNAMIC, FP32_OPS, LOSS_SCALE, LR, WARMUP, Value
from autotune.core.spec import MASKS
from autotune.stacks import ResolvedArgs, Stack
from autotune.stacks.knobs import OPTIMIZER_SCALE, Fixed
from autotune.stacks.repos import huggingface, megatron, mindcv, mindformers, mindyolo, modelzoo, timm
from autotune.target import Target, render_baseline

_CARD_COUNT = "card-count"


@dataclass(frozen=True)
class Pitfall(Mismatch):
    """A mismatch that may have a cure. The first sentence of its evidence names the cause."""

    recipes: tuple[Mapping[str, Value], ...] = ()  # Each would cure it. A study takes the first that it can set.


def start_problems(target: Target) -> tuple[str, ...]:
    spec, training = render_baseline(target, 0, TrialFolder(Path(tempfile.gettempdir()) / "trial")), target.job.training
    paths = os.pathsep.join(filter(None, (training.variables.get("PYTHONPATH"), os.environ.get("PYTHONPATH"))))
    env = {**os.environ, **target.job.env, "PYTHONPATH": paths}
    return worker.start_problems(spec.launch) or tuple(start.faults(training, env, target.workdir))


def cautions(target: Target) -> Iterator[str]:
    """What would waste a run of a valid target."""
    stack, job, training = target.stack, target.job, target.job.training
    if stack:
        args, needs_metric = stack.resolve(job), target.evaluation is None and target.reference.take != "curve"
        if needs_metric and (switch := stack.metric_switch(args)) and not args.is_on(switch):
            yield f"{stack.name} prints no metric unless {switch} is on: turn it on, or add trial.evaluate."
        if training.shows_all_flags and not training.launcher and stack.is_distributed(job):
            switch = stack.distribution_switch(args)
            yield f"{switch} is on, but no launcher starts the ranks. Turn it off for one card, or use msrun or mpirun."
    if mask := fixed_cards(target):
        yield f"{mask}, so trials would share cards and run one at a time. Remove it, and ask in trial.resources."
    if (script := job.uncopied_script) and training.output and not target.file.trial.log.files:
        yield f"{script.name} sends the trainer's output to a file. Name it under trial.log.files."


def fixed_cards(target: Target) -> str | None:
    """What gives every trial the same cards, whichever it was granted."""
    job = target.job
    for device, mask in MASKS.items():
        cards = job.training.variables.get(mask)
        if cards in (None, "", "-1") or target.request.device not in (device, "CPU"):
            continue
        if cards != job.env.get(mask) and job.uncopied_script:
            return f"{job.uncopied_script.name} sets {mask}"
        if target.request.device == "CPU":
            return f"The command sets {mask}"
    return None


def pitfalls(target: Target, stack: Stack | None) -> Iterator[Pitfall]:
    if stack:
        args, devices = stack.resolve(target.job), target.job.devices
        if args.replicas(switch := stack.distribution_switch(args)) < int(devices):
            harm = "so they share no gradients and the global batch is one device's. Turn it on"
            yield Pitfall("not-distributed", f"The trial takes {devices:g} devices but {switch} is off, {harm}.")
        yield from _BY_STACK[stack.name](args) if stack.name in _BY_STACK else ()
    training, request = target.job.training, target.request
    where, cards = training.script.name if training.script else "The command", request.devices / request.nodes
    if request.device != "CPU" and training.ranks and training.ranks != cards:  # Only a CPU can be shared by ranks.
        fix = f"Write resources: {{{request.device}: {training.ranks}}}, or change the launcher's count."
        yield Pitfall(_CARD_COUNT, f"{where} starts {training.ranks} ranks a node, but a trial has {cards:g}. {fix}")
    if training.nodes not in (1, request.nodes):
        fix = f"Write nodes: {training.nodes}, or change the launcher's count."
        yield Pitfall(_CARD_COUNT, f"{where} waits for {training.nodes} nodes, but a trial has {request.nodes}. {fix}")


def _divided_twice(key: str, args: ResolvedArgs, fix: str, *recipes: Mapping[str, Value]) -> Pitfall:
    scale = args.count(key)
    how = f"The train step unscales it and the optimizer divides it by {key} {scale:g} again"
    evidence = f"The gradient is divided twice. {how}, so every update is {scale:g} times too small. {fix}"
    return Pitfall("divided-twice", evidence, recipes)


def _of_modelzoo(args: ResolvedArgs) -> Iterator[Pitfall]:
    for key in modelzoo.wrong_card_counts(args):
        yield Pitfall(_CARD_COUNT, f"{key} is {args.text(key)}, but a trial has {args.devices} cards. Make them agree.")
    scale, is_dynamic = args.count("loss_scale"), args.is_on(modelzoo.IS_DYNAMIC)
    if scale > 1 and modelzoo.divides_twice(args, dynamic=is_dynamic):
        fix = "Set loss_scale to 1" + ("." if is_dynamic else ", and use a dynamic scale if the script has one.")
        if not modelzoo.source(args)[0] and not modelzoo.alexnet_dataset(args):
            fix += " Most ModelZoo scripts do this; yours was not found, so it was not read."
        cure: Mapping[str, Value] = {OPTIMIZER_SCALE: 1} if is_dynamic else {LOSS_SCALE: DYNAMIC}
        yield _divided_twice("loss_scale", args, fix, cure, {LOSS_SCALE: 1})
    if (factor := modelzoo.alexnet_lr_factor(args)) > 1 and (lr := args.number("learning_rate")):
        cause = f"AlexNet's script multiplies the LR by {factor} on CIFAR-10"
        evidence = f"{cause}. It trains with {lr:g} × {factor} devices = {lr * factor:g}, for twice the epochs."
        yield Pitfall("lr-multiplied", evidence, ({LR: lr / factor},))
    if modelzoo.alexnet_dataset(args) == "cifar10" and (factor > 1 or scale > 1 or is_dynamic):
        evidence = "AlexNet's script ignores the loss scale on CIFAR-10. On Ascend it trains in fp16 with no scaling."
        yield Pitfall("ignored-setting", evidence, ({LOSS_SCALE: scale if scale > 1 else DYNAMIC},))


def _of_mindyolo(args: ResolvedArgs) -> Iterator[Pitfall]:
    key = "optimizer.loss_scale"  # With no loss scaler, this key is how YOLOv4 averages its loss.
    if args.count(key) > 1 and mindyolo.SCALE.read(args) != Fixed(1):
        yield _divided_twice(key, args, f"Set {key} to 1.0.", {OPTIMIZER_SCALE: 1.0})


def _of_mindcv(args: ResolvedArgs) -> Iterator[Pitfall]:
    drop, listed = mindcv.DROP, mindcv.fp32_cells(args)
    if mindcv.drops(args) and not args.is_on(drop):
        evidence = f"mindcv reads {drop} '{args.text(drop)}' as true, like any text. Write a bare False in the config."
        yield Pitfall("misread-setting", evidence, ({DROP_OVERFLOW: False},))
    if args.text("loss_scale_type").lower() == "dynamic" and not mindcv.drops(args):
        yield Pitfall("refused", f"mindcv refuses a dynamic scale unless {drop} is True.", ({DROP_OVERFLOW: True},))
    if listed and not set(listed) & set(mindcv.NORMS):
        evidence = "The norm layers run in fp16. amp_cast_list replaces O2's own list, so add the model's norms to it."
        yield Pitfall("norms-in-fp16", evidence, ({FP32_OPS: (*listed, *mindcv.NORMS)},))


def _of_mindocr(args: ResolvedArgs) -> Iterator[Pitfall]:
    if args.has("loss_scaler") and args.text("loss_scaler.type") not in ("static", "dynamic"):
        yield Pitfall("refused", "mindocr refuses this loss_scaler.type: write `static` or `dynamic`.")
    if args.has("loss_scaler") and not args.has("loss_scaler.loss_scale"):
        yield Pitfall("refused", "mindocr refuses a loss_scaler that has no loss_scale.")
    config, shared, own = args.job.config, "common.batch_size", "train.loader.batch_size"
    if config and args.number(shared) not in (config.get(shared), args.number(own)):
        yield Pitfall("ignored-setting", f"`-o {shared}=` does nothing: anchors are resolved first. Override {own}.")


def _of_mindformers(args: ResolvedArgs) -> Iterator[Pitfall]:
    if (needed := mindformers.cards_needed(args)) and needed != args.job.devices:
        evidence = f"The parallel sizes multiply to {needed} cards, but a trial has {args.job.devices:g}."
        yield Pitfall(_CARD_COUNT, f"{evidence} Change trial.resources and trial.nodes, or those sizes.")
    ratio, steps = mindformers.WARMUP_RATIO, mindformers.WARMUP_STEPS
    if args.has(ratio) and not args.number(ratio) and args.number(steps):
        evidence = f"There is no warm-up, because {ratio} 0 overrides {steps}. Remove one."
        yield Pitfall("ignored-setting", evidence, ({WARMUP: args.number(steps)},))


def _of_timm(args: ResolvedArgs) -> Iterator[Pitfall]:
    if timm.read_level(args) == "fp16" and args.text("device").startswith("npu"):
        harm = "so --amp on an NPU is fp16 with no loss scale. Use --amp-dtype bfloat16 (910B and later)."
        recipes: tuple[Mapping[str, Value], ...] = ({LOSS_SCALE: DYNAMIC}, {AMP_LEVEL: "bf16"})
        yield Pitfall("unscaled-fp16", f"timm scales the loss on CUDA alone, {harm}", recipes)


def _both_halves(args: ResolvedArgs) -> Iterator[Pitfall]:
    if args.is_on("fp16") and args.is_on("bf16"):
        yield Pitfall("refused", "fp16 and bf16 are both on, which the trainer refuses. Keep one.")


def _of_megatron(args: ResolvedArgs) -> Iterator[Pitfall]:
    yield from _both_halves(args)
    if sum(bool(args.number(name)) for name in megatron.WARMUPS) > 1:
        yield Pitfall("refused", "Megatron refuses two of --lr-warmup-fraction, -iters and -samples together.")


def _of_huggingface(args: ResolvedArgs) -> Iterator[Pitfall]:
    yield from _both_halves(args)
    json = huggingface.deepspeed(args)
    for name in filter(args.has, huggingface.REPEATED):
        read = ResolvedArgs.is_on if name in ("fp16", "bf16") else ResolvedArgs.number
        for key in huggingface.repeats(args, name):
            if read(json, key) != read(args, name):
                clash = f"DeepSpeed's {key} is {json.text(key)} but the Trainer's {name} is {args.text(name)}"
                yield Pitfall("refused", f'{clash}, which the Trainer refuses. Write "auto" in the JSON.')


_BY_STACK: Mapping[str, Callable[[ResolvedArgs], Iterator[Pitfall]]] = {
    "modelzoo": _of_modelzoo,
    "mindyolo": _of_mindyolo,
    "mindcv": _of_mindcv,
    "mindocr": _of_mindocr,
    "mindformers": _of_mindformers,
    "timm": _of_timm,
    "megatron": _of_megatron,
    "huggingface": _of_huggingface,
}
