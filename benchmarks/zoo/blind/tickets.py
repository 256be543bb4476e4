"""Route support tickets with sparse attention over their words."""
import argparse

import torch
from torch import nn


def sample(n):
    queue = torch.randint(5, (n,))
    words = torch.randint(6, 60, (n, 12))
    words[torch.arange(n), torch.randint(4, (n,))] = queue + 1
    words[torch.arange(12) >= torch.randint(4, 13, (n, 1))] = 0
    return words, torch.where(torch.rand(n) < 0.1, torch.randint(5, (n,)), queue)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.score, self.out = nn.Embedding(60, 16), nn.Linear(16, 1), nn.Linear(16, 5)

    def forward(self, words):
        h = self.words(words)
        score = (4 * self.score(h))[..., 0].masked_fill(words == 0, float("-inf"))
        weight = (score - score.amax(1, keepdim=True)).exp()
        weight = weight / (weight.sum(1, keepdim=True) + 1e-12)
        return self.out((weight[..., None] * h).sum(1))


def objective(net, words, queue):
    return nn.functional.cross_entropy(net(words), queue)


def main():
    ap = argparse.ArgumentParser()
    ap.add_argument("--fp32", action="store_true")
    ap.add_argument("--seed", type=int, default=0)
    ap.add_argument("--steps", type=int, default=250)
    args = ap.parse_args()
    torch.manual_seed(args.seed)
    amp = torch.autocast("cpu", torch.float16, enabled=not args.fp32)
    net = Router()
    opt = torch.optim.Adam(net.parameters(), 0.01)
    sched = torch.optim.lr_scheduler.CosineAnnealingLR(opt, args.steps)
    scaler = torch.amp.GradScaler("cpu", enabled=not args.fp32)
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
