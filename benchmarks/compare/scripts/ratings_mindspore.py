"""The deep half first, logits into the loss, and an accumulator as the tutorial has it."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.common.initializer import Normal


class NeuMF(nn.Cell):
    def __init__(self):
        super().__init__()
        self.deep_user, self.wide_user = (nn.Embedding(60, 8, embedding_table=Normal(0.1)) for _ in range(2))
        self.deep_item, self.wide_item = (nn.Embedding(80, 8, embedding_table=Normal(0.1)) for _ in range(2))
        self.fc1, self.bn, self.fc2 = nn.Dense(21, 32), nn.BatchNorm1d(32), nn.Dense(32, 8)
        self.relu, self.dropout, self.logit = nn.ReLU(), nn.Dropout(p=0.2), nn.Dense(16, 1)

    def construct(self, features, user, item):
        deep = ops.concat((self.deep_user(user), self.deep_item(item), features), 1)
        deep = self.fc2(self.dropout(self.relu(self.bn(self.fc1(deep)))))
        wide = self.wide_user(user) * self.wide_item(item)
        return self.logit(ops.concat((wide, deep), 1))


class Accumulator:
    def __init__(self, optimizer, count):
        self.optimizer, self.count, self.seen, self.map = optimizer, count, 0, ops.HyperMap()
        self.sums = optimizer.parameters.clone("sum", init="zeros")
        self.zeros = optimizer.parameters.clone("zero", init="zeros")

    def __call__(self, grads):
        self.map(ops.partial(ops.assign_add), self.sums, grads)
        self.seen += 1
        if self.seen % self.count == 0:
            self.optimizer(self.sums)
            self.map(ops.partial(ops.assign), self.sums, self.zeros)


ms.set_seed(20)
net, loss_fn = NeuMF().set_train(), nn.BCEWithLogitsLoss()
accumulator = Accumulator(nn.Momentum(net.trainable_params(), 0.05, 0.9), 2)
grad_fn = ms.grad(lambda x, user, item, y: loss_fn(net(x, user, item), y) / 2, None, net.trainable_params())
for _ in range(60):
    user, item = (ms.Tensor(np.random.randint(count, size=32), ms.int32) for count in (60, 80))
    accumulator(grad_fn(ops.randn(32, 5), user, item, (ops.rand(32, 1) < 0.3).float()))
