"""A training cell of the author's own, with `GradOperation` and a loss scale in `sens`."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.common.initializer import Normal


class TextNet(nn.Cell):
    def __init__(self):
        super().__init__()
        self.lookup = nn.Embedding(100, 16, embedding_table=Normal(1.0))
        self.gru = nn.GRU(16, 12, batch_first=True, bidirectional=True)
        self.filters = nn.CellList([nn.Conv1d(24, 10, k, pad_mode="valid", has_bias=True) for k in (2, 3, 4)])
        self.relu, self.drop, self.out = nn.ReLU(), nn.Dropout(p=0.3), nn.Dense(30, 3)

    def construct(self, ids):
        x = self.gru(self.lookup(ids))[0].transpose(0, 2, 1)
        features = ()
        for conv in self.filters:
            features += (self.relu(conv(x)).max(axis=2),)
        return self.out(self.drop(ops.concat(features, 1)))


class TrainStep(nn.Cell):
    def __init__(self, network, optimizer, sens):
        super().__init__(auto_prefix=False)
        self.network, self.optimizer, self.sens = network, optimizer, sens
        self.network.set_grad()
        self.grad = ops.GradOperation(get_by_list=True, sens_param=True)

    def construct(self, ids, label):
        loss = self.network(ids, label)
        grads = self.grad(self.network, self.optimizer.parameters)(ids, label, ops.ones_like(loss) * self.sens)
        return ops.depend(loss, self.optimizer(grads))


ms.set_seed(6)
net = TextNet()
criterion = nn.CrossEntropyLoss(weight=ms.Tensor([1.0, 2.0, 0.5]))
optimizer = nn.Momentum(net.trainable_params(), 0.1, momentum=0.8, loss_scale=256.0)
train_step = TrainStep(nn.WithLossCell(net, criterion), optimizer, 256.0).set_train()
for _ in range(40):
    ids = np.random.randint(1, 100, (16, 14)) * (np.arange(14) < np.random.randint(6, 15, (16, 1)))
    print(train_step(ms.Tensor(ids, ms.int32), ms.Tensor(np.random.randint(3, size=16), ms.int32)))
