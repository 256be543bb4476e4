"""Culprit: `distance`. |x|² - 2xc + |c|² cancels for points far from the origin. A `TrainOneStepCell` loop."""

import sys

import mindspore as ms
import numpy as np
from mindspore import nn, ops

random = np.random.default_rng(0)
HOME = np.array([48.0, 11.0], np.float32)  # a latitude and a longitude


class SquaredDistance(nn.Cell):
    def __init__(self, count):
        super().__init__()
        self.centres = ms.Parameter(ms.Tensor(HOME + random.uniform(-1, 1, (count, 2)), ms.float32), name="centres")

    def construct(self, x):
        centres = self.centres.astype(x.dtype)
        return (x * x).sum(1, keepdims=True) - 2 * ops.matmul(x, centres.T) + (centres * centres).sum(1)


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.distance, self.kernel = SquaredDistance(24), nn.Softmax()
        self.head = nn.SequentialCell(nn.Dense(24, 32), nn.Tanh(), nn.Dense(32, 1))

    def construct(self, x):
        return self.head(self.kernel(-4 * self.distance(x)))


ms.set_seed(0)
net = ms.amp.auto_mixed_precision(Net(), "O0" if "--fp32" in sys.argv else "O2")
step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.Adam(net.trainable_params(), 0.02)).set_train()
for offsets in random.uniform(-1, 1, (60, 32, 2)).astype(np.float32):
    rainfall = np.sin(2 * offsets[:, :1]) * np.cos(2 * offsets[:, 1:])
    print("loss", float(step(ms.Tensor(HOME + offsets), ms.Tensor(rainfall))))
