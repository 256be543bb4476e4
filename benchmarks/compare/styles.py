"""Correct ports that are written unlike their references. None may give a finding.

python -m benchmarks.compare.styles [NAME...]
"""

import sys
from contextlib import closing

import mindspore as ms
import numpy as np
import torch
from mindspore import nn, ops
from mindspore.common.initializer import Normal
from torch import nn as tnn
from torch.nn import functional

from benchmarks.compare.in_process import Comparing

STYLES = {}


def style(function):
    """`function` returns the reference and the port."""
    STYLES[function.__name__] = function
    return function


def batches(seed, *columns, size=8):
    """A column is the shape of a sample, for floats, or a limit and a shape, for integers."""
    random = np.random.default_rng(seed)
    for _ in range(10):
        yield [
            random.integers(0, column[0], (size, *column[1]))
            if isinstance(column[-1], tuple)
            else random.normal(size=(size, *column)).astype(np.float32)
            for column in columns
        ]


def in_torch(modules, loss_of, *columns, size=8, accumulation=1):
    def script():
        optimizer = torch.optim.SGD([weight for module in modules for weight in module.parameters()], 0.1)
        for step, batch in enumerate(batches(0, *columns, size=size), 1):
            (loss_of(*map(torch.from_numpy, batch)) / accumulation).backward()
            if step % accumulation == 0:
                optimizer.step()
                optimizer.zero_grad()

    return script


def in_mindspore(net, loss_of, *columns, scale=1.0):
    def script():
        weights = net.set_train().trainable_params()
        optimizer = nn.SGD(weights, 0.1)
        gradients_of = ms.grad(lambda *batch: loss_of(*batch) * scale, None, weights)
        for batch in batches(1, *columns):
            gradients = gradients_of(*(ms.Tensor(each, ms.int32 if each.dtype == int else None) for each in batch))
            optimizer(tuple(gradient / scale for gradient in gradients))

    return script


class Parts(nn.Cell):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)


LABEL = (4, ())


@style
def channels_last():
    model = tnn.Sequential(tnn.Conv2d(3, 6, 3, padding=1), tnn.SiLU(), tnn.Flatten(), tnn.Linear(150, 4))
    pad = nn.Pad(((0, 0), (0, 0), (1, 1), (1, 1)))
    net = Parts(
        pad=pad, conv=nn.Conv2d(3, 6, 3, pad_mode="valid", has_bias=True), gate=nn.Sigmoid(), fc=nn.Dense(150, 4)
    )

    def port(x, y):
        x = net.conv(net.pad(x.permute(0, 3, 1, 2)))
        return ops.cross_entropy(net.fc((x * net.gate(x)).permute(0, 2, 3, 1).reshape(-1, 150)), y)

    reference = in_torch([model], lambda x, y: functional.nll_loss(model(x).log_softmax(1), y), (3, 5, 5), LABEL)
    return reference, in_mindspore(net, port, (5, 5, 3), LABEL)


@style
def library_transformers():
    encoder = tnn.TransformerEncoderLayer(16, 2, 32)
    embed, head = tnn.Embedding(20, 16), tnn.Linear(16, 4)
    net = Parts(
        embed=nn.Embedding(20, 16, embedding_table=Normal(1.0)),
        encoder=nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
        head=nn.Dense(16, 4),
    )

    def reference(tokens, y):
        return functional.cross_entropy(head(encoder(embed(tokens.T)).mean(0)), y)

    def port(tokens, y):
        return ops.cross_entropy(net.head(net.encoder(net.embed(tokens)).mean(1)), y)

    columns = (20, (6,)), LABEL
    return in_torch([embed, encoder, head], reference, *columns), in_mindspore(net, port, *columns)


@style
def attention_by_hand():
    attention, head = tnn.MultiheadAttention(16, 2, dropout=0.1, batch_first=True), tnn.Linear(16, 4)
    inner = {name: nn.Dense(16, 16, Normal(0.177), "zeros") for name in "vkq"}
    net = Parts(**inner, drop=nn.Dropout(p=0.1), out=nn.Dense(16, 16, bias_init="zeros"), head=nn.Dense(16, 4))

    def port(x, y):
        v, k, q = (layer(x).reshape(-1, 6, 2, 8).swapaxes(1, 2) for layer in inner.values())
        mixed = net.drop(ops.softmax(q @ k.swapaxes(2, 3) / 8**0.5)) @ v
        return ops.cross_entropy(net.head(net.out(mixed.swapaxes(1, 2).reshape(x.shape))[:, 0]), y)

    def reference(x, y):
        return functional.cross_entropy(head(attention(x, x, x)[0][:, 0]), y)

    return in_torch([attention, head], reference, (6, 16), LABEL), in_mindspore(net, port, (6, 16), LABEL)


@style
def recurrent_on_whole_sentences():
    embed, lstm, head = tnn.Embedding(20, 8), tnn.LSTM(8, 12, 2, batch_first=True), tnn.Linear(12, 20)
    net = Parts(
        embed=nn.Embedding(20, 8, embedding_table=Normal(1.0)),
        lstm=nn.LSTM(8, 12, 2, batch_first=True),
        head=nn.Dense(12, 20),
    )

    def reference(x, y):
        return functional.cross_entropy(head(lstm(embed(x))[0]).flatten(0, 1), y.flatten())

    def port(tokens):
        logits = net.head(net.lstm(net.embed(tokens[:, :-1]))[0])
        return ops.cross_entropy(logits.reshape(-1, 20), tokens[:, 1:].reshape(-1))

    return in_torch([embed, lstm, head], reference, (20, (6,)), (20, (6,))), in_mindspore(net, port, (20, (7,)))


@style
def variational_autoencoder():
    encoder, decoder = tnn.Linear(20, 12), tnn.Sequential(tnn.Linear(6, 24), tnn.ReLU(), tnn.Linear(24, 20))
    net = Parts(encoder=nn.Dense(20, 12), hidden=nn.Dense(6, 24, activation="relu"), out=nn.Dense(24, 20))

    def reference(x):
        mean, spread = encoder(x).chunk(2, 1)
        return (decoder(mean + spread * torch.randn_like(mean)) - x).pow(2).sum() / len(x) + mean.pow(2).mean()

    def port(x):
        mean, spread = net.encoder(x).chunk(2, 1)
        return (net.out(net.hidden(mean + spread * ops.randn_like(mean))) - x).pow(2).sum(1).mean() + mean.pow(2).mean()

    return in_torch([encoder, decoder], reference, (20,)), in_mindspore(net, port, (20,))


@style
def accumulation_and_a_scale_by_hand():
    model = tnn.Sequential(tnn.Linear(10, 16), tnn.Tanh(), tnn.Linear(16, 1))
    net = nn.SequentialCell(nn.Dense(10, 16), nn.Tanh(), nn.Dense(16, 1))
    reference = in_torch([model], lambda x, y: tnn.MSELoss()(model(x), y), (10,), (1,), size=4, accumulation=2)
    return reference, in_mindspore(net, lambda x, y: ((net(x) - y) ** 2).mean(), (10,), (1,), scale=1000.0)


@style
def branches_in_another_order():
    model = tnn.ModuleDict({name: tnn.Conv1d(4, 8, 3, padding=1) for name in ("gate", "up")})
    model.update({"skip": tnn.Conv1d(4, 8, 1), "norm": tnn.BatchNorm1d(8), "mix": tnn.Linear(8, 8, bias=False)})
    inner = {name: nn.Conv1d(4, 8, 3, has_bias=True) for name in ("w3", "w1")}
    net = Parts(**inner, short=nn.Conv1d(4, 8, 1, has_bias=True), norm=nn.BatchNorm1d(8), mix=RightProduct())

    def reference(x, y):
        gated = functional.silu(model["gate"](x)) * model["up"](x)
        return functional.cross_entropy(model["mix"](model["norm"]((gated + model["skip"](x)).mean(2))), y)

    def port(x, y):
        joined = net.short(x) + net.w3(x) * ops.silu(net.w1(x))
        return nn.SoftmaxCrossEntropyWithLogits(sparse=True)(net.mix(net.norm(joined.mean(2))), y).mean()

    return in_torch([model], reference, (4, 7), LABEL), in_mindspore(net, port, (4, 7), LABEL)


class RightProduct(nn.Cell):
    def __init__(self):
        super().__init__()
        self.kernel = ms.Parameter(np.random.default_rng(0).normal(0, 0.2, (8, 8)).astype(np.float32))

    def construct(self, x):
        return x @ self.kernel


@style
def pixels_scaled_in_the_model():
    model = tnn.Sequential(tnn.Linear(200, 16), tnn.ReLU(), tnn.Dropout(0.3), tnn.Linear(16, 4))
    net = Parts(a=nn.Dense(200, 16), act=ops.ReLU(), b=nn.Dense(16, 4))

    def reference():
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        print("logits", model(torch.zeros(1, 200)).shape, file=sys.stderr)
        pixels, labels = map(torch.from_numpy, next(batches(0, (256, (200,)), LABEL, size=80)))
        pixels = pixels / 255
        for rows in torch.randperm(80).split(8):
            logits = model(pixels[rows])
            (logits.argmax(1) == labels[rows]).sum().item()
            functional.cross_entropy(logits, labels[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()

    def port(x, y):
        return ops.cross_entropy(net.b(ops.dropout(net.act(net.a(x.float() / 255)), 0.3)), y)

    return reference, in_mindspore(net, port, (256, (200,)), LABEL)


@style
def class_token():
    """One side picks it before the last norm, and looks up the positions of each sample."""
    positions, norm, head = tnn.Embedding(5, 16), tnn.LayerNorm(16), tnn.Linear(16, 4)
    net = Parts(
        positions=nn.Embedding(5, 16, embedding_table=Normal(1.0)),
        norm=nn.LayerNorm((16,), epsilon=1e-5),
        head=nn.Dense(16, 4),
    )

    def reference(x, y):
        return functional.cross_entropy(head(norm(x + positions(torch.arange(5)))[:, 0]), y)

    def port(x, y):
        return ops.cross_entropy(net.head(net.norm((x + net.positions(ops.arange(5).tile((len(x), 1))))[:, 0])), y)

    return in_torch([positions, norm, head], reference, (5, 16), LABEL), in_mindspore(net, port, (5, 16), LABEL)


def compare(comparing, name):
    torch.manual_seed(0)
    ms.set_seed(0)
    reference, port = STYLES[name]()
    return comparing.compare(comparing.record(reference), port)


def main():
    with closing(Comparing()) as comparing:
        for name in sys.argv[1:] or STYLES:
            print(name, *compare(comparing, name).lines(), sep="\n    ", flush=True)


if __name__ == "__main__":
    main()
