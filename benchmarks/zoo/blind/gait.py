"""Estimate walking speed from a stream of joint sensors, standardised with running statistics."""
import argparse

import torch
from torch import nn


class RunningScale(nn.Module):
    def __init__(self, width, momentum=0.999):
        super().__init__()
        self.momentum = momentum
        self.register_buffer("power", torch.ones(width))
        self.seen = 0

    def forward(self, x):
        if self.training:
            self.seen += 1
            if self.seen == 1:
                self.power.zero_()
            self.power.mul_(self.momentum)
            self.power.add_(x.square().mean(0), alpha=1 - self.momentum)
        power = self.power.float() / (1 - self.momentum**self.seen)
        return (x * power.rsqrt()).to(x.dtype)


class Speed(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = RunningScale(6)
        self.body = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, x):
        return self.body(self.scale(x))[:, 0]


def strides(n):
    z = torch.randn(n, 6)
    speed = z[:, 0] + 0.7 * z[:, 1].tanh() - 0.5 * z[:, 4] + 0.05 * torch.randn(n)
    return z * torch.tensor([30, 2, 9, 0.5, 14, 4]), speed


ap = argparse.ArgumentParser()
ap.add_argument("--fp32", action="store_true")
ap.add_argument("--seed", type=int, default=0)
args = ap.parse_args()
torch.manual_seed(args.seed)
dtype = torch.float32 if args.fp32 else torch.bfloat16
model = Speed()
model.scale.to(dtype)
amp = torch.autocast("cpu", torch.bfloat16, enabled=not args.fp32)
opt = torch.optim.Adam(model.body.parameters(), 0.01)
STEPS = 1000
sched = torch.optim.lr_scheduler.CosineAnnealingLR(opt, STEPS // 2)
for step in range(1, STEPS + 1):
    x, y = strides(64)
    with amp:
        loss = nn.functional.mse_loss(model(x), y)
    if step <= STEPS // 2:  # the second half only calibrates the statistics
        opt.zero_grad()
        loss.backward()
        opt.step()
        sched.step()
    if step % 25 == 0:
        print(f"step {step}/{STEPS} loss {loss.item():.5f}")
model.eval()
x, y = strides(3000)
with torch.no_grad(), amp:
    print(f"val_rmse {(model(x).float() - y).square().mean().sqrt().item():.5f}")
