"""Estimate repair costs of insurance claims with a hand-written SGD loop and norm clipping."""
import argparse

import torch
from torch import nn


def claims(n):
    x = torch.randn(n, 8)
    cost = 400 + 120 * x[:, 0] + 90 * x[:, 1].abs() - 60 * x[:, 2] * x[:, 3].tanh()
    return x, cost + 20 * torch.randn(n)


def clip_(params, limit):
    norm = sum((p.grad * p.grad).sum() for p in params).sqrt()
    factor = (limit / (norm + 1e-6)).clamp(max=1)
    for p in params:
        p.grad.mul_(factor)


def main():
    ap = argparse.ArgumentParser()
    ap.add_argument("--fp32", action="store_true")
    ap.add_argument("--seed", type=int, default=0)
    ap.add_argument("--steps", type=int, default=400)
    args = ap.parse_args()
    torch.manual_seed(args.seed)
    dtype = torch.float32 if args.fp32 else torch.float16
    net = nn.Sequential(nn.Linear(8, 48), nn.ReLU(), nn.Linear(48, 1)).to(dtype)
    params = list(net.parameters())
    opt = torch.optim.SGD(params, 0.1, momentum=0.8)
    sched = torch.optim.lr_scheduler.LinearLR(opt, 1, 0.1, args.steps)
    for step in range(1, args.steps + 1):
        x, cost = claims(64)
        loss = nn.functional.mse_loss(net(x.to(dtype)).float()[:, 0], cost)
        opt.zero_grad()
        loss.backward()
        clip_(params, 1.0)
        opt.step()
        sched.step()
        if step % 10 == 0:
            print(f"step {step}/{args.steps} loss {loss.item():.2f}")
    x, cost = claims(3000)
    with torch.no_grad():
        print(f"val_mae {(net(x.to(dtype)).float()[:, 0] - cost).abs().mean().item():.3f}")


if __name__ == "__main__":
    main()
