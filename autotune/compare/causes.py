"""The known causes of a difference. The first row that fits is the one that is told."""

from __future__ import annotations

import re

CLASSIC = "mindspore.nn"  # `mindspore.mint` and `mindspore.experimental` follow PyTorch

# Each row has a pattern for the layer's family or the optimizer's name, the setting that differs or what was seen, the
# start of the name of the port's library, and a text in which {ours} and {theirs} are the two values.
# fmt: off
CAUSES = (
    ("data", "255", "", "Pixels are divided by 255 on one side only."),
    ("data", "range", "", "Check the scaling, and the mean and deviation that it is normalised with."),
    ("data", "batch", "", "The learning rate and batch statistics depend on it: make it {theirs} samples in all."),
    ("data", "part", "", "Check the tokenizer, the template, the padding and the preprocessing."),
    ("data", "target", "", "Check how the targets are made, and that each stays with its input."),
    ("data", "relation", "", "Check which tensor is the target, as in noise for sample, and how the input is mixed."),
    ("checkpoint", "reordered", "", "It has the same values in another order: check how it was converted."),
    ("checkpoint", "unloaded", "", "Check that the checkpoint's name for it matches, so that it is loaded."),
    ("checkpoint", "similar", "", "It is near the reference's: check the checkpoint's version and conversion."),
    ("checkpoint", "unrelated", "", "Check that both sides load the same checkpoint, under the same names."),
    ("type", "weights", "", "Small updates are rounded away: keep fp32 weights, and cast in the forward pass."),
    ("type", "buffer", "", "A cast of the whole model rounds its buffers too: keep this one in fp32."),
    ("type", "kernel", "", "What computes it differs in half precision: `autotune probe` looks at each operator."),
    ("ranks", "weights", "", "Broadcast the first rank's, or seed them alike before the model is built."),
    ("ranks", "gradients", "mindspore", "Pass them through `nn.DistributedGradReducer` before the optimizer."),
    ("ranks", "gradients", "",
     "Call the model through `DistributedDataParallel`, outside `no_sync()`, and clip on every rank."),
    ("ranks", "clipping", "", "Clip on every rank, after the gradients are averaged, and change weights on all alike."),
    ("ranks", "outputs", "", "A card may be faulty, or the code depends on the rank."),
    ("ranks", "batches", "", "Give each its own part of the data."),
    ("embedding", "init", CLASSIC,
     "MindSpore's `Embedding` starts with a deviation of 0.01 and PyTorch's with 1: "
     "write `embedding_table=Normal({theirs})`."),
    ("conv|linear", "init", CLASSIC,
     "Give it the reference's initialiser, with `weight_init` and `bias_init`. PyTorch's default is "
     "`HeUniform(math.sqrt(5))`; MindSpore's 'normal' and `TruncatedNormal()` have a deviation of 0.01."),
    (".*", "init", "", "Give it the reference's initialiser, or load the same checkpoint."),
    ("conv", "no bias", CLASSIC, "MindSpore's convolutions have none by default: write `has_bias=True`."),
    ("linear", "no bias", CLASSIC, "Write `has_bias=True`."),
    ("conv|linear", "no bias", "", "Write `bias=True`."),
    ("conv|linear", "bias", CLASSIC, "Write `has_bias=False`."),
    ("conv|linear", "bias", "", "Write `bias=False`."),
    (".*", "untied", "", "Give both layers the one parameter."),
    (".*", "training", CLASSIC, "The network is not in the reference's mode: call `set_train({theirs})`."),
    (".*", "training", "", "The model is not in the reference's mode: call {mode}."),
    ("maxpool|avgpool", "stride", CLASSIC,
     "MindSpore's pooling has a stride of 1 by default, and PyTorch's that of its kernel: "
     "write `stride={theirs}`."),
    ("conv|maxpool|avgpool", "padding", CLASSIC,
     "It pads with {ours} and the reference with {theirs}. MindSpore's 'same', the default of a convolution, puts "
     "an odd row at the bottom and right: write `pad_mode=\"pad\", padding={theirs}`."),
    ("conv", "padding_mode", CLASSIC,
     "The reference pads in {theirs} mode and MindSpore's convolutions with zeros: pad before the layer."),
    ("conv", "groups", CLASSIC, "Write `group={theirs}`."),
    ("layernorm", "eps", CLASSIC,
     "Its epsilon is {ours} and the reference's {theirs}. MindSpore's default is 1e-7 and PyTorch's 1e-5: "
     "write `epsilon={theirs}`."),
    ("gelu", "approximate", CLASSIC,
     "MindSpore's `nn.GELU` is the tanh approximation by default and PyTorch's is exact: "
     "write `approximate={theirs}`."),
    ("gelu", "approximate", "",
     "One side approximates it with tanh and the other does not: "
     "give it the reference's form, `approximate={gelu}`."),
    ("gelu", "kernel", "", "Both ask for the same form, so the device's kernel computes the other one."),
    (".*", "dim", CLASSIC, "Its axis is {ours} and the reference's {theirs}: write `axis={theirs}`."),
    ("leakyrelu", "negative_slope", CLASSIC,
     "Its slope is {ours} and the reference's {theirs}. MindSpore's default is 0.2 and PyTorch's 0.01: "
     "write `alpha={theirs}`."),
    ("wiring", "scaled", "", "Look for a factor that one side leaves out, such as attention's 1/sqrt(d)."),
    ("wiring", "reordered", "", "The values are the same in another order: check a reshape, transpose or concat."),
    ("wiring", "other", "", "Look there for a residual connection, a scale or a mask that differs."),
    ("dropout", "complement", "",
     "`keep_prob`, the first argument of MindSpore's `nn.Dropout`, is the share kept: write `p={theirs}`."),
    ("dropout", "share", "", "Write `p={theirs}`."),
    ("loss", "reduction", "", "Its reduction is {ours} and the reference's {theirs}: write `reduction={theirs}`."),
    ("loss", "count", "", "That is a sum on one side and a mean on the other."),
    ("loss", "labels", "", "Check which labels each side masks, and what it counts."),
    ("batchnorm", "momentum", CLASSIC,
     "MindSpore's `momentum` is 1 minus PyTorch's: write `momentum={complement}`."),
    ("gradient", "small", "mindspore",
     "They are divided by a loss scale twice, or by one that the loss was not multiplied by. "
     "An optimizer's own `loss_scale` divides too."),
    ("gradient", "small", "", "They are divided by a loss scale twice."),
    ("gradient", "large", "mindspore",
     "A loss scale is not divided out. With `FixedLossScaleManager(drop_overflow_update=False)` or `sens`, "
     "give the optimizer the same `loss_scale`."),
    ("gradient", "large", "", "A loss scale is not divided out: update with `scaler.step(optimizer)`."),
    ("gradient", "summed", "mindspore", "The ranks' gradients are summed: write `gradients_mean=True`."),
    ("gradient", "summed", "", "That is the number of ranks: if their gradients are summed, divide by it."),
    ("gradient", "kept by the port", "", "Clear them once in each update, as `optimizer.zero_grad()` does."),
    ("mode", "left", "mindspore", "Call `set_train()` after each evaluation."),
    ("mode", "left", "", "Call `train()` after each evaluation."),
    ("gradient", "none", "mindspore", "Look for a `stop_gradient` on the loss or on the model's output."),
    ("gradient", "none", "", "Look for a `zero_grad()` between `backward()` and `step()`: move it after both."),
    ("gradient", "nan", "", "Look at the backward pass of this layer, and of what follows it."),
    ("gradient", "branch", "", "Look for a factor on this layer's output, such as LoRA's alpha over its rank."),
    ("gradient", "blocked", "", "Look after this layer for a `stop_gradient` or `detach` on one side only."),
    ("AdamWeightDecay", "class", "",
     "MindSpore's `AdamWeightDecay` has no bias correction: "
     "use `mindspore.experimental.optim.AdamW`, or `mint.optim.AdamW`."),
    ("Adam", "coupled", "",
     "`Adam` adds weight decay to the gradient, and the reference's `AdamW` takes it off the weights: use AdamW."),
    ("RMSProp", "class", "",
     "MindSpore's `nn.RMSProp` starts its mean square at 1 and PyTorch's at 0: "
     "use `mindspore.experimental.optim.RMSprop`."),
    ("Adagrad", "class", "mindspore", "MindSpore's `nn.Adagrad` starts its sum at 0.1: write `accum=1e-20`."),
    (".*", "class", "", "It is {ours} where the reference has {theirs}."),
    ("Momentum|Adam", "nesterov", "mindspore", "Write `use_nesterov={theirs}`."),
    ("RMSProp", "alpha", "", "Its `decay` is {ours} and the reference's {theirs}: write `decay={theirs}`."),
    ("RMSProp", "eps", "", "Its `epsilon` is {ours} and the reference's {theirs}: write `epsilon={theirs}`."),
    (".*", "beta1", "", "Its first beta is {ours}: make it the reference's {theirs}."),
    (".*", "beta2", "", "Its second beta is {ours}: make it the reference's {theirs}."),
    (".*", "undecayed norm", "",
     "Given a plain list, MindSpore's optimizers do not decay weights named gamma or beta: "
     "pass `[{{'params': weights, 'weight_decay': {theirs}}}]`."),
    ("metric", "value", "", "Check its formula, its averaging and the labels that it is given."),
    ("schedule", "factor", "", "It is {ours} times the reference's throughout."),
    ("schedule", "constant", "", "The port's does not change: give it the reference's schedule."),
    ("schedule", "faster", "", "It changes far sooner: check whether each side counts steps or epochs."),
    ("schedule", "slower", "", "It changes far later: check whether each side counts steps or epochs."),
    ("schedule", "warm-up", "", "The warm-ups differ."),
)
# fmt: on

_ANY_SETTING = "Its `{sign}` is {ours} and the reference's {theirs}: write `{sign}={theirs}`."


def explain(subject: str, sign: str, library: str = "", ours: object = None, theirs: object = None) -> str:
    """A setting that no row knows is told as it is. Any other sign without a row has no explanation."""
    rows = (row for row in CAUSES if row[1] == sign and library.startswith(row[2]))
    fitting = (text for pattern, _, _, text in rows if re.fullmatch(pattern, subject))
    text = next(fitting, _ANY_SETTING if theirs is not None else "")
    complement = _shown(1 - theirs) if isinstance(theirs, float) else None
    gelu = _shown("tanh" if theirs else "none")
    mode = "`train()` before training" if theirs else "`eval()` before evaluating"
    return text.format(sign=sign, ours=_shown(ours), theirs=_shown(theirs), complement=complement, gelu=gelu, mode=mode)


def _shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return repr(tuple(value) if isinstance(value, list) else value)
