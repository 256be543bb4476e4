"""Identify the source in a gamma-ray spectrum of 64 channels."""
import argparse

import torch
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--fp32", action="store_true")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=250)
cfg = parser.parse_args()
torch.manual_seed(cfg.seed)
DTYPE = torch.float32 if cfg.fp32 else torch.float16
CHANNEL = torch.arange(64.0)


def acquire(n):
    source = torch.randint(6, (n,))
    peak = 10 + 8 * source[:, None] + 2 * torch.randn(n, 1)
    shape = 1 + 0.8 * torch.exp(-((CHANNEL - peak) / 3) ** 2)
    return torch.poisson(shape * (300 + 1400 * torch.rand(n, 1))).to(DTYPE), source


def relative_intensity(counts):
    total = counts.sum(-1, keepdim=True)
    return counts / total * counts.shape[-1] - 1


net = nn.Sequential(nn.Linear(64, 48), nn.LayerNorm(48), nn.ReLU(), nn.Linear(48, 6))
opt = torch.optim.Adam(net.parameters(), 3e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, enabled=not cfg.fp32)


def predict(counts):
    with torch.autocast("cpu", torch.float16, enabled=not cfg.fp32):
        return net(relative_intensity(counts)).float()


for step in range(1, cfg.steps + 1):
    counts, source = acquire(64)
    loss = nn.functional.cross_entropy(predict(counts), source)
    opt.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(opt)
    scaler.update()
    if step % 10 == 0:
        print(f"step {step}/{cfg.steps} loss {loss.item():.4f}")

counts, source = acquire(4000)
with torch.no_grad():
    print(f"val_acc {(predict(counts).argmax(1) == source).float().mean().item():.4f}")
