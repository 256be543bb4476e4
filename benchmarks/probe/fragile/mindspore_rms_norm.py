"""Culprit: `encoder.norm`. It squares readings of a few hundred. `Model.train` in graph mode."""

import sys

import mindspore as ms
import numpy as np
from mindspore import nn, ops


class RMSNorm(nn.Cell):
    def __init__(self, width):
        super().__init__()
        self.gain = ms.Parameter(ops.ones(width), name="gain")

    def construct(self, x):
        return self.gain * x * ops.rsqrt(ops.square(x).mean(-1, keep_dims=True) + 1e-5)


class Encoder(nn.Cell):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.mix = nn.Dense(8, 32), RMSNorm(32), nn.Dense(32, 32, activation="relu")

    def construct(self, x):
        return self.mix(self.norm(self.embed(x)))


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = Encoder(), nn.Dense(32, 4)

    def construct(self, x):
        return self.head(self.encoder(x))


class Losses(ms.train.Callback):
    def on_train_step_end(self, context):
        print("loss", float(context.original_args().net_outputs))


ms.set_context(mode=ms.GRAPH_MODE)
ms.set_seed(0)
readings = np.random.default_rng(0).normal(0, 400, (60 * 32, 8)).astype(np.float32)
data = ms.dataset.NumpySlicesDataset((readings, readings[:, :4].argmax(1).astype(np.int32)), shuffle=False).batch(32)
net, level = Net(), "O0" if "--fp32" in sys.argv else "O2"
optimizer = nn.Adam(net.trainable_params(), 0.01)
model = ms.train.Model(net, nn.CrossEntropyLoss(), optimizer, amp_level=level, loss_scale_manager=None)
model.train(1, data, callbacks=Losses())
