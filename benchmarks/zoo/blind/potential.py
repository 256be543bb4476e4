"""Fit an energy surface to measured forces, with central differences for the gradient."""
import argparse
from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Config:
    fp32: bool = False
    seed: int = 0
    steps: int = 300
    h: float = 2e-3


def measured(n):
    q = 2 * torch.rand(n, 2) - 1
    force = -torch.stack([2 * q[:, 0] + torch.cos(2 * q[:, 1]), q[:, 1] - 2 * q[:, 0] * torch.sin(2 * q[:, 1])], 1)
    return q, force + 0.1 * torch.randn(n, 2)


def forces(energy, q, h):
    shift = h * torch.eye(2)
    ahead = energy(q[:, None] + shift)
    behind = energy(q[:, None] - shift)
    return (behind - ahead).squeeze(-1) / (2 * h)


def run(c):
    torch.manual_seed(c.seed)
    energy = nn.Sequential(nn.Linear(2, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 1))
    opt = torch.optim.Adam(energy.parameters())
    sched = torch.optim.lr_scheduler.OneCycleLR(opt, 0.03, total_steps=c.steps)

    def error(n):
        q, target = measured(n)
        with torch.autocast("cpu", torch.bfloat16, enabled=not c.fp32):
            return nn.functional.mse_loss(forces(energy, q, c.h), target)

    for step in range(1, c.steps + 1):
        loss = error(64)
        opt.zero_grad()
        loss.backward()
        opt.step()
        sched.step()
        if step % 10 == 0:
            print(f"step {step}/{c.steps} loss {loss.item():.5f}")
    with torch.no_grad():
        print(f"val_rmse {error(3000).sqrt().item():.5f}")


if __name__ == "__main__":
    ap = argparse.ArgumentParser()
    ap.add_argument("--fp32", action="store_true")
    ap.add_argument("--seed", type=int, default=0)
    run(Config(**vars(ap.parse_args())))
