"""Culprit: `blocks.1.attention`. Its mask of -1e9 becomes -inf, and 0 times that is NaN. `Model.train`, PyNative."""

import sys

import mindspore as ms
import numpy as np
from mindspore import nn, ops

LENGTH, WIDTH = 6, 16


class Attention(nn.Cell):
    def __init__(self, causal):
        super().__init__()
        self.qkv, self.softmax, self.causal = nn.Dense(WIDTH, 3 * WIDTH), nn.Softmax(), causal
        self.future = ms.Tensor(np.triu(np.ones((LENGTH, LENGTH)), 1), ms.float32)

    def construct(self, x):
        query, key, value = ops.chunk(self.qkv(x), 3, -1)
        scores = ops.bmm(query, key.swapaxes(1, 2)) / WIDTH**0.5
        if self.causal:
            scores = scores + self.future * -1e9
        return ops.bmm(self.softmax(scores), value)


class Block(nn.Cell):
    def __init__(self, causal):
        super().__init__()
        self.attention, self.mlp = Attention(causal), nn.Dense(WIDTH, WIDTH, activation="relu")

    def construct(self, x):
        x = x + self.attention(x)
        return x + self.mlp(x)


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Dense(4, WIDTH), nn.Dense(WIDTH, 4)
        self.blocks = nn.SequentialCell(Block(causal=False), Block(causal=True))

    def construct(self, x):
        return self.head(self.blocks(self.embed(x)))


class Losses(ms.train.Callback):
    def on_train_step_end(self, context):
        print("loss", float(context.original_args().net_outputs))


ms.set_seed(0)
series = np.random.default_rng(0).normal(size=(40 * 16, LENGTH, 4)).astype(np.float32)
data = ms.dataset.NumpySlicesDataset((series, series + series.mean(1, keepdims=True)), shuffle=False).batch(16)
net, level = Net(), "O0" if "--fp32" in sys.argv else "O2"
optimizer = nn.Adam(net.trainable_params(), 0.01)
model = ms.train.Model(net, nn.MSELoss(), optimizer, amp_level=level, loss_scale_manager=None)
model.train(1, data, callbacks=Losses())
