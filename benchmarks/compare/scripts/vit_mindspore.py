"""Functional mixed precision, with a scaler and a check for overflow in a compiled step."""

import mindspore as ms
import numpy as np
from mindspore import amp, nn, ops
from mindspore.common.initializer import TruncatedNormal, initializer


class DropPath(nn.Cell):
    def __init__(self, share):
        super().__init__()
        self.dropout = nn.Dropout(p=share)

    def construct(self, x):
        return x * self.dropout(ops.ones((x.shape[0], 1, 1), x.dtype))


class Attention(nn.Cell):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Dense(24, 24) for _ in range(4))
        self.softmax, self.qk, self.av = nn.Softmax(axis=-1), ops.BatchMatMul(transpose_b=True), ops.BatchMatMul()

    def construct(self, x):
        q, k, v = [dense(x).view(-1, 10, 3, 8).transpose(0, 2, 1, 3) for dense in (self.q, self.k, self.v)]
        return self.out(self.av(self.softmax(self.qk(q, k) / 8**0.5), v).transpose(0, 2, 1, 3).view(-1, 10, 24))


class Encoder(nn.Cell):
    def __init__(self):
        super().__init__()
        self.ln1, self.attention, self.ln2 = (
            nn.LayerNorm([24], epsilon=1e-6),
            Attention(),
            nn.LayerNorm([24], epsilon=1e-6),
        )
        self.dense1, self.act, self.dense2 = nn.Dense(24, 48), nn.GELU(approximate=False), nn.Dense(48, 24)
        self.dropout, self.path, self.scale = nn.Dropout(p=0.1), DropPath(0.1), ms.Parameter(ops.ones(24) * 0.1)

    def construct(self, x):
        x = x + self.path(self.attention(self.ln1(x)))
        return x + self.path(self.scale * self.dense2(self.dropout(self.act(self.dense1(self.ln2(x))))))


class Transformer(nn.Cell):
    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 24, 4, 4, has_bias=True), ms.Parameter(ops.zeros((1, 1, 24)))
        self.positions = ms.Parameter(initializer(TruncatedNormal(0.02), (1, 10, 24)))
        self.layers = nn.CellList([Encoder(), Encoder()])
        self.norm, self.classifier = nn.LayerNorm([24], epsilon=1e-6), nn.Dense(24, 7)

    def construct(self, x):
        x = self.patches(x).reshape(-1, 24, 9).transpose(0, 2, 1)
        x = ops.concat((ops.tile(self.token, (x.shape[0], 1, 1)).astype(x.dtype), x), 1) + self.positions
        for layer in self.layers:
            x = layer(x)
        return self.classifier(self.norm(x)[:, 0])


ms.set_seed(16)
net, loss_fn = amp.auto_mixed_precision(Transformer(), "O2").set_train(), nn.CrossEntropyLoss()
optimizer = nn.Adam(net.trainable_params(), nn.PolynomialDecayLR(1e-3, 0.0, 120, 2.0))
scaler = amp.DynamicLossScaler(2**10, 2, 50)
grad_fn = ms.value_and_grad(lambda x, y: scaler.scale(loss_fn(net(x), y)), None, optimizer.parameters)


@ms.jit
def train_step(x, y):
    loss, grads = grad_fn(x, y)
    is_finite = amp.all_finite(grads)
    if is_finite:
        optimizer(ops.clip_by_global_norm(scaler.unscale(grads), 0.5))
    scaler.adjust(is_finite)
    return scaler.unscale(loss)


for _ in range(120):
    print(train_step(ops.randn(12, 3, 12, 12), ms.Tensor(np.random.randint(7, size=12), ms.int32)))
