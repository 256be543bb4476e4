"""Learn a cell's discharge rate by integrating it over a drive cycle (a small neural ODE)."""
import argparse

import torch
import torch.nn.functional as F
from torch import nn

TICKS, DT = 48, 0.001


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate = nn.Sequential(nn.Linear(2, 24), nn.SiLU(), nn.Linear(24, 1))

    def forward(self, start, drive):
        rates = self.rate(drive).squeeze(-1)
        charge = start.to(rates.dtype)
        for rate in rates.unbind(1):
            charge = charge - DT * rate * (2 - charge)
        return charge


def cycles(n):
    drive = torch.rand(n, 1, 2) + 0.2 * torch.randn(n, TICKS, 2)
    start = torch.randint(40, 64, (n,)) / 64
    end = start.clone()
    for current, heat in drive.permute(1, 2, 0):
        end -= DT * (0.2 + current**2 + 0.3 * heat) * (2 - end)
    return start, drive, end + 0.001 * torch.randn(n)


def main():
    ap = argparse.ArgumentParser()
    ap.add_argument("--fp32", action="store_true")
    ap.add_argument("--seed", type=int, default=0)
    ap.add_argument("--steps", type=int, default=200)
    args = ap.parse_args()
    torch.manual_seed(args.seed)
    amp = torch.autocast("cpu", torch.bfloat16, enabled=not args.fp32)
    train, val = cycles(2048), cycles(1024)
    net = Cell()
    opt = torch.optim.Adam(net.parameters(), 0.02)
    sched = torch.optim.lr_scheduler.LinearLR(opt, 1, 0.02, args.steps)
    for step in range(1, args.steps + 1):
        pick = torch.randint(2048, (32,))
        start, drive, end = (t[pick] for t in train)
        with amp:
            loss = F.mse_loss(100 * net(start, drive).float(), 100 * end)
        opt.zero_grad()
        loss.backward()
        opt.step()
        sched.step()
        if step % 10 == 0:
            print(f"step {step}/{args.steps} loss {loss.item():.5f}")
    with torch.no_grad(), amp:
        print(f"val_mae {100 * (net(*val[:2]).float() - val[2]).abs().mean().item():.5f}")


if __name__ == "__main__":
    main()
