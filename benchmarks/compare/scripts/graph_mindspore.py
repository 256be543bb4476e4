"""Dense layers inside, and a mask for the nodes that train."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops


class Layer(nn.Cell):
    def __init__(self, a, b):
        super().__init__()
        self.fc, self.bias = nn.Dense(a, b, "XavierUniform", has_bias=False), ms.Parameter(ops.zeros(b))

    def construct(self, adjacency, x):
        return ops.matmul(adjacency, self.fc(x)) + self.bias


class GCN(nn.Cell):
    def __init__(self):
        super().__init__()
        self.layer0, self.layer1 = Layer(18, 16), Layer(16, 4)
        self.act, self.dropout = nn.ReLU(), nn.Dropout(p=0.5)

    def construct(self, adjacency, x):
        return self.layer1(adjacency, self.dropout(self.act(self.layer0(adjacency, x))))


class WithLoss(nn.Cell):
    def __init__(self, network):
        super().__init__()
        self.network, self.loss = network, nn.SoftmaxCrossEntropyWithLogits(sparse=True)
        self.mask = (ops.arange(50) < 20).float()

    def construct(self, adjacency, x, labels):
        return (self.loss(self.network(adjacency, x), labels) * self.mask).sum() / self.mask.sum()


ms.set_seed(24)
edges = (np.random.rand(50, 50) < 0.1) + np.eye(50, dtype=np.float32)
graph = ms.Tensor(edges / edges.sum(1, keepdims=True)), ops.rand(50, 18), ops.randint(0, 4, (50,), dtype=ms.int32)
net = GCN()
step = nn.TrainOneStepCell(WithLoss(net), nn.Adam(net.trainable_params(), 0.01, weight_decay=5e-4)).set_train()
for _ in range(30):
    print(step(*graph))
