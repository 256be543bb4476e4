"""Culprit: `blocks.2.mix`. Its linear attention takes exp of keys with no maximum subtracted."""

import sys

import torch
from torch import nn


class LinearAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.value = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        weights = self.key(x).exp()
        return (weights * self.value(x)).cumsum(1) / weights.cumsum(1)


class Block(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix, self.norm = mix, nn.LayerNorm(16)

    def forward(self, x):
        return x + self.norm(self.mix(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(4, 16), nn.Linear(16, 4)
        self.blocks = nn.Sequential(Block(nn.Linear(16, 16)), Block(nn.Linear(16, 16)), Block(LinearAttention()))

    def forward(self, x):
        return self.head(self.blocks(self.embed(x)))


def batch():
    """Temperatures about their mean."""
    x = 12 * torch.randn(16, 8, 4)
    return x, x.roll(1, -1) / 12


torch.manual_seed(0)
net = Net()
optimizer = torch.optim.Adam(net.parameters(), 0.005)
for _ in range(60):
    x, y = batch()
    with torch.autocast("cpu", torch.float16, enabled="--fp32" not in sys.argv):
        loss = nn.functional.mse_loss(net(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print("loss", loss.item())
