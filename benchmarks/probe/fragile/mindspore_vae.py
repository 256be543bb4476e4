"""Culprit: `error`. It sums squared errors over a batch before it divides. `value_and_grad` under `jit`."""

import sys

import mindspore as ms
import numpy as np
from mindspore import nn, ops


class RootMeanSquare(nn.Cell):
    def construct(self, x, y):
        return ops.sqrt(ops.square(x - y).sum() / x.size)


class Divergence(nn.Cell):
    def construct(self, mean, log_variance):
        return 0.5 * (mean * mean + ops.exp(log_variance) - log_variance - 1).mean()


class VAE(nn.Cell):
    def __init__(self):
        super().__init__()
        self.encoder = nn.SequentialCell(nn.Dense(64, 32), nn.LayerNorm((32,)), nn.ReLU())
        self.mean, self.log_variance, self.decoder = nn.Dense(32, 4), nn.Dense(32, 4), nn.Dense(4, 64)
        self.error, self.divergence = RootMeanSquare(), Divergence()

    def construct(self, x, noise):
        hidden = self.encoder(x)
        mean, log_variance = self.mean(hidden), self.log_variance(hidden)
        decoded = self.decoder(mean + noise * ops.exp(log_variance / 2))
        return self.error(decoded, x) + 0.01 * self.divergence(mean, log_variance)


ms.set_seed(0)
net = ms.amp.auto_mixed_precision(VAE(), "O0" if "--fp32" in sys.argv else "O2")
optimizer = nn.Adam(net.trainable_params(), 0.03)
gradient = ms.value_and_grad(net, None, optimizer.parameters)


@ms.jit
def step(x, noise):
    loss, gradients = gradient(x, noise)
    optimizer(gradients)
    return loss


random = np.random.default_rng(0)
basis = random.normal(0, 5, (2, 64))
for codes, noise in zip(random.normal(size=(60, 64, 2)), random.normal(size=(60, 64, 4)), strict=True):
    print("loss", float(step(ms.Tensor(codes @ basis, ms.float32), ms.Tensor(noise, ms.float32))))
