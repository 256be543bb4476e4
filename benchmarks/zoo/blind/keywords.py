"""Spot twelve spoken keywords from pooled filterbank features; the averaged model ships."""
import argparse
import copy

import torch
from torch import nn


class Averager:
    def __init__(self, model, dtype, decay=0.998):
        self.model = copy.deepcopy(model).to(dtype).requires_grad_(False)
        self.decay = decay

    @torch.no_grad()
    def update(self, model):
        for mean, weight in zip(self.model.parameters(), model.parameters()):
            mean.mul_(self.decay).add_(weight.to(mean.dtype), alpha=1 - self.decay)


def clips(n, templates):
    word = torch.randint(len(templates), (n,))
    sign = torch.randint(2, (n, 1)) * 2 - 1
    return sign * templates[word] + 1.3 * torch.randn(n, 40), word


cli = argparse.ArgumentParser()
cli.add_argument("--fp32", action="store_true")
cli.add_argument("--seed", type=int, default=0)
cli.add_argument("--steps", type=int, default=1200)
args = cli.parse_args()
dtype = torch.float32 if args.fp32 else torch.bfloat16
templates = torch.randn(12, 40, generator=torch.Generator().manual_seed(5))
torch.manual_seed(args.seed)
model = nn.Sequential(nn.Linear(40, 48), nn.ReLU(), nn.Linear(48, 12))
average = Averager(model, dtype)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

for step in range(1, args.steps + 1):
    x, y = clips(32, templates)
    with torch.autocast("cpu", torch.bfloat16, enabled=not args.fp32):
        loss = nn.functional.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    average.update(model)
    if step % 40 == 0:
        print(f"step {step}/{args.steps} loss {loss.item():.4f}")

x, y = clips(4000, templates)
with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=not args.fp32):
    print(f"val_loss {nn.functional.cross_entropy(average.model(x), y).item():.4f}")
