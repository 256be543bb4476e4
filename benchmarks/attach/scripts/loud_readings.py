"""A classifier whose norm squares readings of a few hundred.

It trains by `Model`, also with `--sink` or under msrun, or with `--loop` by `value_and_grad`, also with `--jit`.
"""

import os
import sys

import mindspore as ms
import numpy as np
from mindspore import communication, nn, ops


class RMSNorm(nn.Cell):
    def construct(self, x):
        return x * ops.rsqrt(ops.square(x).mean(-1, keep_dims=True) + 1e-5)


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.encoder = nn.SequentialCell(nn.Dense(4, 32), RMSNorm(), nn.Dense(32, 32, activation="relu"))
        self.head = nn.Dense(32, 4)

    def construct(self, x):
        return self.head(self.encoder(x))


def by_model(net):
    ms.set_context(mode=ms.GRAPH_MODE)
    model = ms.train.Model(net, criterion, optimizer, amp_level="O2", loss_scale_manager=None)
    model.train(1, data, dataset_sink_mode="--sink" in sys.argv)
    return net


def by_loop(net):
    net = ms.amp.auto_mixed_precision(net, "O2")

    def forward(x, y):
        return criterion(net(x), y)

    gradient = ms.value_and_grad(forward, None, optimizer.parameters)

    def step(x, y):
        loss, gradients = gradient(x, y)
        optimizer(gradients)
        return loss

    step = ms.jit(step) if "--jit" in sys.argv else step
    for batch in data:
        step(*batch)
    return net


ms.runtime.launch_blocking()
rank = 0
if "MS_ROLE" in os.environ:
    communication.init("mccl")
    ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
    rank = communication.get_rank()
ms.set_seed(0)
readings = np.random.default_rng(rank).normal(0, 400, (80 * 64, 4)).astype(np.float32)
data = ms.dataset.NumpySlicesDataset((readings, readings.argmax(1).astype(np.int32)), shuffle=False).batch(64)
network, criterion = Net(), nn.CrossEntropyLoss()
optimizer = nn.Adam(network.trainable_params(), np.linspace(0.02, 0, 80).tolist())
trained = by_loop(network) if "--loop" in sys.argv else by_model(network)
test = np.random.default_rng(1).normal(0, 400, (2000, 4)).astype(np.float32)
if rank == 0:
    print("acc", (trained(ms.Tensor(test)).asnumpy().argmax(1) == test.argmax(1)).mean())
