"""A teacher under `no_grad`, and a second head that does not train the features."""

import torch
import torch.nn.functional as F
from torch import nn


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(20, 32), nn.Tanh(), nn.Linear(32, 24), nn.ReLU())
        self.head, self.confidence = nn.Linear(24, 6), nn.Linear(24, 1)

    def forward(self, x):
        features = self.body(x)
        return self.head(features), self.confidence(features.detach())


torch.manual_seed(21)
teacher, student = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 6)).eval(), Student()
optimizer = torch.optim.SGD(student.parameters(), 0.05)
for _ in range(30):
    x, y = torch.randn(16, 20), torch.randint(6, (16,))
    with torch.no_grad():
        soft = F.softmax(teacher(x) / 2, 1)
    logits, confidence = student(x)
    loss = F.cross_entropy(logits, y) + 4 * F.kl_div(F.log_softmax(logits / 2, 1), soft, reduction="batchmean")
    loss = loss + F.mse_loss(confidence[:, 0], soft.max(1).values)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
