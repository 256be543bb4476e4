"""Culprit: `texture.gram`. It sums products over every pixel before it divides."""

import sys

import torch
from torch import nn


class Gram(nn.Module):
    def forward(self, x):
        flat = x.flatten(2)
        return (flat @ flat.mT / flat.shape[-1]).flatten(1)


class Texture(nn.Module):
    def __init__(self):
        super().__init__()
        self.filters, self.act, self.gram = nn.Conv2d(1, 4, 3), nn.ReLU(), Gram()

    def forward(self, x):
        return self.gram(self.act(self.filters(x)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.texture, self.norm, self.head = Texture(), nn.LayerNorm(16), nn.Linear(16, 2)

    def forward(self, x):
        return self.head(self.norm(self.texture(x)))


def batch():
    """Stripes across or down, in grey levels."""
    y, stripes = torch.randint(2, (8,)), 100 * torch.rand(8, 1, 1, 16).expand(8, 1, 16, 16)
    return torch.where(y.bool()[:, None, None, None], stripes, stripes.mT), y


torch.manual_seed(0)
net = Net()
optimizer = torch.optim.Adam(net.parameters(), 0.02)
for _ in range(60):
    x, y = batch()
    with torch.autocast("cpu", torch.float16, enabled="--fp32" not in sys.argv):
        loss = nn.functional.cross_entropy(net(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print("loss", loss.item())
