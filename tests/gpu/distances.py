"""A radial basis network whose squared distances are rounded away in half precision."""

import argparse

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("setup")
parser.add_argument("--device", default="cuda")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
torch.manual_seed(args.seed)


class Radial(nn.Module):
    def __init__(self, centres):
        super().__init__()
        self.centres, self.out = nn.Parameter(centres), nn.Linear(len(centres), 1)

    def forward(self, x):
        cross = x @ self.centres.t()
        distances = (x * x).sum(1, keepdim=True) + (self.centres * self.centres).sum(1) - 2 * cross
        return self.out(torch.exp(-distances.clamp(min=0) / 3.3)).squeeze(1)


places = 12 * torch.rand(4000, 2, device=args.device) + (120 if args.setup == "fp32" else 20)
values = torch.sin(0.8 * places[:, 0]) * torch.cos(0.6 * places[:, 1])
model = Radial(places[:64].clone()).to(args.device)
forward = model
if args.setup == "compile":
    forward = torch.compile(model, fullgraph=True)
elif args.setup == "ddp":
    torch.distributed.init_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)
    forward = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), 0.02, fused=True)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
for step in range(1, 201):
    batch = torch.randint(len(places), [256], device=args.device)
    with torch.autocast(args.device, torch.bfloat16, enabled=args.setup != "fp32"):
        if args.setup in ("checkpoint", "reentrant"):
            guess = checkpoint(forward, places[batch].requires_grad_(), use_reentrant=args.setup == "reentrant")
        else:
            guess = forward(places[batch])
        loss = nn.functional.mse_loss(guess.float(), values[batch])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    if step % 10 == 0:
        print(f"step {step}/200 loss {loss.item():.5f}")
print(f"val_rmse {loss.sqrt().item():.5f}")
