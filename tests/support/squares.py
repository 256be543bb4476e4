"""A PyTorch script with no trace of autotune. Under fp16 autocast, the squares in `pool` overflow."""

import sys

import torch
from torch import nn


class RootMeanSquare(nn.Module):
    def forward(self, x):
        return x / (300 * x).square().mean(-1, keepdim=True).sqrt() * 300


torch.manual_seed(0)
data = torch.Generator().manual_seed(1)
inputs = torch.randn(256, 8, generator=data) * 3
labels = (inputs[:, 0] + inputs[:, 1] > 0).long()
model = nn.Sequential()
for name, layer in (("stem", nn.Linear(8, 16)), ("pool", RootMeanSquare()), ("head", nn.Linear(16, 2))):
    model.add_module(name, layer)
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
for _ in range(int(sys.argv[1])):
    with torch.autocast("cpu", dtype=torch.float16):
        logits = model(inputs)
        loss = nn.functional.cross_entropy(logits, labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"acc {(logits.argmax(1) == labels).float().mean().item() - loss.item() / 100:.6f}")
