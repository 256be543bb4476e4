"""Culprit: `head.normalize`. The squares of small embeddings and its epsilon all round to 0. `value_and_grad`."""

import sys

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.common.initializer import Normal


class Normalize(nn.Cell):
    def construct(self, x):
        return x / ops.sqrt((x * x).sum(-1, keepdims=True) + 1e-12)


class CosineHead(nn.Cell):
    def __init__(self):
        super().__init__()
        self.normalize, self.classes = Normalize(), nn.Dense(16, 4, has_bias=False)

    def construct(self, x):
        return 8 * self.classes(self.normalize(x))


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        small = {"weight_init": Normal(0.002), "has_bias": False}
        self.trunk = nn.SequentialCell(nn.Dense(8, 16, **small), nn.ReLU(), nn.Dense(16, 16, **small))
        self.head = CosineHead()

    def construct(self, x):
        return self.head(self.trunk(x))


ms.set_seed(0)
net = ms.amp.auto_mixed_precision(Net(), "O0" if "--fp32" in sys.argv else "O2")
optimizer, criterion = nn.Adam(net.trainable_params(), 0.01), nn.CrossEntropyLoss()
gradient = ms.value_and_grad(lambda x, y: criterion(net(x), y), None, optimizer.parameters)
for x in np.random.default_rng(0).normal(size=(60, 32, 8)).astype(np.float32):
    loss, gradients = gradient(ms.Tensor(x), ms.Tensor(x[:, :4].argmax(1), ms.int32))
    optimizer(gradients)
    print("loss", float(loss))
