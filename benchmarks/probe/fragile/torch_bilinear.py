"""Culprit: `interaction`. It multiplies two features that are each in the hundreds."""

import sys

import torch
from torch import nn


class Bilinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.out = nn.Linear(6, 32), nn.Linear(6, 32), nn.Linear(32, 16)

    def forward(self, x):
        return torch.asinh(self.out(self.left(x) * self.right(x)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.interaction = Bilinear()
        self.tower = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 2))

    def forward(self, x):
        return self.tower(self.interaction(x))


def batch():
    """Changes in six balances. The label is whether the first two moved the same way."""
    x = 250 * torch.randn(64, 6)
    return x, (x[:, 0] * x[:, 1] > 0).long()


torch.manual_seed(0)
net = Net()
optimizer = torch.optim.Adam(net.parameters(), 0.01)
for _ in range(80):
    x, y = batch()
    with torch.autocast("cpu", torch.float16, enabled="--fp32" not in sys.argv):
        loss = nn.functional.cross_entropy(net(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print("loss", loss.item())
