"""The shortcut first, smoothing by `OneHot`, and `Model` at O2 with a fixed scale and a test after each epoch."""

import math

import mindspore as ms
import numpy as np
from mindspore import nn, ops


def conv_bn(a, b, kernel, stride=1):
    return nn.SequentialCell(nn.Conv2d(a, b, kernel, stride, "pad", kernel // 2), nn.BatchNorm2d(b))


class Unit(nn.Cell):
    def __init__(self, a, b, stride):
        super().__init__()
        self.first, self.second, self.relu = conv_bn(a, b, 3, stride), conv_bn(b, b, 3), nn.ReLU()
        self.down = nn.SequentialCell(nn.AvgPool2d(2, 2), conv_bn(a, b, 1)) if stride > 1 else None

    def construct(self, x):
        identity = x if self.down is None else self.down(x)
        out = self.second(self.relu(self.first(x)))
        return self.relu(out + identity)


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.stem, self.act = conv_bn(3, 8, 3), nn.ReLU()
        self.units = nn.SequentialCell([Unit(8, 8, 1), Unit(8, 16, 2), Unit(16, 16, 1)])
        self.mean, self.flatten, self.end_point = ops.ReduceMean(keep_dims=True), nn.Flatten(), nn.Dense(16, 10)

    def construct(self, x):
        return self.end_point(self.flatten(self.mean(self.units(self.act(self.stem(x))), (2, 3))))


class SmoothLoss(nn.LossBase):
    def __init__(self, factor):
        super().__init__()
        self.on, self.off = ms.Tensor(1 - factor * 0.9, ms.float32), ms.Tensor(factor / 10, ms.float32)
        self.onehot, self.ce = ops.OneHot(), nn.SoftmaxCrossEntropyWithLogits(reduction="mean")

    def construct(self, logits, label):
        return self.ce(logits, self.onehot(label, 10, self.on, self.off))


ms.set_seed(14)
ms.set_context(mode=ms.GRAPH_MODE)
net = Net()
decayed, others = ([p for p in net.trainable_params() if (p.ndim > 1) == wanted] for wanted in (True, False))
groups = [{"params": decayed, "weight_decay": 5e-4}, {"params": others}, {"order_params": net.trainable_params()}]
rates = [0.1 * min((step + 1) / 5, 0.5 + 0.5 * math.cos(math.pi * step / 100)) for step in range(100)]
optimizer = nn.Momentum(groups, ms.Tensor(rates, ms.float32), 0.9, loss_scale=128.0)
columns = np.random.randn(160, 3, 12, 12).astype(np.float32), np.random.randint(10, size=160, dtype=np.int32)
train, test = (ms.dataset.NumpySlicesDataset(columns, ["image", "label"]).batch(16) for _ in range(2))
scale = ms.amp.FixedLossScaleManager(128.0, drop_overflow_update=False)
model = ms.Model(net, SmoothLoss(0.1), optimizer, {"acc"}, amp_level="O2", loss_scale_manager=scale)
model.fit(10, train, test, callbacks=[ms.train.LossMonitor(), ms.train.TimeMonitor()])
