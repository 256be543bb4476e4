"""A regression in small units under autocast, with no GradScaler. It prints no loss. It also runs under torchrun."""

import os
import sys

import torch
from torch import nn

UNIT = 1e-3
rank = int(os.environ.get("RANK", "0"))
torch.manual_seed(rank)
model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), 3e-3, eps=1e-14)


def errors(count):
    x = torch.randn(count, 8)
    target = UNIT * (x[:, 0] * x[:, 1] + x[:, 2].sin())
    with torch.autocast("cpu", torch.float16, enabled="--fp32" not in sys.argv):
        return UNIT * model(x)[:, 0].float() - target, target


for _ in range(300):
    optimizer.zero_grad()
    errors(512)[0].square().mean().backward()
    optimizer.step()

with torch.no_grad():
    error, target = errors(4096)
if rank == 0:
    print("r2", 1 - (error.square().mean() / target.var()).item())
