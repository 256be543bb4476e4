"""An encoder, a decoder cell in a loop with attention, and padding that the loss ignores."""

import torch
from torch import nn


class Seq2Seq(nn.Module):
    def __init__(self):
        super().__init__()
        self.source, self.target = nn.Embedding(40, 12), nn.Embedding(30, 12)
        self.encoder, self.cell = nn.LSTM(12, 16, batch_first=True), nn.GRUCell(28, 16)
        self.query, self.out = nn.Linear(16, 16, bias=False), nn.Linear(16, 30)

    def forward(self, src, tgt):
        memory, (h, _) = self.encoder(self.source(src))
        h, logits = h[0], []
        for word in self.target(tgt).unbind(1):
            scores = (memory @ self.query(h)[:, :, None]).squeeze(2).masked_fill(src == 0, -1e9)
            context = (torch.softmax(scores, 1)[:, :, None] * memory).sum(1)
            h = self.cell(torch.cat([word, context], 1), h)
            logits.append(self.out(h))
        return torch.stack(logits, 1)


def padded(words, length):
    return torch.randint(1, words, (8, length)) * (torch.arange(length) < torch.randint(3, length + 1, (8, 1)))


torch.manual_seed(17)
model, criterion = Seq2Seq(), nn.CrossEntropyLoss(ignore_index=0)
optimizer = torch.optim.Adam(model.parameters(), 5e-3)
for _ in range(30):
    src, tgt = padded(40, 7), padded(30, 5)
    optimizer.zero_grad()
    criterion(model(src, tgt[:, :-1]).transpose(1, 2), tgt[:, 1:]).backward()
    optimizer.step()
