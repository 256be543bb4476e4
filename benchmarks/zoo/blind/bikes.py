"""Forecast bicycle hires at a dock with a Poisson likelihood."""
import argparse

import torch
from torch import nn


def sample(n):
    z = torch.randn(n, 4)
    hires = torch.poisson(torch.exp(2 + 0.5 * z[:, 0] - 0.4 * z[:, 1].abs() + 0.1 * z[:, 2]))
    weather = z * torch.tensor([9.0, 5, 12, 20]) + torch.tensor([14.0, 0, 1013, 60])
    return weather, hires


class Demand(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, weather):
        z = (weather - weather.new_tensor([14, 0, 1013, 60])) / weather.new_tensor([9, 5, 12, 20])
        return self.mlp(z)[:, 0] + 1.5


def objective(net, weather, hires):
    if torch.is_autocast_enabled("cpu"):
        weather = weather.bfloat16()
    log_rate = net(weather)
    return (log_rate.exp() - hires * log_rate + torch.lgamma(hires + 1)).mean()


def main():
    ap = argparse.ArgumentParser()
    ap.add_argument("--fp32", action="store_true")
    ap.add_argument("--seed", type=int, default=0)
    ap.add_argument("--steps", type=int, default=250)
    args = ap.parse_args()
    torch.manual_seed(args.seed)
    amp = torch.autocast("cpu", torch.bfloat16, enabled=not args.fp32)
    net = Demand()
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
