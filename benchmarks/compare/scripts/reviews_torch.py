"""Padded sentences, a bidirectional GRU, parallel convolutions and class weights."""

import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 16)
        self.rnn = nn.GRU(16, 12, batch_first=True, bidirectional=True)
        self.convs = nn.ModuleList(nn.Conv1d(24, 10, size) for size in (2, 3, 4))
        self.dropout = nn.Dropout(0.3)
        self.fc = nn.Linear(30, 3)

    def forward(self, text):
        states, _ = self.rnn(self.embedding(text))
        pooled = [torch.relu(conv(states.permute(0, 2, 1))).max(dim=2).values for conv in self.convs]
        return self.fc(self.dropout(torch.cat(pooled, dim=1)))


torch.manual_seed(5)
model = Classifier()
criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 0.5]))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.8)
for _ in range(40):
    text = torch.randint(1, 100, (16, 14)) * (torch.arange(14) < torch.randint(6, 15, (16, 1)))
    model.zero_grad()
    criterion(model(text), torch.randint(3, (16,))).backward()
    optimizer.step()
