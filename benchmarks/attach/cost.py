"""What a pinned line costs, against the same edit made by hand: `python -m benchmarks.attach.cost [--device cuda]`

One model is trained in turn with the edit by hand, with that edit under attach, and with the pin under attach. On the
CPU each figure is CPU time. On a card it is the wall time of a run of steps, which waits for the card only at its ends.
"""

import argparse
import json
import os
import tempfile
import time
from statistics import median

import torch
from autotune_kit._watch import torch as hooks
from autotune_kit._watch.request import parse_request
from autotune_kit._watch.run import AttachedProcess
from torch import nn

LAYERS, ROUNDS = 14, 7

CASES = {  # the width, the batch's sequences and their length, and the steps that are timed in each round
    "cpu": ((8, 1, 2, 20), (768, 1, 2, 1)),
    "cuda": ((768, 1, 128, 30), (768, 8, 1024, 20), (768, 16, 1024, 20)),
}


class Block(nn.Module):
    is_edited = True

    def __init__(self, width):
        super().__init__()
        self.heads = max(1, width // 64)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def norm(self, x):
        return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-6)

    def edited_norm(self, x):
        wide = x.float()
        return (wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)

    def forward(self, x):
        norm = self.edited_norm if self.is_edited else self.norm
        heads = self.qkv(norm(x)).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        attended = nn.functional.scaled_dot_product_attention(*heads.chunk(3, -1))
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(norm(x))


def now(device):
    if device.type == "cpu":
        return time.process_time()
    torch.cuda.synchronize(device)
    return time.perf_counter()


def step_seconds(model, x, steps):
    """The first steps are left out, since attach looks at the script in them."""
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for step in range(-2, steps):
        if step == 0:
            start = now(x.device)
        optimizer.zero_grad()
        model(x).float().square().mean().backward()
        optimizer.step()
    return (now(x.device) - start) / steps


def attached_seconds(model, x, steps, is_pinned):
    pins = [f"benchmarks/attach/cost.py:{Block.norm.__code__.co_firstlineno + 1}"] * is_pinned
    run = AttachedProcess(parse_request(json.dumps({"knobs": {"fp32_ops": pins}})))
    hooks.install(run)
    Block.is_edited = not is_pinned
    seconds = step_seconds(model, x, steps)
    assert (Block.norm(None, x).dtype == torch.float32, run.active) == (is_pinned, True)
    run.remove_hooks()
    Block.is_edited = True
    return seconds


def main(device):
    print("| Parameters | Tokens | By hand | By hand, under attach | Pinned, under attach |\n" + "| --- " * 5 + "|")
    for width, sequences, length, steps in CASES[device]:
        model = nn.Sequential(*(Block(width) for _ in range(LAYERS))).to(device, torch.bfloat16)
        case = model, torch.randn(sequences, length, width).to(device, torch.bfloat16), steps
        rounds = [
            (step_seconds(*case), attached_seconds(*case, False), attached_seconds(*case, True)) for _ in range(ROUNDS)
        ]
        plain, *attached = (1e3 * median(side) for side in zip(*rounds, strict=True))
        size = f"{sum(weight.numel() for weight in model.parameters()):,} | {sequences * length:,}"
        cells = " | ".join(f"{ours:.1f} ms ({ours / plain - 1:+.1%})" for ours in attached)
        print(f"| {size} | {plain:.1f} ms | {cells} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", choices=CASES, default="cpu")
    with tempfile.NamedTemporaryFile() as events:
        os.environ["AUTOTUNE_EVENTS"] = events.name
        main(parser.parse_args().device)
