"""As the model zoo writes it: primitives, a `LossBase` and `Model.train` in graph mode."""

import mindspore as ms
import numpy as np
from mindspore import context, dataset, nn
from mindspore.ops import operations as P
from mindspore.train import LossMonitor, Model

context.set_context(mode=context.GRAPH_MODE)


class DoubleConv(nn.Cell):
    def __init__(self, a, b):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(a, b, 3), nn.BatchNorm2d(b)
        self.conv2, self.bn2 = nn.Conv2d(b, b, 3, dilation=2), nn.BatchNorm2d(b)
        self.relu = P.ReLU()

    def construct(self, x):
        return self.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))))


class UNet(nn.Cell):
    def __init__(self):
        super().__init__()
        self.enc1, self.pool, self.enc2 = DoubleConv(3, 8), nn.AvgPool2d(2, 2), DoubleConv(8, 16)
        self.deconv = nn.Conv2dTranspose(16, 8, 2, stride=2, has_bias=True)
        self.concat, self.dec, self.final = P.Concat(axis=1), DoubleConv(16, 8), nn.Conv2d(8, 1, 1, has_bias=True)

    def construct(self, x):
        x1 = self.enc1(x)
        x2 = self.deconv(self.enc2(self.pool(x1)))
        return self.final(self.dec(self.concat((x1, x2))))


class BceDice(nn.LossBase):
    def __init__(self):
        super().__init__()
        self.bce = nn.BCEWithLogitsLoss(pos_weight=ms.Tensor([2.0]))
        self.sigmoid, self.sum = P.Sigmoid(), P.ReduceSum()

    def construct(self, logits, mask):
        p = self.sigmoid(logits)
        overlap = (2 * self.sum(p * mask, (1, 2, 3)) + 1) / (self.sum(p + mask, (1, 2, 3)) + 1)
        return self.bce(logits, mask) + 1 - overlap.mean()


def samples():
    for _ in range(180):
        yield np.random.rand(3, 16, 16).astype(np.float32), (np.random.rand(1, 16, 16) > 0.7).astype(np.float32)


ms.set_seed(4)
net = UNet()
optimizer = nn.Adam(net.trainable_params(), learning_rate=3e-4, beta2=0.99)
data = dataset.GeneratorDataset(list(samples()), ["image", "mask"]).batch(6, drop_remainder=True)
Model(net, loss_fn=BceDice(), optimizer=optimizer).train(1, data, callbacks=[LossMonitor()], dataset_sink_mode=False)
