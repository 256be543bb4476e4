"""Estimate a reservoir water level from two weeks of rain with a leaky recurrent state."""
import argparse

import torch
from torch import nn


def sample(n):
    rain = torch.rand(n, 14, 2)
    level = (rain[..., 0] * (1 - 0.5 * rain[..., 1]) * 0.8 ** torch.arange(13.0, -1, -1)).sum(1)
    return rain, level + 0.1 * torch.randn(n)


class Reservoir(nn.Module):
    def __init__(self):
        super().__init__()
        self.inflow, self.out = nn.Linear(2, 16), nn.Linear(16, 1)
        self.keep = nn.Parameter(torch.linspace(0, 2.5, 16))

    def forward(self, rain):
        inflow = self.inflow(rain).tanh()
        keep = self.keep.sigmoid().to(inflow.dtype)
        state = torch.zeros_like(inflow[:, 0])
        for day in inflow.unbind(1):
            state = keep * state + (1 - keep) * day
        return 3 * self.out(state)[:, 0]


def objective(net, rain, level):
    return nn.functional.l1_loss(net(rain).float(), level)


def main():
    ap = argparse.ArgumentParser()
    ap.add_argument("--fp32", action="store_true")
    ap.add_argument("--seed", type=int, default=0)
    ap.add_argument("--steps", type=int, default=250)
    args = ap.parse_args()
    torch.manual_seed(args.seed)
    amp = torch.autocast("cpu", torch.bfloat16, enabled=not args.fp32)
    net = Reservoir()
    opt = torch.optim.Adam(net.parameters(), 0.01)
    sched = torch.optim.lr_scheduler.CosineAnnealingLR(opt, args.steps)
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    for step in range(1, args.steps + 1):
        with amp:
            loss = objective(net, *sample(64))
        opt.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
        sched.step()
        if step % 10 == 0:
            print(f"step {step}/{args.steps} loss {loss.item():.4f}")
    with torch.no_grad(), amp:
        print(f"val_loss {objective(net, *sample(5000)).item():.4f}")


if __name__ == "__main__":
    main()
