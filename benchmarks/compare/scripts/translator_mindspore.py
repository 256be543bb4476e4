"""Two cells, and a forward function that shifts the target itself."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.common.initializer import Normal


class Encoder(nn.Cell):
    def __init__(self):
        super().__init__()
        self.embedding, self.rnn = nn.Embedding(40, 12, embedding_table=Normal(1.0)), nn.LSTM(12, 16, batch_first=True)

    def construct(self, src):
        memory, (hidden, _) = self.rnn(self.embedding(src))
        return memory, hidden[0]


class Decoder(nn.Cell):
    def __init__(self):
        super().__init__()
        self.embedding, self.rnn = nn.Embedding(30, 12, embedding_table=Normal(1.0)), nn.GRUCell(28, 16)
        self.attn, self.fc_out = nn.Dense(16, 16, has_bias=False), nn.Dense(16, 30)

    def construct(self, words, hidden, memory, mask):
        embedded, outputs = self.embedding(words), []
        for t in range(words.shape[1]):
            scores = (memory * self.attn(hidden).expand_dims(1)).sum(2).masked_fill(mask, -1e9)
            context = ops.bmm(ops.softmax(scores, 1).expand_dims(1), memory).squeeze(1)
            hidden = self.rnn(ops.concat([embedded[:, t], context], 1), hidden)
            outputs.append(self.fc_out(hidden))
        return ops.stack(outputs, 1)


class Translator(nn.Cell):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Encoder(), Decoder()

    def construct(self, src, words):
        memory, hidden = self.encoder(src)
        return self.decoder(words, hidden, memory, src == 0)


def padded(words, length):
    ids = np.random.randint(1, words, (8, length)) * (np.arange(length) < np.random.randint(3, length + 1, (8, 1)))
    return ms.Tensor(ids, ms.int32)


def forward_fn(src, tgt):
    return loss_fn(model(src, tgt[:, :-1]).reshape(-1, 30), tgt[:, 1:].reshape(-1))


ms.set_seed(18)
model, loss_fn = Translator().set_train(), nn.CrossEntropyLoss(ignore_index=0)
optimizer = nn.Adam(model.trainable_params(), 5e-3)
grad_fn = ms.value_and_grad(forward_fn, None, optimizer.parameters)
for _ in range(30):
    optimizer(grad_fn(padded(40, 7), padded(30, 5))[1])
