"""The known causes of a difference. The first row that fits is the one that is told."""

from __future__ import annotations

import re
from typing import NamedTuple

CLASSIC = "mindspore.nn"  # `mindspore.mint` and `mindspore.experimental` follow PyTorch


class Cause(NamedTuple):
    subject: str  # a pattern for the layer's family, or for the optimizer's name
    sign: str  # the setting that differs, or what was seen
    library: str  # the start of the port's library's name
    text: str  # {ours} and {theirs} are the two values


# fmt: off
CAUSES = (
    Cause("data", "255", "", "Pixels are divided by 255 on one side only."),
    Cause("data", "range", "", "Check the scaling, and the mean and deviation that it is normalised with."),
    Cause("data", "batch", "", "The learning rate and batch statistics depend on it: make it {theirs} samples in all."),
    Cause("data", "part", "", "Check the tokenizer, the template, the padding and the preprocessing."),
    Cause("checkpoint", "reordered", "", "It has the same values in another order: check how it was converted."),
    Cause("checkpoint", "unloaded", "", "Check that the checkpoint's name for it matches, so that it is loaded."),
    Cause("checkpoint", "similar", "", "It is near the reference's: check the checkpoint's version and conversion."),
    Cause("checkpoint", "unrelated", "", "Check that both sides load the same checkpoint, under the same names."),
    Cause("type", "weights", "", "Small updates are rounded away: keep fp32 weights, and cast in the forward pass."),
    Cause("type", "buffer", "", "A cast of the whole model rounds its buffers too: keep this one in fp32."),
    Cause("type", "kernel", "", "What computes it differs in half precision: `autotune probe` looks at each operator."),
    Cause("ranks", "weights", "", "Broadcast the first rank's, or seed them alike before the model is built."),
    Cause("ranks", "gradients", "mindspore", "Pass them through `nn.DistributedGradReducer` before the optimizer."),
    Cause("ranks", "gradients", "",
          "Call the model through `DistributedDataParallel`, outside `no_sync()`, and clip on every rank."),
    Cause("ranks", "clipping", "", "Clip on every rank, after the gradients are averaged."),
    Cause("ranks", "outputs", "", "A card may be faulty, or the code depends on the rank."),
    Cause("ranks", "batches", "", "Give each its own part of the data."),
    Cause("embedding", "init", CLASSIC,
          "MindSpore's `Embedding` starts with a deviation of 0.01 and PyTorch's with 1: "
          "write `embedding_table=Normal({theirs})`."),
    Cause("conv|linear", "init", CLASSIC,
          "Give it the reference's initialiser, with `weight_init` and `bias_init`. PyTorch's default is "
          "`HeUniform(math.sqrt(5))`; MindSpore's 'normal' and `TruncatedNormal()` have a deviation of 0.01."),
    Cause(".*", "init", "", "Give it the reference's initialiser, or load the same checkpoint."),
    Cause("conv", "no bias", CLASSIC, "MindSpore's convolutions have none by default: write `has_bias=True`."),
    Cause("linear", "no bias", CLASSIC, "Write `has_bias=True`."),
    Cause("conv|linear", "no bias", "", "Write `bias=True`."),
    Cause("conv|linear", "bias", CLASSIC, "Write `has_bias=False`."),
    Cause("conv|linear", "bias", "", "Write `bias=False`."),
    Cause(".*", "untied", "", "Give both layers the one parameter."),
    Cause(".*", "training", CLASSIC, "The network is not in the reference's mode: call `set_train({theirs})`."),
    Cause(".*", "training", "", "The model is not in the reference's mode: call `train({theirs})`."),
    Cause("maxpool|avgpool", "stride", CLASSIC,
          "MindSpore's pooling has a stride of 1 by default, and PyTorch's that of its kernel: "
          "write `stride={theirs}`."),
    Cause("conv|maxpool|avgpool", "padding", CLASSIC,
          "It pads with {ours} and the reference with {theirs}. MindSpore's 'same', the default of a convolution, puts "
          "an odd row at the bottom and right: write `pad_mode=\"pad\", padding={theirs}`."),
    Cause("conv", "padding_mode", CLASSIC,
          "The reference pads in {theirs} mode and MindSpore's convolutions with zeros: pad before the layer."),
    Cause("conv", "groups", CLASSIC, "Write `group={theirs}`."),
    Cause("layernorm", "eps", CLASSIC,
          "Its epsilon is {ours} and the reference's {theirs}. MindSpore's default is 1e-7 and PyTorch's 1e-5: "
          "write `epsilon={theirs}`."),
    Cause("gelu", "approximate", CLASSIC,
          "MindSpore's `nn.GELU` is the tanh approximation by default and PyTorch's is exact: "
          "write `approximate={theirs}`."),
    Cause("gelu", "approximate", "",
          "One side approximates it with tanh and the other does not: "
          "give it the reference's form, `approximate={gelu}`."),
    Cause("gelu", "kernel", "", "Both ask for the same form, so the device's kernel computes the other one."),
    Cause(".*", "dim", CLASSIC, "Its axis is {ours} and the reference's {theirs}: write `axis={theirs}`."),
    Cause("leakyrelu", "negative_slope", CLASSIC,
          "Its slope is {ours} and the reference's {theirs}. MindSpore's default is 0.2 and PyTorch's 0.01: "
          "write `alpha={theirs}`."),
    Cause("wiring", "scaled", "", "Look for a factor that one side leaves out, such as attention's 1/sqrt(d)."),
    Cause("wiring", "reordered", "", "The values are the same in another order: check a reshape, transpose or concat."),
    Cause("wiring", "other", "", "Look there for a residual connection, a scale or a mask that differs."),
    Cause("dropout", "complement", "",
          "`keep_prob`, the first argument of MindSpore's `nn.Dropout`, is the share kept: write `p={theirs}`."),
    Cause("dropout", "share", "", "Write `p={theirs}`."),
    Cause("loss", "reduction", "", "Its reduction is {ours} and the reference's {theirs}: write `reduction={theirs}`."),
    Cause("loss", "count", "", "That is a sum on one side and a mean on the other."),
    Cause("loss", "labels", "", "Check which labels each side masks, and what it counts."),
    Cause("batchnorm", "momentum", CLASSIC,
          "MindSpore's `momentum` is 1 minus PyTorch's: write `momentum={complement}`."),
    Cause("gradient", "small", "mindspore",
          "They are divided by a loss scale twice, or by one that the loss was not multiplied by. "
          "An optimizer's own `loss_scale` divides too."),
    Cause("gradient", "small", "", "They are divided by a loss scale twice."),
    Cause("gradient", "large", "mindspore",
          "A loss scale is not divided out. With `FixedLossScaleManager(drop_overflow_update=False)` or `sens`, "
          "give the optimizer the same `loss_scale`."),
    Cause("gradient", "large", "", "A loss scale is not divided out: update with `scaler.step(optimizer)`."),
    Cause("gradient", "summed", "mindspore", "The ranks' gradients are summed: write `gradients_mean=True`."),
    Cause("gradient", "summed", "", "That is the number of ranks: if their gradients are summed, divide by it."),
    Cause("gradient", "kept by the port", "", "Clear them once in each update, as `optimizer.zero_grad()` does."),
    Cause("mode", "left", "mindspore", "Call `set_train()` after each evaluation."),
    Cause("mode", "left", "", "Call `train()` after each evaluation."),
    Cause("gradient", "none", "mindspore", "Look for a `stop_gradient` on the loss or on the model's output."),
    Cause("gradient", "none", "", "Look for a `zero_grad()` between `backward()` and `step()`: move it after both."),
    Cause("gradient", "nan", "", "Look at the backward pass of this layer, and of what follows it."),
    Cause("gradient", "branch", "", "Look for a factor on this layer's output, such as LoRA's alpha over its rank."),
    Cause("gradient", "blocked", "", "Look after this layer for a `stop_gradient` or `detach` on one side only."),
    Cause("AdamWeightDecay", "class", "",
          "MindSpore's `AdamWeightDecay` has no bias correction: "
          "use `mindspore.experimental.optim.AdamW`, or `mint.optim.AdamW`."),
    Cause("Adam", "coupled", "",
          "`Adam` adds weight decay to the gradient, and the reference's `AdamW` takes it off the weights: use AdamW."),
    Cause("RMSProp", "class", "",
          "MindSpore's `nn.RMSProp` starts its mean square at 1 and PyTorch's at 0: "
          "use `mindspore.experimental.optim.RMSprop`."),
    Cause("Adagrad", "class", "mindspore", "MindSpore's `nn.Adagrad` starts its sum at 0.1: write `accum=1e-20`."),
    Cause(".*", "class", "", "It is {ours} where the reference has {theirs}."),
    Cause("Momentum|Adam", "nesterov", "mindspore", "Write `use_nesterov={theirs}`."),
    Cause("RMSProp", "alpha", "", "Its `decay` is {ours} and the reference's {theirs}: write `decay={theirs}`."),
    Cause("RMSProp", "eps", "", "Its `epsilon` is {ours} and the reference's {theirs}: write `epsilon={theirs}`."),
    Cause(".*", "beta1", "", "Its first beta is {ours}: make it the reference's {theirs}."),
    Cause(".*", "beta2", "", "Its second beta is {ours}: make it the reference's {theirs}."),
    Cause(".*", "undecayed norm", "",
          "Given a plain list, MindSpore's optimizers do not decay weights named gamma or beta: "
          "pass `[{{'params': weights, 'weight_decay': {theirs}}}]`."),
    Cause("schedule", "factor", "", "It is {ours} times the reference's throughout."),
    Cause("schedule", "constant", "", "The port's does not change: give it the reference's schedule."),
    Cause("schedule", "faster", "", "It changes far sooner: check whether each side counts steps or epochs."),
    Cause("schedule", "slower", "", "It changes far later: check whether each side counts steps or epochs."),
    Cause("schedule", "warm-up", "", "The warm-ups differ."),
)
# fmt: on

_ANY_SETTING = "Its `{sign}` is {ours} and the reference's {theirs}: write `{sign}={theirs}`."


def explain(subject: str, sign: str, library: str = "", ours: object = None, theirs: object = None) -> str:
    """A setting that no row knows is told as it is. Any other sign without a row has no explanation."""
    fitting = (
        cause.text
        for cause in CAUSES
        if cause.sign == sign and library.startswith(cause.library) and re.fullmatch(cause.subject, subject)
    )
    text = next(fitting, _ANY_SETTING if theirs is not None else "")
    complement = _shown(1 - theirs) if isinstance(theirs, float) else None
    gelu = _shown("tanh" if theirs else "none")
    return text.format(sign=sign, ours=_shown(ours), theirs=_shown(theirs), complement=complement, gelu=gelu)


def _shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return repr(tuple(value) if isinstance(value, list) else value)
