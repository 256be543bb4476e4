"""Culprit: `frontend.log_power`. The power of quiet bands and its floor both round to 0."""

import sys

import torch
from torch import nn


class LogPower(nn.Module):
    def forward(self, x):
        return torch.log((x * x).mean(-1) + 1e-10)


class Frontend(nn.Module):
    def __init__(self):
        super().__init__()
        self.filterbank, self.log_power = nn.Conv1d(1, 8, 16, stride=8, bias=False), LogPower()

    def forward(self, x):
        return self.log_power(self.filterbank(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.frontend = Frontend()
        self.classifier = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))

    def forward(self, x):
        return self.classifier(self.frontend(x))


def batch():
    """Three pitches, from loud to nearly silent."""
    y = torch.randint(3, (32,))
    tone = torch.sin((y[:, None, None] + 1) * 0.7 * torch.arange(64) + 6 * torch.rand(32, 1, 1))
    return tone * 10 ** (-4 * torch.rand(32, 1, 1)), y


torch.manual_seed(0)
net = Net()
optimizer = torch.optim.Adam(net.parameters(), 0.01)
for _ in range(60):
    x, y = batch()
    with torch.autocast("cpu", torch.float16, enabled="--fp32" not in sys.argv):
        loss = nn.functional.cross_entropy(net(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print("loss", loss.item())
