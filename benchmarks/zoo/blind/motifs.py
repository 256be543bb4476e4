"""Assign DNA reads to one of four genomes with a mixture of position-specific base profiles."""
import argparse

import torch
from torch import nn

LENGTH, GENOMES, MIX = 20, 4, 2


def reads(n, profiles):
    genome = torch.randint(GENOMES, (n,))
    bases = torch.multinomial(profiles[genome].flatten(0, 1), 1).view(n, LENGTH)
    return nn.functional.one_hot(bases, 4).float(), genome


class Profiles(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(0.1 * torch.randn(GENOMES * MIX, LENGTH, 4))

    def forward(self, read):
        emitted = torch.einsum("blc,klc->bkl", read, self.logits.softmax(-1))
        likelihood = emitted[..., 0]
        for position in range(1, LENGTH):
            likelihood = likelihood * emitted[..., position]
        per_genome = likelihood.view(-1, GENOMES, MIX).sum(-1)
        return (per_genome.float() + 1e-30).log()


def train(seed, half, steps):
    profiles = (0.6 * torch.randn(GENOMES, LENGTH, 4, generator=torch.Generator().manual_seed(1))).softmax(-1)
    torch.manual_seed(seed)
    net = Profiles()
    opt = torch.optim.Adam(net.parameters(), 0.02)
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0, enabled=half)
    for step in range(1, steps + 1):
        x, y = reads(96, profiles)
        with torch.autocast("cpu", torch.float16, enabled=half):
            loss = nn.functional.cross_entropy(net(x), y)
        opt.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
        if step % 10 == 0:
            print(f"step {step}/{steps} loss {loss.item():.4f}")
    x, y = reads(4000, profiles)
    with torch.no_grad(), torch.autocast("cpu", torch.float16, enabled=half):
        print(f"val_acc {(net(x).argmax(1) == y).float().mean().item():.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--fp32", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    train(args.seed, not args.fp32, args.steps)
