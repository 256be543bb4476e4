"""What a pinned line costs, against the same edit made by hand: `python -m benchmarks.attach.cost`

Each figure is CPU time. Both sides train one model in turn, and the pinned side has all of attach on.
"""

import os
import tempfile
import time
from statistics import median

import torch
from autotune_kit._watch import torch as hooks
from autotune_kit._watch.request import parse_request
from autotune_kit._watch.run import AttachedProcess
from torch import nn

LAYERS, TOKENS = 14, 2


class Block(nn.Module):
    is_edited = False

    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def norm(self, x):
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)

    def edited_norm(self, x):
        wide = x.float()
        return (wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    def forward(self, x):
        norm = self.edited_norm if self.is_edited else self.norm
        x = x + self.out(nn.functional.scaled_dot_product_attention(*self.qkv(norm(x)).chunk(3, -1)))
        return x + self.mlp(norm(x))


def step_times(model, x, steps):
    optimizer, times = torch.optim.SGD(model.parameters(), 1e-4), []
    for _ in range(steps + 1):
        start = time.process_time()
        optimizer.zero_grad()
        model(x).float().square().mean().backward()
        optimizer.step()
        times.append(time.process_time() - start)
    return times[1:]


def pinned_times(model, x, steps):
    line = Block.norm.__code__.co_firstlineno + 1
    run = AttachedProcess(parse_request(f'{{"knobs": {{"fp32_ops": ["benchmarks/attach/cost.py:{line}"]}}}}'))
    hooks.install(run)
    Block.is_edited = False
    times = step_times(model, x, steps)
    assert Block.norm(None, x).dtype == torch.float32
    run.remove_hooks()
    Block.is_edited = True
    return times


def main():
    print("| Parameters | By hand | Pinned | Added |\n| --- | --- | --- | --- |")
    for width, steps, rounds in ((8, 10, 2), (768, 2, 2)):
        model = nn.Sequential(*(Block(width) for _ in range(LAYERS))).bfloat16()
        x, pinned, by_hand = torch.randn(1, TOKENS, width).bfloat16(), [], []
        for _ in range(rounds):
            pinned += pinned_times(model, x, steps)
            by_hand += step_times(model, x, steps)
        count, ours, theirs = sum(weight.numel() for weight in model.parameters()), median(pinned), median(by_hand)
        print(f"| {count:,} | {theirs * 1e3:.1f} ms | {ours * 1e3:.1f} ms | {ours / theirs - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    with tempfile.NamedTemporaryFile() as events:
        os.environ["AUTOTUNE_EVENTS"] = events.name
        main()
