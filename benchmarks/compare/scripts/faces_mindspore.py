"""A network with its loss inside, under `TrainOneStepCell` and `Model`."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops


class Backbone(nn.Cell):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 12, 3, 2, "pad", 1, has_bias=True, weight_init="HeNormal")
        self.prelu = nn.PReLU(12)
        self.dw, self.bn = nn.Conv2d(12, 12, 3, group=12, weight_init="HeNormal"), nn.BatchNorm2d(12)
        self.act, self.gate = nn.HSwish(), nn.HSigmoid()
        self.reduce, self.expand = nn.Dense(12, 4, "HeNormal", activation="relu"), nn.Dense(4, 12, "HeNormal")
        self.embedding, self.normalize = nn.Dense(12, 16), ops.L2Normalize(axis=1, epsilon=1e-12)

    def construct(self, x):
        x = self.prelu(self.conv(x))
        y = self.act(self.bn(self.dw(x)))
        x = x + y * self.gate(self.expand(self.reduce(y.mean((2, 3)))))[:, :, None, None]
        return self.normalize(self.embedding(x.mean((2, 3))))


class TripletNet(nn.Cell):
    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone

    def construct(self, anchor, positive, negative):
        a, p, n = self.backbone(anchor), self.backbone(positive), self.backbone(negative)
        near, far = (ops.sqrt(ops.square(a - other + 1e-6).sum(1)) for other in (p, n))
        return ops.relu(near - far + 0.3).mean()


ms.set_seed(12)
net = TripletNet(Backbone())
rates = nn.piecewise_constant_lr([36, 60, 72], [0.02, 0.002, 0.0002])
optimizer = nn.SGD([{"params": net.trainable_params(), "weight_decay": 5e-4}], rates, momentum=0.9)
data = ms.dataset.NumpySlicesDataset(tuple(np.random.randn(3, 120, 3, 16, 16).astype(np.float32))).batch(10)
ms.Model(nn.TrainOneStepCell(net, optimizer)).train(6, data)
