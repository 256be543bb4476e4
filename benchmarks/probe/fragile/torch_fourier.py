"""Culprit: `clock`. fp16 cannot tell one hour from the next after a few thousand. Nothing overflows."""

import sys

import torch
from torch import nn


class FourierFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", 2 * torch.pi / torch.tensor([[6.0, 12.0, 24.0, 168.0]]))

    def forward(self, hours):
        angles = hours @ self.frequencies
        return torch.cat([angles.sin(), angles.cos()], -1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.clock = FourierFeatures()
        self.mlp = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 1))

    def forward(self, hours):
        return self.mlp(self.clock(hours))


def batch():
    """A grid's load over three years, by the hour."""
    hours = torch.randint(3 * 8760, (32, 1)).float()
    return hours, torch.sin(2 * torch.pi * hours / 24) + 0.5 * torch.cos(2 * torch.pi * hours / 12)


torch.manual_seed(0)
net = Net()
optimizer = torch.optim.Adam(net.parameters(), 0.01)
for _ in range(60):
    x, y = batch()
    with torch.autocast("cpu", torch.float16, enabled="--fp32" not in sys.argv):
        loss = nn.functional.mse_loss(net(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print("loss", loss.item())
