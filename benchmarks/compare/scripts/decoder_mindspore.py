"""With `mint`, keyword arguments, one matrix for the gate and its value, and an experimental optimizer."""

import mindspore as ms
import numpy as np
from mindspore import mint, nn, ops
from mindspore.common.initializer import Normal
from mindspore.experimental import optim

ANGLES = np.tile(np.outer(np.arange(10), 10000 ** -(np.arange(4) / 4)), 2).astype(np.float32)
COS, SIN = ms.Tensor(np.cos(ANGLES)), ms.Tensor(np.sin(ANGLES))
MASK = ms.Tensor(np.triu(np.full((10, 10), -1e4, np.float32), 1))


class Norm(nn.Cell):
    def __init__(self):
        super().__init__()
        self.scale, self.variance_epsilon = ms.Parameter(ops.ones(32)), 1e-6

    def construct(self, x):
        return x / mint.sqrt(mint.mean(x * x, -1, True) + self.variance_epsilon) * self.scale


class Attention(nn.Cell):
    def __init__(self):
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (mint.nn.Linear(32, 32, bias=False) for _ in range(4))

    def construct(self, x):
        q, k, v = (w(x).reshape(-1, 10, 4, 8).swapaxes(1, 2) for w in (self.wq, self.wk, self.wv))
        q, k = (t * COS + mint.cat([-t[..., 4:], t[..., :4]], -1) * SIN for t in (q, k))
        weights = ops.softmax(mint.matmul(q * 8**-0.5, k.swapaxes(2, 3)) + MASK, -1)
        return self.wo(mint.matmul(weights, v).swapaxes(1, 2).reshape(x.shape))


class Block(nn.Cell):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.attention, self.ffn_norm = Norm(), Attention(), Norm()
        self.w13, self.act, self.w2 = mint.nn.Linear(32, 160, bias=False), nn.SiLU(), mint.nn.Linear(80, 32, bias=False)

    def construct(self, x):
        h = x + self.attention(self.attention_norm(x))
        gate, value = self.w13(self.ffn_norm(h)).chunk(2, -1)
        return h + self.w2(self.act(gate) * value)


class Llama(nn.Cell):
    def __init__(self):
        super().__init__()
        self.tok = nn.Embedding(64, 32, embedding_table=Normal(1.0))
        self.blocks = nn.SequentialCell(Block(), Block())
        self.norm_out, self.output = Norm(), mint.nn.Linear(32, 64, bias=False)

    def construct(self, input_ids, labels):
        logits = self.output(self.norm_out(self.blocks(self.tok(input_ids))))
        return ops.cross_entropy(logits[:, :-1].reshape(-1, 64), labels[:, 1:].reshape(-1))


ms.set_seed(8)
model = Llama().set_train()
matrices, gains = ([p for p in model.trainable_params() if p.ndim == n] for n in (2, 1))
groups = [{"params": matrices, "weight_decay": 0.1}, {"params": gains, "weight_decay": 0.0}]
optimizer = optim.AdamW(groups, lr=2e-3, betas=(0.9, 0.95))
scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, (200 - step) / 180))
grad_fn = ms.value_and_grad(model, None, optimizer.parameters)
for _ in range(200):
    ids = np.random.randint(64, size=(4, 10), dtype=np.int32)
    loss, grads = grad_fn(input_ids=ms.Tensor(ids), labels=ms.Tensor(np.where(np.arange(10) < 3, -100, ids)))
    optimizer(grads)
    scheduler.step()
